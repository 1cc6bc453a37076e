"""`auto_compress`, which searches for the most accurate pruned model that meets a budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from nni_compress.calibration.data import Calibration
from nni_compress.config import values
from nni_compress.config.entries import ConfigList
from nni_compress.errors import ConfigError, inside, listing, warn
from nni_compress.execution.batches import Forward, device_of
from nni_compress.execution.models import clean_copy, unwrap
from nni_compress.execution.modes import evaluating, outside_inference_mode
from nni_compress.layers.obstacles import refuse_quantized
from nni_compress.profiling.fidelity import Fidelity
from nni_compress.profiling.unhandled import unhandled_weights
from nni_compress.search.candidates import Candidate, CandidateBuilder, Shares
from nni_compress.search.dimensions import SearchSpace, find_search_space
from nni_compress.search.feedback import within_budgets
from nni_compress.search.report import AutoReport, AutoResult, Choice
from nni_compress.search.uniform import require_config
from nni_compress.support.progress import reporting
from nni_compress.surgery.edits import Surgery, weight_folds
from nni_compress.surgery.pretrained_config import unexpressed_parts
from nni_compress.surgery.report import describe_edits

_Model = TypeVar("_Model", bound=nn.Module)
Evaluator = Callable[[nn.Module], float]

KINDS = ("macs", "params", "nonzeros", "latency")
# The bisection for `max_drop` ends when its bounds differ by at most this fraction of the upper.
_RESOLUTION = 0.05


@reporting("compressing")
@outside_inference_mode
def auto_compress(
    model: _Model,
    dummy_input: Any,
    calibration: Iterable[Any],
    *,
    macs: float | None = None,
    params: float | None = None,
    nonzeros: float | None = None,
    latency: float | None = None,
    max_drop: float | None = None,
    evaluator: Evaluator | None = None,
    higher_is_better: bool = True,
    forward: Forward | None = None,
    config_list: ConfigList | None = None,
    round_to: int | None = None,
    uniform: bool = False,
    validation: Iterable[Any] | None = None,
) -> AutoResult[_Model]:
    """Return a pruned copy of the model that meets a budget, without labels or training.

    Channels and attention heads are removed, and the remaining weights are refitted on the
    calibration data to make up for them. Budgets are fractions of the dense model's costs on
    `dummy_input`. `macs`, `params` and `latency` can be combined.

    Args:
        calibration: Batches, as for `Pruner.compress`, with a few hundred samples in all.
        nonzeros: A budget for non-zero parameters. With it, individual weights are set to zero
            instead of channels and heads being removed.
        latency: A budget for latency, as measured on this machine with the current number of
            threads.
        max_drop: An alternative to a budget. The search then finds the model with the fewest
            parameters whose score is at most this much worse than the dense model's.
        evaluator: `evaluator(model)` returns a model's score. It is required with `max_drop`. With
            a budget, the score is only reported.
        forward: `forward(model, batch)` runs one batch and returns the outputs.
        config_list: Selects the layers that may be pruned. A `sparsity` in it is an upper bound.
        round_to: The number of channels kept is a multiple of this. By default, the search chooses
            the multiple.
        uniform: Keep to shapes that the config of a transformers model can express, so that the
            stock `from_pretrained` loads the result.
        validation: Unlabelled batches on which `report.fidelity` is measured. Without them, a
            second model is refitted without a quarter of the calibration batches, to measure it.

    Returns:
        A result with `model`, `report`, and the `config_list` that reproduces the model.

    Examples:
        >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))
        >>> batches = list(torch.randn(256, 8).split(32))
        >>> result = nc.auto_compress(model, batches[0], batches, macs=0.5)
        >>> result.model[0]
        Linear(in_features=8, out_features=32, bias=True)
    """
    asked = dict(zip(KINDS, (macs, params, nonzeros, latency), strict=True))
    budgets = check_goal(asked, max_drop, round_to)
    values.check(higher_is_better, values.FLAG, "higher_is_better")
    if not callable(evaluator) and (evaluator is not None or max_drop is not None):
        raise ConfigError(
            f"evaluator is {evaluator!r:.60}, but must be a function from a model to its score"
        )
    calibration_data = Calibration(calibration, forward, dummy_input=dummy_input).in_memory()
    refuse_quantized(unwrap(model), "the search")
    dense = Surgery(weight_folds(unwrap(model))).on_copy(unwrap(model))
    if values.check(uniform, values.FLAG, "uniform"):
        require_config(dense)
    validation_data = None
    if validation is not None:
        with inside("validation"):
            validation_data = calibration_data.with_batches(validation)
            validation_data = validation_data.with_batches(
                validation_data.batches_on(device_of(dense))
            )
    scores = {"dense": _score(evaluator, dense, "the dense model")} if evaluator else {}

    space = find_search_space(dense, dummy_input, config_list, unstructured=nonzeros is not None)
    _note_unhandled(dense, dummy_input, space, budgets)
    builder = CandidateBuilder(
        dense,
        dummy_input,
        calibration_data,
        space,
        [*budgets] or ["params"],
        round_to,
        uniform=uniform and nonzeros is None,
    )
    builder.check_reachable(budgets)
    builder.prepare()
    if evaluator is not None and max_drop is not None:
        sign = 1 if higher_is_better else -1
        best, scores["compressed"] = _smallest_within(
            builder, evaluator, scores["dense"], sign, max_drop
        )
    else:
        best = within_budgets(builder, budgets)
        if evaluator is not None:
            scores["compressed"] = _score(evaluator, best.model, "the compressed model")
    if uniform and unexpressed_parts(best.model):
        raise ConfigError("the config can't express the shapes that were found; leave uniform out")
    report = _report(builder, best, budgets, scores, builder.fidelity(best, validation_data))
    if report.fidelity is not None and report.fidelity.is_damaged and max_drop is None:
        warn(
            f"the compressed model is badly damaged: it has {report.fidelity}. Raise the budget, "
            "give it more calibration data, or fine-tune it; recover() does that without labels"
        )
    return AutoResult(cast(_Model, best.model), report, space.config_list(best.cuts))


def check_goal(asked: Mapping[str, Any], max_drop: Any, round_to: Any) -> dict[str, float]:
    """Check that the budgets, `max_drop` and `round_to` agree, and return the budgets given."""
    budgets = {k: values.check(v, values.SHARE, k) for k, v in asked.items() if v is not None}
    if max_drop is not None:
        values.check(max_drop, values.number(0), "max_drop")
        if budgets:
            kind = next(iter(budgets))
            raise ConfigError(
                f"max_drop and {kind} contradict each other: one asks for the smallest model of "
                "a given quality, the other for the best of a given size; give one of them",
                path=("max_drop",),
            )
    elif not budgets:
        raise ConfigError(
            "there is no budget; give macs, params, nonzeros or latency as a share of the dense "
            "model's, such as macs=0.5, or max_drop with an evaluator"
        )
    if round_to is not None:
        values.check(round_to, values.integer(1), "round_to")
    if "nonzeros" in budgets:
        conflicts = [kind for kind in budgets if kind != "nonzeros"]
        if round_to:
            conflicts.append("round_to")
        if conflicts:
            other = conflicts[0]
            raise ConfigError(
                f"nonzeros and {other} contradict each other: nonzeros cuts single weights, "
                f"which changes no width; leave one out, or call auto_compress for {other} first",
                path=("nonzeros",),
            )
    return budgets


def _note_unhandled(
    model: nn.Module, dummy_input: Any, space: SearchSpace, budgets: Shares
) -> None:
    """Name the large weights that can't be cut, and warn if they falsify a budget for MACs."""
    unhandled = unhandled_weights(model, dummy_input)
    cut = {ref.name for dimension in space.free for ref, _, _ in dimension.axes()}
    space.pins.update({name: str(use) for name, use in unhandled.items() if name not in cut})
    uncounted = [name for name, use in unhandled.items() if not use.is_counted]
    if uncounted and "macs" in budgets:
        warn(
            f"the MACs of {listing(uncounted)} can't be counted, so the budget covers only the "
            "rest of the model; use params or latency for the whole"
        )


def _smallest_within(
    builder: CandidateBuilder, evaluator: Evaluator, dense_score: float, sign: int, max_drop: float
) -> tuple[Candidate, float]:
    """Return the smallest candidate found whose score is within `max_drop`, and its score.

    The search bisects on the fraction of parameters kept. It returns only a model that has been
    evaluated and has passed, which is the unpruned model if no other has.
    """
    best = builder.build([0] * len(builder.space.free), is_draft=True), dense_score
    low, high = builder.predicted(builder.deepest())["params"], 1.0
    failed = set()
    while high - low > _RESOLUTION * high:
        middle = (low + high) / 2
        cuts = builder.allocate({"params": middle})
        if cuts != best[0].cuts and tuple(cuts) not in failed:
            candidate = builder.build(cuts, is_draft=False)
            score = _score(evaluator, candidate.model, f"a model of {middle:.0%} of the parameters")
            if sign * (dense_score - score) <= max_drop + 1e-12:
                best = candidate, score
            else:
                failed.add(tuple(cuts))
        if tuple(cuts) in failed:
            low = middle
        else:
            high = middle
    return best


def _score(evaluator: Evaluator, model: nn.Module, what: str) -> float:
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


def _report(
    builder: CandidateBuilder, best: Candidate, budgets: Shares, scores: Shares, fidelity: Fidelity
) -> AutoReport:
    space = builder.space
    choices = tuple(
        Choice(
            dimension.name,
            dimension.unit,
            dimension.size,
            dimension.size - cut,
            float(curve.at(cut)),
        )
        for dimension, cut, curve in zip(space.free, best.cuts, builder.curves, strict=True)
    )
    others = [] if "nonzeros" in budgets else ["macs", "params"]
    reached = {k: builder.meter.share(best.model, k) for k in others if k not in best.costs}
    costs, notes = {**best.costs, **reached}, describe_edits(best.model)
    return AutoReport(
        choices, space.algorithm, budgets, costs, scores, space.pins, tuple(notes), fidelity
    )
