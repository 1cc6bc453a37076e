"""`auto_compress`, which searches for the most accurate pruned model that meets a budget."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable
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
from nni_compress.profiling.fidelity import Fidelity, measure_fidelity
from nni_compress.profiling.unhandled import unhandled_weights
from nni_compress.search.candidates import Candidate, CandidateBuilder
from nni_compress.search.feedback import within_budgets
from nni_compress.search.goal import KINDS, Shares, check_goal
from nni_compress.search.method import Subject
from nni_compress.search.pruning import PruningMethod
from nni_compress.search.report import AutoReport, AutoResult, Choice
from nni_compress.search.uniform import require_config
from nni_compress.support.progress import reporting
from nni_compress.surgery.edits import Surgery, weight_folds
from nni_compress.surgery.pretrained_config import unexpressed_parts
from nni_compress.surgery.report import describe_edits

_Model = TypeVar("_Model", bound=nn.Module)
Evaluator = Callable[[nn.Module], float]

_HELD_OUT = 4  # one calibration batch in this many measures the fidelity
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
    methods: str | Iterable[str] | None = None,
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
        methods: Any of "width", "depth" and "sparsity". By default it is "sparsity" for `nonzeros`,
            and otherwise "width". "depth" drops blocks, or their attention or feed-forward half.

    Returns:
        A result with `model`, `report`, and the `config_list` that reproduces the model.

    Examples:
        >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))
        >>> batches = list(torch.randn(256, 8).split(32))
        >>> result = nc.auto_compress(model, batches[0], batches, macs=0.5)
        >>> result.model[0]
        Linear(in_features=8, out_features=32, bias=True)
    """
    asked: dict[str, Any] = dict(zip(KINDS, (macs, params, nonzeros, latency), strict=True))
    asked |= {"max_drop": max_drop, "round_to": round_to, "uniform": uniform, "methods": methods}
    goal = check_goal(asked)
    values.check(higher_is_better, values.FLAG, "higher_is_better")
    if not callable(evaluator) and (evaluator is not None or max_drop is not None):
        raise ConfigError(
            f"evaluator is {evaluator!r:.60}, but must be a function from a model to its score"
        )
    calibration_data = Calibration(calibration, forward, dummy_input=dummy_input).in_memory()
    refuse_quantized(unwrap(model), "the search")
    dense = Surgery(weight_folds(unwrap(model))).on_copy(unwrap(model))
    if uniform:
        require_config(dense)
    validation_data = None
    if validation is not None:
        with inside("validation"):
            validation_data = calibration_data.with_batches(validation)
            validation_data = validation_data.with_batches(
                validation_data.batches_on(device_of(dense))
            )
    scores = {"dense": _score(evaluator, dense, "the dense model")} if evaluator else {}

    builder = CandidateBuilder(Subject(dense, dummy_input, calibration_data, config_list, goal))
    _note_unhandled(builder)
    builder.check_reachable(goal.budgets)
    builder.prepare()
    if evaluator is not None and max_drop is not None:
        sign = 1 if higher_is_better else -1
        best, scores["compressed"] = _smallest_within(
            builder, evaluator, scores["dense"], sign, max_drop
        )
    else:
        best = within_budgets(builder, goal.budgets)
        if evaluator is not None:
            scores["compressed"] = _score(evaluator, best.model, "the compressed model")
    if uniform and unexpressed_parts(best.model):
        raise ConfigError("the config can't express the shapes that were found; leave uniform out")
    report = _report(builder, best, scores, _fidelity(builder, best, validation_data))
    if report.fidelity is not None and report.fidelity.is_damaged and max_drop is None:
        warn(
            f"the compressed model is badly damaged: it has {report.fidelity}. Raise the budget, "
            "give it more calibration data, or fine-tune it; recover() does that without labels"
        )
    pruning = _pruning(builder)
    entries = pruning.config_list(best.cuts) if pruning else []
    return AutoResult(cast(_Model, best.model), report, entries)


def _pruning(builder: CandidateBuilder) -> PruningMethod | None:
    """Return the first method that a pruner applies. The result's `config_list` has its cuts."""
    return next(
        (each for each in builder.methods.values() if isinstance(each, PruningMethod)), None
    )


def _note_unhandled(builder: CandidateBuilder) -> None:
    """Name the large weights that can't be cut, and warn if they falsify a budget for MACs."""
    subject = builder.subject
    unhandled = unhandled_weights(subject.dense, subject.dummy_input)
    if pruning := _pruning(builder):
        cut = {ref.name for dimension in pruning.space.free for ref, _, _ in dimension.axes()}
        pruning.pins.update({name: str(use) for name, use in unhandled.items() if name not in cut})
    uncounted = [name for name, use in unhandled.items() if not use.is_counted]
    if uncounted and "macs" in subject.goal.budgets:
        warn(
            f"the MACs of {listing(uncounted)} can't be counted, so the budget covers only the "
            "rest of the model; use params or latency for the whole"
        )


def _fidelity(
    builder: CandidateBuilder, candidate: Candidate, validation: Calibration | None
) -> Fidelity:
    """Measure how close a candidate is to the dense model, on samples that it hasn't seen.

    Without `validation`, a twin with the same cuts is fitted on three quarters of the batches,
    and measured on the rest. The candidate itself must stay fitted on all of them, so that its
    `config_list` rebuilds it.
    """
    dense, data = builder.subject.dense, builder.subject.calibration
    if validation is not None:
        return measure_fidelity(candidate.model, dense, validation, "the validation data")
    if len(batches := list(data.batches)) == 1:
        source = "the only calibration batch, which it was fitted on"
        return measure_fidelity(candidate.model, dense, data, source)
    fitted = data.with_batches([batch for i, batch in enumerate(batches) if i % _HELD_OUT != 1])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the real refit has given its warnings
        twin = builder.model(candidate.cuts, fitted)
    held_out = data.with_batches(batches[1::_HELD_OUT])
    return measure_fidelity(twin, dense, held_out, "held-out calibration batches")


def _smallest_within(
    builder: CandidateBuilder, evaluator: Evaluator, dense_score: float, sign: int, max_drop: float
) -> tuple[Candidate, float]:
    """Return the smallest candidate found whose score is within `max_drop`, and its score.

    The search bisects on the fraction of parameters kept. It returns only a model that has been
    evaluated and has passed, which is the unpruned model if no other has.
    """
    best = builder.build({}, is_draft=True), dense_score
    low, high = builder.predicted(builder.deepest())["params"], 1.0
    failed = []
    while high - low > _RESOLUTION * high:
        middle = (low + high) / 2
        cuts = builder.allocate({"params": middle})
        if cuts != best[0].cuts and cuts not in failed:
            candidate = builder.build(cuts, is_draft=False)
            score = _score(evaluator, candidate.model, f"a model of {middle:.0%} of the parameters")
            if sign * (dense_score - score) <= max_drop + 1e-12:
                best = candidate, score
            else:
                failed.append(cuts)
        if cuts in failed:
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
    builder: CandidateBuilder, best: Candidate, scores: Shares, fidelity: Fidelity
) -> AutoReport:
    budgets, pruning = builder.subject.goal.budgets, _pruning(builder)
    # What a pruner may cut is listed in full, and of the other methods what they did.
    listed = [*(pruning.space.free if pruning else ()), *best.cuts]
    choices = tuple(
        Choice(
            each.name, each.unit, each.size, each.size - cut, float(builder.curves[each].at(cut))
        )
        for each in dict.fromkeys(listed)
        for cut in [best.cuts.get(each, 0)]
    )
    others = [] if "nonzeros" in budgets else ["macs", "params"]
    reached = {k: builder.meter.share(best.model, k) for k in others if k not in best.costs}
    costs, notes = {**best.costs, **reached}, describe_edits(best.model)
    algorithm = pruning.space.algorithm if pruning else ""
    return AutoReport(
        choices, algorithm, budgets, costs, scores, builder.pins, tuple(notes), fidelity
    )
