"""Meeting budgets on measured costs, by correcting the cost models' approximate predictions."""

from __future__ import annotations

from dataclasses import dataclass

from nni_compress.search.budgeting.candidates import TIMING_NOISE, Candidate, CandidateBuilder
from nni_compress.search.budgeting.choosing import CLOSE_ENOUGH
from nni_compress.search.goal import Shares
from nni_compress.search.methods.base import Cuts

_ATTEMPTS = 8
_TIMING_MARGIN = 0.015  # the search aims this fraction below a latency budget
_NEAR = 0.08  # a draft whose latency is this close corrects the prediction well enough
_BYTES_MARGIN = 0.003  # a draft has fewer ranges than the real model


@dataclass
class _Correction:
    """Finds the limit on the predicted cost at which the measured cost equals `aim`.

    Attributes:
        uncut: The cost with nothing cut, at which the prediction is exact.
    """

    aim: float
    uncut: float
    points: list[tuple[float, float]]  # predicted, measured

    def limit(self) -> float:
        """Return the next limit to try, interpolated between the points on both sides of `aim`.

        If no measurement is below `aim` yet, the lowest prediction is reduced by its overshoot.
        """
        if not self.points or max(self.uncut, *(cost for _, cost in self.points)) <= self.aim:
            return self.aim
        over = min(
            (point for point in self.points if point[1] > self.aim),
            default=(self.uncut, self.uncut),
        )
        under = [point for point in self.points if point[1] <= self.aim and point[0] < over[0]]
        if not under:
            return over[0] - (over[1] - self.aim) - 1e-9
        predicted, measured = max(under)
        return predicted + (over[0] - predicted) * (self.aim - measured) / (over[1] - measured or 1)


def within_budgets(builder: CandidateBuilder, budgets: Shares) -> Candidate:
    """Return a refitted candidate whose measured costs meet the budgets.

    If the methods' first steps are enough, nothing is cut or even measured. Otherwise the
    predictions are first corrected by counting, or by timing drafts. The refitted model is then
    measured too, and is built again if it exceeds a budget.
    """
    uncut, chooser = builder.uncut, builder.chooser
    if _used(uncut, budgets) <= 1:
        if not builder.acts_uncut:
            return Candidate(builder.refitted({}, builder.subject.calibration), {}, uncut, {})
        candidate = builder.build({}, is_draft=False)
        if _used(candidate.costs, budgets, TIMING_NOISE) <= 1:
            return candidate
    builder.prepare()
    margins = {"latency": _TIMING_MARGIN, "bytes": _BYTES_MARGIN}
    known: list[tuple[Cuts, Shares]] = []

    def next_cuts() -> Cuts:
        limits = {}
        for kind, budget in budgets.items():
            points = [(chooser.predicted(cuts)[kind], costs[kind]) for cuts, costs in known]
            limits[kind] = _Correction(
                budget * (1 - margins.get(kind, 0)), uncut[kind], points
            ).limit()
        return chooser.allocate(limits)

    cuts = next_cuts()
    while len(known) < _ATTEMPTS and cuts not in [each for each, _ in known]:
        known.append((cuts, costs := builder.costs_of(cuts)))
        if CLOSE_ENOUGH <= (used := _used(costs, budgets)) <= 1:
            break
        cuts = next_cuts()
        if budgets.keys() == {"latency"} and abs(used - 1) < _NEAR:
            break
    else:
        fitting = [each for each in known if _used(each[1], budgets) <= 1]
        cuts = max(fitting, key=lambda each: _used(each[1], budgets))[0] if fitting else cuts

    for _ in range(_ATTEMPTS):
        candidate = builder.build(cuts, is_draft=False)
        if _used(costs := candidate.costs, budgets, TIMING_NOISE) <= 1:
            return candidate
        known.append((cuts, costs))
        if (cuts := next_cuts()) == candidate.cuts:
            cuts = chooser.deepest()
    kind = max(budgets, key=lambda kind: costs[kind] / budgets[kind])
    raise builder.unreachable(kind, budgets[kind], costs[kind], candidate.cuts)


def _used(costs: Shares, budgets: Shares, noise: float = 0.0) -> float:
    """Return the largest ratio of a cost to its budget. That for latency is raised by `noise`."""
    slack = {"latency": 1 + noise}
    return max(costs[k] / max(budgets[k] * slack.get(k, 1), 1e-9) for k in budgets)
