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
_BYTES_MARGIN = 0.003  # the real model's zeros fall otherwise, and it has more ranges than a draft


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


def within_budgets(builder: CandidateBuilder, budgets: Shares, *, drafts_first: bool) -> Candidate:
    """Return a refitted candidate whose measured costs meet the budgets.

    If the methods' first steps are enough, nothing is cut or even measured. Otherwise the
    predictions are first corrected by counting, or by timing drafts. The refitted model is then
    measured too. It is built again if it exceeds a budget, or leaves much of one unused.

    Args:
        drafts_first: False trusts the prediction of a latency until a real model has missed.
    """
    aim, best = _Aim(builder, budgets), None
    if _used(builder.uncut, budgets) <= 1:
        if not builder.acts_uncut:
            model = builder.refitted({}, builder.subject.calibration)
            return Candidate(model, {}, builder.uncut, {})
        if aim.is_met_by(candidate := builder.build({}, is_draft=False)):
            return candidate
        aim.learn_from(candidate)
    builder.prepare()
    is_on_trust, chooser = builder.is_timed and not drafts_first, builder.chooser
    cuts = aim.next_cuts() if is_on_trust else aim.settled()
    for _ in range(_ATTEMPTS):
        candidate = builder.build(cuts, is_draft=False)
        if aim.is_met_by(candidate):
            if best is not None or not aim.is_wasted_by(candidate, is_on_trust=is_on_trust):
                return candidate
            best = candidate
        aim.learn_from(candidate)
        cuts = aim.next_cuts() if builder.is_timed and not is_on_trust else aim.settled()
        cuts, is_on_trust = chooser.deepest() if cuts == candidate.cuts else cuts, False
        is_no_better = best is not None and chooser.error(cuts) >= chooser.error(best.cuts)
        if is_no_better or cuts == candidate.cuts:
            break
    if best is not None:
        return best
    kind = max(budgets, key=lambda kind: candidate.costs[kind] / budgets[kind])
    raise builder.unreachable(kind, budgets[kind], candidate.costs[kind], candidate.cuts)


class _Aim:
    """Finds the cuts whose true costs just meet the budgets."""

    def __init__(self, builder: CandidateBuilder, budgets: Shares) -> None:
        self._builder, self._budgets = builder, budgets
        self._known: list[tuple[Cuts, Shares]] = []

    def is_met_by(self, candidate: Candidate) -> bool:
        return _used(candidate.costs, self._budgets, TIMING_NOISE) <= 1

    def is_wasted_by(self, candidate: Candidate, *, is_on_trust: bool) -> bool:
        """Tell whether it came out far cheaper than was reckoned. Drafts have ruled that out."""
        if self._builder.is_timed:
            return is_on_trust and _used(candidate.costs, self._budgets) < 1 - _NEAR
        counts, costs = self._builder.costs_of(candidate.cuts), candidate.costs
        return any(counts[k] - costs[k] > (1 - CLOSE_ENOUGH) * n for k, n in self._budgets.items())

    def learn_from(self, candidate: Candidate) -> None:
        self._builder.learn_from(candidate)
        is_timed = self._builder.is_timed  # the earlier counts no longer hold
        self._known = [*self._known, (candidate.cuts, candidate.costs)] if is_timed else []

    def next_cuts(self) -> Cuts:
        margins = {"latency": _TIMING_MARGIN, "bytes": _BYTES_MARGIN}
        chooser, limits = self._builder.chooser, {}
        for kind, budget in self._budgets.items():
            points = [(chooser.predicted(cuts)[kind], costs[kind]) for cuts, costs in self._known]
            aim = budget * (1 - margins.get(kind, 0))
            limits[kind] = _Correction(aim, self._builder.uncut[kind], points).limit()
        return chooser.allocate(limits)

    def settled(self) -> Cuts:
        """Count or time one choice after another, until one is close enough."""
        known, budgets, cuts = self._known, self._budgets, self.next_cuts()
        while len(known) < _ATTEMPTS and cuts not in [each for each, _ in known]:
            known.append((cuts, costs := self._builder.costs_of(cuts)))
            if CLOSE_ENOUGH <= (used := _used(costs, budgets)) <= 1:
                return cuts
            cuts = self.next_cuts()
            if budgets.keys() == {"latency"} and abs(used - 1) < _NEAR:
                return cuts
        fitting = [each for each in known if _used(each[1], budgets) <= 1]
        return max(fitting, key=lambda each: _used(each[1], budgets))[0] if fitting else cuts


def _used(costs: Shares, budgets: Shares, noise: float = 0.0) -> float:
    """Return the largest ratio of a cost to its budget. That for latency is raised by `noise`."""
    slack = {"latency": 1 + noise}
    return max(costs[k] / max(budgets[k] * slack.get(k, 1), 1e-9) for k in budgets)
