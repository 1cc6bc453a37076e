"""Finding the smallest model whose score, by the user's own evaluator, is good enough."""

from __future__ import annotations

import math
from collections.abc import Callable

from torch import Tensor, nn

from nni_compress.errors import ConfigError
from nni_compress.execution.models import clean_copy
from nni_compress.execution.modes import evaluating
from nni_compress.search.budgeting.candidates import Candidate, CandidateBuilder

Evaluator = Callable[[nn.Module], float]

# The bisection ends when its bounds differ by at most this fraction of the upper.
_RESOLUTION = 0.05


def smallest_within(
    builder: CandidateBuilder, evaluator: Evaluator, dense_score: float, sign: int, max_drop: float
) -> tuple[Candidate, float]:
    """Return the smallest candidate found whose score is within `max_drop`, and its score.

    The search bisects on the goal's cost. It returns only a model that has been evaluated and has
    passed, which is the dense model if no other has.
    """
    dense, (kind,) = builder.subject.dense, builder.subject.goal.kinds
    best = Candidate(clean_copy(dense), {}, {kind: 1.0}, {}), dense_score

    def passes(candidate: Candidate) -> bool:
        nonlocal best
        value = score(
            evaluator, candidate.model, f"a model of {candidate.costs[kind]:.0%} of the {kind}"
        )
        if is_good := sign * (dense_score - value) <= max_drop + 1e-12:
            best = min((candidate, value), best, key=lambda each: each[0].costs[kind])
        return is_good

    # Every candidate has the methods' first steps. If those alone lose too much, all others will.
    if builder.acts_uncut and not passes(builder.build({}, is_draft=False)):
        return best
    builder.prepare()
    low, high = builder.chooser.predicted(builder.chooser.deepest())[kind], builder.uncut[kind]
    verdicts = {frozenset[object](): True}
    while high - low > _RESOLUTION * high:
        cuts = builder.chooser.allocate({kind: (middle := (low + high) / 2)})
        if (key := frozenset[object](cuts.items())) not in verdicts:
            verdicts[key] = passes(builder.build(cuts, is_draft=False))
        low, high = (low, middle) if verdicts[key] else (middle, high)
    return best


def score(evaluator: Evaluator, model: nn.Module, what: str) -> float:
    twin = clean_copy(model)  # the evaluator may change the model's device or dtype
    try:
        with evaluating(twin):
            answer = evaluator(twin)
    except Exception as error:
        raise ConfigError(
            f"the evaluator fails on {what} with {type(error).__name__}: {error}"
        ) from error
    try:
        score = float(answer.detach() if isinstance(answer, Tensor) else answer)
    except (TypeError, ValueError, RuntimeError):
        score = math.nan
    if not math.isfinite(score):
        raise ConfigError(
            f"for {what} the evaluator returned {answer!r:.60}; it must return one finite number"
        )
    return score
