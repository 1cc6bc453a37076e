"""`auto_compress`, which searches for the most accurate model that meets a budget."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from torch import nn

from nni_compress.blockwise.driver import BlockByBlock
from nni_compress.calibration.data import VALIDATION, Calibration, Split
from nni_compress.calibration.own_text import own_windows, split_with_own_text
from nni_compress.config import values
from nni_compress.config.entries import ConfigList, Entry, check_list
from nni_compress.errors import ConfigError, listing, warn
from nni_compress.execution.batches import Forward
from nni_compress.execution.models import clean_copy, structural_copy, unwrap
from nni_compress.execution.modes import entry_point
from nni_compress.execution.offloading import is_offloaded
from nni_compress.execution.self_edits import after_own_edits
from nni_compress.formats.quantized import placeholder
from nni_compress.formats.save import dense_size
from nni_compress.layers.obstacles import refuse_quantized
from nni_compress.profiling.unhandled import unhandled_weights
from nni_compress.quantized.swapping import with_floats
from nni_compress.quantizers.quantize import prepare, tokenizer_for
from nni_compress.quantizers.targets import FORMAT_KEYS, check_config
from nni_compress.runtimes import find_runtime
from nni_compress.search.budgeting.candidates import CandidateBuilder
from nni_compress.search.budgeting.feedback import within_budgets
from nni_compress.search.budgeting.quality import Evaluator, score, smallest_within
from nni_compress.search.filling.fill import Filling
from nni_compress.search.findings import HeldOut, build_report, config_list_of, pruning_methods
from nni_compress.search.forecast import forecast
from nni_compress.search.goal import KEYS, Goal, Shares, check_goal
from nni_compress.search.methods.base import Subject
from nni_compress.search.methods.uniform import require_config
from nni_compress.search.report import AutoResult
from nni_compress.support.files import PathLike
from nni_compress.support.progress import Progress
from nni_compress.surgery.edits import Surgery, weight_folds
from nni_compress.surgery.pretrained_config import unexpressed_parts
from nni_compress.surgery.probes import probe_of, with_noise

_Model = TypeVar("_Model", bound=nn.Module)
# With distillation, the most batches that the refits take, and that measure the fidelity.
_FITTED_BATCHES = 16
# The batches to refit on, those to train on, and any to measure the fidelity on.
_Divided = tuple[Calibration, Calibration, HeldOut | None]
_UNTRAINED = ("bits", "weights", "1x4 blocks")  # these are cut after the distillation


@entry_point("compressing")
def auto_compress(
    model: _Model,
    dummy_input: Any,
    calibration: Iterable[Any] | None = None,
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
    bytes: float | str | None = None,
    runtime: str = "torch",
    minimize: str = "params",
    distill_steps: int = 0,
    tokenizer: Any = None,
    own_text: int | None = None,
    folder: PathLike | None = None,
) -> AutoResult[_Model]:
    """Return a compressed copy of the model that meets a budget, without labels.

    With `methods="all"` it is the best mix of fewer channels, fewer blocks, zeros and integers. By
    default it only loses channels and attention heads, and so can be trained further. Budgets are
    fractions of the dense model's costs on `dummy_input`. All but `nonzeros` can be combined.

    Args:
        calibration: Batches, as for `Pruner.compress`, with a few hundred samples in all.
        nonzeros: A budget for non-zero parameters. With it, individual weights are set to zero
            instead of channels and heads being removed.
        latency: A budget for latency, as measured on this machine with the current number of
            threads.
        max_drop: An alternative to a budget. The search then finds the model with the least
            of `minimize` whose score is at most this much worse than the dense model's.
        evaluator: `evaluator(model)` returns a model's score. It is required with `max_drop`. With
            a budget, the score is only reported.
        forward: `forward(model, batch)` runs one batch and returns the outputs.
        config_list: Selects the layers that may be pruned. A `sparsity` in it is an upper bound.
            For llama.cpp or vLLM, with "quantize" alone, it excludes layers or fixes formats.
        round_to: The number of channels kept is a multiple of this. By default, the search chooses
            the multiple.
        uniform: Keep to shapes that the config of a transformers model can express, so that the
            stock `from_pretrained` loads the result.
        validation: Unlabelled batches on which `report.fidelity` is measured. Without them, some
            of the calibration batches serve for that.
        methods: Any of "width", "experts", "hidden", "depth", "sparsity" and "quantize", or "all".
            By default it is "sparsity" for `nonzeros`, "quantize" for `bytes` in llama.cpp or
            vLLM, and otherwise "width".
        bytes: A budget for the size of the file that `save` writes, or for llama.cpp `export_gguf`,
            or for vLLM `export_pretrained`. It may also be a size, such as "90MB".
        runtime: Where the result will run: "torch", "onnxruntime", "executorch", "llama.cpp" or
            "vllm".
        minimize: What `max_drop` makes smallest: "params", "bytes", "macs" or "latency".
        distill_steps: For so many batches, a model that lost channels or blocks then learns from
            the dense one. Give it thousands of samples for that; the refits use 16 of the batches.
        tokenizer: As for `quantize`. With it, a language model needs no `calibration`.
        own_text: As for `quantize`.
        folder: As for `quantize`. A model on disk, or one with a folder, goes block by block.

    Returns:
        A result with `model` and `report`. If the only method is "width" or "sparsity", its
        `config_list` reproduces the model. For llama.cpp and vLLM, that has the formats.

    Examples:
        >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))
        >>> batches = list(torch.randn(256, 8).split(32))
        >>> result = nc.auto_compress(model, batches[0], batches, macs=0.5)
        >>> result.model[0]
        Linear(in_features=8, out_features=32, bias=True)
    """
    given = locals()
    goal = check_goal({key: given[key] for key in KEYS})
    values.check(higher_is_better, values.FLAG, "higher_is_better")
    if not callable(evaluator) and (evaluator is not None or max_drop is not None):
        raise ConfigError(
            f"evaluator is {evaluator!r:.60}, but must be a function from a model to its score"
        )
    refuse_quantized(model := unwrap(model), "the search")  # type: ignore[assignment]
    deployed_on = find_runtime(goal.runtime)
    deployed_on.check_installed()
    tokenizer = tokenizer_for(model, deployed_on, tokenizer)
    ready = prepare(model, deployed_on, tokenizer) if deployed_on.runs_text else model
    windows = own_windows(own_text, tokenizer, calibration)
    if calibration is None and not windows:
        raise ConfigError(
            "calibration is missing; pass a few hundred unlabelled samples, or for a language "
            "model its tokenizer, so that it writes its own"
        )
    whole = dense_size(model) if goal.fills or goal.size is not None else 0
    if goal.size is not None:
        goal = replace(goal, budgets={**goal.budgets, "bytes": goal.size / whole})
    read = partial(
        split_with_own_text,
        ready,
        tokenizer,
        windows,
        dummy_input,
        calibration,
        validation,
        forward,
    )
    search = partial(_search, model, dummy_input, config_list)
    if goal.fills:
        cutting = replace(goal, methods=[name for name in goal.methods if name != "quantize"])

        def prune(budgets: Shares, data: Split) -> AutoResult[nn.Module]:
            spill = folder and Path(folder, "pruned")
            return search(replace(cutting, budgets=budgets), _divide(cutting, data), folder=spill)

        entries = _for_formats(config_list, may_prune=bool(cutting.methods))
        filling = Filling(ready, whole, dummy_input, deployed_on, tokenizer, entries, folder)
        result = filling.run(goal.budgets, read, prune if cutting.methods else None)
        if evaluator is not None:
            pairs = dict[str, nn.Module](dense=model, compressed=result.model).items()
            scores = {name: score(evaluator, each, f"the {name} model") for name, each in pairs}
            result = replace(result, report=replace(result.report, scores=scores))
    elif goal.is_plain and validation is None and not (windows or folder or is_offloaded(model)):
        data = Calibration(cast(Any, calibration), forward, dummy_input=dummy_input).in_memory()
        result = search(goal, (data, data, None), evaluator, higher_is_better)
    else:
        result = search(goal, _divide(goal, read()), evaluator, higher_is_better, folder)
    return cast("AutoResult[_Model]", result)


def _for_formats(config_list: ConfigList | None, *, may_prune: bool) -> list[Entry]:
    """Return the entries that select the weights to quantise. One with a format only fixes it."""
    if may_prune:
        if any(entry.keys() & FORMAT_KEYS for entry in check_list(config_list or [{}])):
            raise ConfigError(
                "config_list selects what may be pruned here; to set formats too, prune first, "
                'and then call again with methods="quantize"'
            )
        return []
    entries = check_config(config_list)
    selects = any(not (entry.get("exclude") or entry.keys() & FORMAT_KEYS) for entry in entries)
    return entries if selects else [{"op_types": ["default"]}, *entries]


def _search(
    model: nn.Module,
    dummy_input: Any,
    config_list: ConfigList | None,
    goal: Goal,
    data: _Divided,
    evaluator: Evaluator | None = None,
    higher_is_better: bool = True,
    folder: PathLike | None = None,
) -> AutoResult[nn.Module]:
    (fitted, samples, held_out), max_drop = data, goal.max_drop
    subject = Subject(model, dummy_input, fitted, samples, config_list, goal)
    if folder is not None or is_offloaded(model):
        subject = _on_disk(subject, held_out, folder)
    else:
        dense = after_own_edits(model, probe_of(dummy_input))
        is_frozen = any(each.is_inference() for each in dense.parameters())
        dense = clean_copy(dense) if is_frozen else structural_copy(dense)
        subject = replace(subject, dense=Surgery(weight_folds(dense)).apply(dense))
    dense = subject.dense
    if goal.uniform:
        require_config(dense)
    scores = {"dense": score(evaluator, subject.original, "the dense model")} if evaluator else {}

    with Progress((times := forecast(subject)).title):
        builder = CandidateBuilder(subject)
        _note_unhandled(builder)
        if evaluator is not None and max_drop is not None:
            sign = 1 if higher_is_better else -1
            best, scores["compressed"] = smallest_within(
                builder, evaluator, scores["dense"], sign, max_drop
            )
        else:
            best = within_budgets(builder, goal.budgets, drafts_first=times.has_cheap_drafts)
            if evaluator is not None:
                scores["compressed"] = score(evaluator, best.model, "the compressed model")
    if goal.uniform and unexpressed_parts(with_floats(best.model, placeholder)):
        raise ConfigError("the config can't express the shapes that were found; leave uniform out")
    report, fidelity = build_report(builder, best, scores, held_out)
    if fidelity is not None and fidelity.is_damaged and max_drop is None:
        advice = "Raise the budget, give it more calibration data, or train it"
        if not goal.distill_steps and any(each.unit not in _UNTRAINED for each in best.cuts):
            advice += "; distill_steps does that without labels"
        warn(f"the compressed model is badly damaged: it has {fidelity}. {advice}")
    return AutoResult(best.model, report, config_list_of(builder, best.cuts))


def _on_disk(subject: Subject, held_out: HeldOut | None, folder: PathLike | None) -> Subject:
    goal, model = subject.goal, subject.dense
    if key := goal.needs_whole_model:
        raise ConfigError(
            f"{key} needs the whole model in memory; for one on disk, or with a folder, give a "
            "budget in bytes, params or macs",
            path=(key,),
        )
    assert held_out is not None
    split = Split(subject.calibration, *held_out)
    blocks = BlockByBlock(model, with_noise(subject.dummy_input), split)
    path = None if folder is None else Path(folder)
    return replace(subject, dense=blocks.paged(), on_disk=model, blocks=blocks.names, folder=path)


def _divide(goal: Goal, data: Split) -> _Divided:
    samples, held_out, source = data
    if not goal.distill_steps:
        return samples, samples, (held_out, source)
    return _some(samples), samples, (held_out if source == VALIDATION else _some(held_out), source)


def _some(data: Calibration) -> Calibration:
    batches = list(data.batches)
    return data.with_batches(batches[:: -(-len(batches) // _FITTED_BATCHES)])


def _note_unhandled(builder: CandidateBuilder) -> None:
    """Name the large weights that can't be cut, and warn if they falsify a budget for MACs."""
    subject = builder.subject
    unhandled = unhandled_weights(subject.dense, subject.dummy_input)
    if methods := pruning_methods(builder):
        cut = {ref.name for m in methods for each in m.space.free for ref, _, _ in each.axes()}
        methods[0].pins.update(
            {name: str(use) for name, use in unhandled.items() if name not in cut}
        )
    uncounted = [name for name, use in unhandled.items() if not use.is_counted]
    if uncounted and "macs" in subject.goal.budgets:
        warn(
            f"the MACs of {listing(uncounted)} can't be counted, so the budget covers only the "
            "rest of the model; use params or latency for the whole"
        )
