"""Meeting budgets on measured costs, by correcting the cost models' approximate predictions."""

from __future__ import annotations

from dataclasses import dataclass, field

from nni_compress.search.budgeting.candidates import CLOSE_ENOUGH, Candidate, CandidateBuilder
from nni_compress.search.goal import Shares
from nni_compress.search.methods.base import Cuts

_ATTEMPTS = 8
_TIMING_MARGIN = 0.015  # the search aims this fraction below a latency budget
_BYTES_MARGIN = 0.003  # and this one below a budget for bytes, since a draft has fewer ranges
_TIMING_NOISE = 0.04  # the final model may be measured this fraction above a latency budget


@dataclass
class _Correction:
    """Finds the limit on the predicted cost at which the measured cost equals `aim`.

    Attributes:
        uncut: The cost with nothing cut, at which the prediction is exact.
    """

    aim: float
    uncut: float
    points: list[tuple[float, float]] = field(default_factory=list)  # predicted, measured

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
    predictions are first corrected by measuring drafts, which are quick to build. The refitted
    model is then measured too, and is built again if it exceeds a budget.
    """
    uncut = builder.uncut
    if _used(uncut, budgets) <= 1:
        if uncut.model is builder.subject.dense:
            return uncut
        if _used(candidate := builder.build({}, is_draft=False), budgets, _TIMING_NOISE) <= 1:
            return candidate
    builder.check_reachable(budgets)
    builder.prepare()
    margins = {"latency": _TIMING_MARGIN, "bytes": _BYTES_MARGIN}
    corrections = {
        kind: _Correction(budget * (1 - margins.get(kind, 0)), uncut.costs[kind])
        for kind, budget in budgets.items()
    }

    def next_cuts() -> Cuts:
        return builder.allocate({kind: c.limit() for kind, c in corrections.items()})

    def used(candidate: Candidate, noise: float = 0.0) -> float:
        """Record the candidate's costs, and return the largest ratio of a cost to its budget."""
        for kind, predicted in builder.predicted(candidate.cuts).items():
            corrections[kind].points.append((predicted, candidate.costs[kind]))
        return _used(candidate, budgets, noise)

    drafts: list[tuple[float, Cuts]] = []
    while len(drafts) < _ATTEMPTS and (cuts := next_cuts()) not in [each for _, each in drafts]:
        drafts.append((used(builder.build(cuts, is_draft=True)), cuts))
        if CLOSE_ENOUGH <= drafts[-1][0] <= 1:
            break

    fitting = [draft for draft in drafts if draft[0] <= 1]
    cuts = max(fitting, key=lambda draft: draft[0])[1] if fitting else next_cuts()
    for _ in range(_ATTEMPTS):
        candidate = builder.build(cuts, is_draft=False)
        if used(candidate, _TIMING_NOISE) <= 1:
            return candidate
        if (cuts := next_cuts()) == candidate.cuts:
            cuts = builder.deepest()
    kind = max(budgets, key=lambda kind: candidate.costs[kind] / budgets[kind])
    raise builder.unreachable(kind, budgets[kind], candidate)


def _used(candidate: Candidate, budgets: Shares, noise: float = 0.0) -> float:
    """Return the largest ratio of a cost to its budget. That for latency is raised by `noise`."""
    slack = {"latency": 1 + noise}
    return max(candidate.costs[k] / max(budgets[k] * slack.get(k, 1), 1e-9) for k in budgets)
