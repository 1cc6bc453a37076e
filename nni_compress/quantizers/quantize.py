"""`quantize`, which turns a trained model into one that computes with integers, and its inverse."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar, cast

from torch import nn

from nni_compress.calibration.data import Calibration, Split
from nni_compress.calibration.own_text import own_windows, saved_tokenizer, split_with_own_text
from nni_compress.calibration.sharing import pooled_batches, shared
from nni_compress.config import values
from nni_compress.config.entries import ConfigList, Entry
from nni_compress.errors import ConfigError, warn
from nni_compress.execution.batches import Forward, check_dummy_input
from nni_compress.execution.models import clean_copy, structural_copy, unshare, unwrap
from nni_compress.execution.modes import entry_point
from nni_compress.execution.offloading import is_offloaded
from nni_compress.execution.ranks import Ranks
from nni_compress.execution.self_edits import after_own_edits
from nni_compress.execution.sharding import refuse_sharded
from nni_compress.kernels.sparse.layers import as_dense
from nni_compress.layers.obstacles import refuse_quantized
from nni_compress.profiling.fidelity import measure_fidelity
from nni_compress.quantized.points import stop_rounding
from nni_compress.quantized.swapping import with_floats
from nni_compress.quantizers.by_block import quantize_by_block
from nni_compress.quantizers.outliers import avoid_long_blocks
from nni_compress.quantizers.recipe import Recipe
from nni_compress.quantizers.report import QuantizeReport, WeightChoice, build_report, choices_of
from nni_compress.quantizers.safeguards import Outcome, check_static_ranges
from nni_compress.quantizers.targets import BITS, GROUP_SIZE, check_config
from nni_compress.rounders.base import WeightRounder, find_rounder
from nni_compress.runtimes import Runtime, find_runtime
from nni_compress.support.files import PathLike
from nni_compress.surgery import probes
from nni_compress.surgery.edits import Surgery, weight_folds
from nni_compress.surgery.report import Result

_Model = TypeVar("_Model", bound=nn.Module)

ACTIVATIONS = ("auto", "dynamic", "static")


@entry_point("quantising")
def quantize(
    model: _Model,
    dummy_input: Any,
    calibration: Iterable[Any] | None = None,
    *,
    bits: int = 8,
    group_size: int | None = None,
    activations: str | None = "auto",
    algorithm: str | type[WeightRounder] | WeightRounder = "auto",
    config_list: ConfigList | None = None,
    forward: Forward | None = None,
    validation: Iterable[Any] | None = None,
    folder: PathLike | None = None,
    runtime: str = "torch",
    format: str | None = None,
    tokenizer: Any = None,
    own_text: int | None = None,
    symmetric: bool = False,
    process_group: Any = False,
) -> Result[_Model, QuantizeReport]:
    """Return a copy of the model that holds integers and computes with them, and a report.

    Args:
        dummy_input: An input of the size that you will use, on which the result is timed.
        calibration: Unlabelled batches, as for `Pruner.compress`, with a few hundred samples.
        bits: Of the weights: 8 or 4, and for llama.cpp also 6, 5, 3 and 2. Embeddings, and the
            heads of language models, keep more.
        group_size: The number of inputs that share a scale. By default that is all of an output's
            at 8 bits, and 64 at 4 bits. Where it doesn't divide the width, a smaller one is used.
        activations: "dynamic" rounds each token or image to bytes in its own range, "static" in
            one from the calibration data, and None leaves them floats. "auto" chooses for each
            layer, by its error and by what the runtime is fast at.
        algorithm: "nearest", "gptq", "refit", or a `WeightRounder`. "auto" is "refit" if there is
            calibration data, and otherwise "nearest". Should the data make the model worse on
            held-out batches, "auto" goes without it.
        config_list: Selects layers, and may give them `quant_bits` or `format`, `quant_types` and
            `group_size`.
        forward: `forward(model, batch)` runs one batch and returns the outputs.
        validation: Unlabelled batches on which `report.fidelity` is measured. Without them, one in
            eight of the calibration batches is held out for that.
        folder: Where to write each block when it is finished, for a model that doesn't fit in
            memory. The result reads its blocks from there, and a second call resumes there.
        runtime: Where the result will run: "torch", "onnxruntime", "executorch", "llama.cpp" or
            "vllm". It decides which formats pay, and which activations are rounded.
        format: The weights' format by name, in place of `bits`: "int8", "int4", "fp8", or one of
            GGUF's, such as "q4_k".
        tokenizer: With it a language model writes calibration text of its own, which is added to
            any `calibration`. For llama.cpp and vLLM, the default is the one that was saved with
            the model.
        own_text: How many windows of 256 tokens it writes: by default 36, or 18 beside other data.
        symmetric: Centre each static range on zero, so that an ONNX file has signed bytes and no
            zero points, as TensorRT requires. After a ReLU, that wastes half of the bytes.
        process_group: A `ProcessGroup`, or None for all ranks. Each of them must then make this
            call. They divide the calibration batches, and all get the result.

    Examples:
        >>> model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
        >>> batches = list(torch.randn(256, 64).split(32))
        >>> nc.quantize(model, batches[0], batches).model[0].weight.codes.dtype
        torch.int8
    """
    values.check(bits, BITS, "bits")
    values.check(group_size, GROUP_SIZE, "group_size")
    values.check(symmetric, values.FLAG, "symmetric")
    if activations is not None:
        values.check(activations, values.one_of(ACTIVATIONS), "activations")
    entries, deployed_on = check_config(config_list), find_runtime(runtime)
    formats = deployed_on.find_formats(bits, format)
    if format is not None and bits not in (8, formats[0].bits):
        raise ConfigError(f"format={format!r} and bits={bits} contradict each other; give one")
    rounder = find_rounder("refit" if algorithm == "auto" else algorithm)
    dense = prepare(model, deployed_on, tokenizer := tokenizer_for(model, deployed_on, tokenizer))
    check_dummy_input(dummy_input)
    windows = own_windows(own_text, tokenizer, calibration) if rounder.statistics else 0
    has_data = calibration is not None or windows > 0
    if algorithm == "auto" and not has_data:
        rounder = find_rounder("nearest")
    recipe = Recipe(deployed_on, formats, group_size, activations, rounder, has_data, symmetric)
    _check_activations(recipe, entries)
    notes = []
    if deployed_on.runs_text and algorithm == "auto" and not has_data and own_text is None:
        notes = ["Each weight was rounded by itself. With tokenizer=, it would be much closer."]
    needs = _needs_for_data(
        activations, entries, _name_of(algorithm) if rounder.statistics else None
    )
    if needs and not has_data:
        raise ConfigError(
            f"{needs[0]} needs calibration data; pass a few hundred unlabelled samples"
        )
    example = probes.with_noise(dummy_input)
    if (ranks := Ranks(process_group)).size > 1 and (folder is not None or is_offloaded(dense)):
        raise ConfigError("a model goes block by block in one process; leave process_group out")
    with ranks.together():
        fitted, judged = pooled_batches(calibration, ranks), pooled_batches(validation, ranks)
        data = split_with_own_text(dense, tokenizer, windows, example, fitted, judged, forward)
        data, name = shared(data, ranks), _name_of(algorithm)
        if has_data and format is None and not deployed_on.activations:
            entries, notes = avoid_long_blocks(dense, recipe, entries, data.fitted)
            entries = ranks.first(entries)
        result = apply_recipe(dense, dummy_input, data, recipe, entries, folder, name)
    result = replace(result, report=replace(result.report, notes=(*notes, *result.report.notes)))
    return cast("Result[_Model, QuantizeReport]", result)


def tokenizer_for(model: nn.Module, runtime: Runtime, given: Any) -> Any:
    if given is None and runtime.runs_text:
        return saved_tokenizer(unwrap(model))
    return getattr(given, "tokenizer", given)  # a processor has one


def prepare(model: nn.Module, runtime: Runtime, tokenizer: Any) -> nn.Module:
    """Return the float model that is rounded, or raise if it can't be."""
    dense = as_dense(unwrap(model))
    refuse_quantized(dense, "quantize")
    refuse_sharded(dense, "quantize needs whole weights; load them into a plain model first")
    return runtime.prepared(dense, tokenizer)


def apply_recipe(
    dense: nn.Module,
    dummy_input: Any,
    data: Split,
    recipe: Recipe,
    entries: list[Entry],
    folder: PathLike | None,
    algorithm: str,
) -> Result[nn.Module, QuantizeReport]:
    """Do the work of `quantize`, whose arguments have been checked."""
    example, notes, is_our_choice = data.fitted.dummy_input, [], algorithm == "auto"
    name = ("refit" if recipe.has_data else "nearest") if is_our_choice else algorithm
    if folder is not None or is_offloaded(dense):
        twin, rows, fidelity = quantize_by_block(dense, entries, example, data, recipe, folder)
        dummy_input = None  # a time that includes reading the disk would say nothing
    else:
        dense = after_own_edits(dense, probes.probe_of(example))
        outcome = _in_memory(dense, entries, example, data, recipe)
        if recipe.has_data and not _needs_for_data(recipe.activations, entries, None):
            plain = _plainly(dense, entries, example, data, recipe) if is_our_choice else outcome
            check_static_ranges(outcome, plain, dense, data)
            if plain is not outcome and not outcome.is_no_worse_than(plain):
                notes = [f"The calibration data wasn't used. With it there was {outcome.fidelity}."]
                outcome, name = plain, "nearest"
        twin, rows, fidelity = outcome.model, choices_of(outcome.targets), outcome.fidelity
        unshare(twin)
    if fidelity.is_damaged:
        advice = _advice(rows, "refit" if is_our_choice else name, recipe)
        warn(f"the quantised model is badly damaged: it has {fidelity}. {advice}")
    timed = dummy_input if recipe.runtime.name == "torch" else None
    return Result(twin, build_report(twin, dense, rows, name, timed, fidelity, notes))


def _name_of(algorithm: Any) -> str:
    return algorithm if isinstance(algorithm, str) else type(find_rounder(algorithm)).__name__


def _check_activations(recipe: Recipe, entries: list[Entry]) -> None:
    runtime, types = recipe.runtime, {t for entry in entries for t in entry.get("quant_types", ())}
    asked = {recipe.activations} - {"auto", None}
    asked |= {"dynamic"} if "input" in types else set()
    asked |= {"static"} if "output" in types else set()
    if asked and not runtime.activations:
        raise ConfigError(
            f"{runtime.name} rounds activations by itself; leave out activations and quant_types"
        )
    if not asked.issubset(runtime.activations):
        raise ConfigError(
            f"for {runtime.name}, each token is rounded in its own range; leave out "
            "activations='static' and the quant_type 'output'"
        )


def _in_memory(
    dense: nn.Module, entries: list[Entry], example: Any, data: Split, recipe: Recipe
) -> Outcome:
    twin = Surgery(weight_folds(dense)).apply(structural_copy(dense)).eval()
    twin, targets = recipe.apply(twin, entries, example, data.fitted)
    return Outcome(twin, targets, measure_fidelity(twin, dense, data.held_out, data.source))


def _plainly(
    dense: nn.Module, entries: list[Entry], example: Any, data: Split, recipe: Recipe
) -> Outcome:
    """Return what the call would give without calibration data, judged on the same batches."""
    data = data._replace(fitted=Calibration([example], dummy_input=example))
    recipe = replace(recipe, rounder=find_rounder("nearest"), has_data=False)
    return _in_memory(dense, entries, example, data, recipe)


def _advice(rows: list[WeightChoice], algorithm: str, recipe: Recipe) -> str:
    """Name the remedies that this call hasn't used yet."""
    has_data = recipe.has_data
    remedies = {
        "pass calibration data": not has_data,
        'use algorithm="refit"': has_data and algorithm != "refit",
        "give it more calibration data": has_data and algorithm == "refit",
        "use more bits" if recipe.runtime.runs_text else "use eight bits": any(
            row.bits < 8 for row in rows
        ),
        "pass activations=None": any(row.activations for row in rows),
        "exclude the layers that sensitivity(bits=True) finds sensitive": True,
    }
    return (
        f"You can {', '.join(r for r, applies in remedies.items() if applies)}, or use QATQuantizer"
    )


def _needs_for_data(
    activations: str | None, entries: list[Entry], algorithm: str | None
) -> list[str]:
    needs = {
        'activations="static"': activations == "static",
        "the quant_type 'output'": any("output" in e.get("quant_types", ()) for e in entries),
        f"the algorithm {algorithm!r}": algorithm is not None,
    }
    return [name for name, is_asked in needs.items() if is_asked]


@entry_point()
def dequantize(model: _Model) -> _Model:
    """Return a float copy of a quantised model, which can be trained or pruned further.

    It has the values that the integers stand for. Norms that were folded stay folded.

    Examples:
        >>> small = nc.quantize(nn.Linear(8, 4), torch.randn(2, 8)).model
        >>> nc.dequantize(small).weight.dtype
        torch.float32
    """
    twin: _Model = clean_copy(with_floats(unwrap(model)))  # type: ignore[assignment]
    stop_rounding(twin)
    for parameter in twin.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    return twin
