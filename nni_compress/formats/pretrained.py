"""Export to a folder that the stock `from_pretrained` loads, checked by loading it."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from nni_compress.errors import ConfigError, listing, warn
from nni_compress.execution.batches import map_tensors
from nni_compress.execution.models import structural_copy, unwrap
from nni_compress.execution.modes import entry_point
from nni_compress.execution.offloading import is_offloaded
from nni_compress.execution.sharding import refuse_sharded
from nni_compress.execution.tensors import join
from nni_compress.formats.compressed import layout
from nni_compress.formats.compressed.schemes import Schemes
from nni_compress.formats.destination import Destination
from nni_compress.formats.folder_check import Written, check_folder
from nni_compress.formats.onnx.folder import write_onnx_folder
from nni_compress.formats.quantized import placeholder
from nni_compress.kernels.sparse.layers import as_dense
from nni_compress.layers.computed import is_weight_normed, restore_weight_norm
from nni_compress.layers.config_sizes import ConfigSizes, shapes_of, skeleton
from nni_compress.layers.obstacles import has_unmerged_lora
from nni_compress.layers.pretrained import is_pretrained, own_config, pretrained_parts
from nni_compress.layers.routers import refuse_masked_experts
from nni_compress.quantized.swapping import places_of_weights, with_floats
from nni_compress.quantized.weight import QuantizedWeight
from nni_compress.support.extras import require
from nni_compress.support.files import PathLike, files_in, staging_folder
from nni_compress.surgery import history
from nni_compress.surgery.edits import ReplaceModule, SetConfig, Surgery
from nni_compress.surgery.made_up import made_up_input
from nni_compress.surgery.padding import REMEDY, padded
from nni_compress.surgery.stock_methods import folded_part

_SHARD_SIZE = "2GB"
_OTHER_FILES = 4096  # at most what the record of an export and the headers of shards take
_CALL_FIRST = (
    "Call the loaded model once before generate. transformers expands the integers at that call, "
    "but generate would run the encoder alone before it."
)
_UNPACKED = "Each weight takes a byte, since this model's code fails on loading packed ones."
_TOO_LARGE = "It wasn't run, since transformers would expand it to floats that don't fit in memory."


@dataclass(frozen=True, repr=False)
class PretrainedReport:
    """What `export_pretrained` wrote.

    Attributes:
        params: The number of parameters in the folder.
        padding: How many of those are zeros that were added to fit the config.
        was_run: Whether the loaded model's outputs were compared, as well as its tensors.
        notes: Where a quantised model's folder differs from the model.
        obstacles: For each runtime, why it doesn't load the folder, or None if it does.
    """

    folder: Path
    params: int
    padding: int
    was_run: bool
    notes: tuple[str, ...]
    obstacles: Mapping[str, str | None]

    @property
    def runtimes(self) -> tuple[str, ...]:
        """Those that load the folder, provided that they know the architecture."""
        return tuple(name for name, obstacle in self.obstacles.items() if obstacle is None)

    def differences(self) -> list[str]:
        padding = (
            f"The config can't express the model's widths, so {self.padding:,} zeros were "
            f"added ({self.padding / (self.params - self.padding):.1%} more parameters). "
            "They take room and time; auto_compress with uniform=True needs none."
        )
        return [padding, *self.notes] if self.padding else [*self.notes]

    def __repr__(self) -> str:
        checked = "outputs" if self.was_run else "tensors; pass dummy_input to compare outputs too"
        checked = "tensors" if _TOO_LARGE in self.notes else checked
        lines = [
            f"{self.folder} has {self.params:,} parameters, and loads with the same {checked}.",
            f"It is for {' and '.join(self.runtimes)}.",
            *(f"It is not for {name}: {why}." for name, why in self.obstacles.items() if why),
        ]
        return "\n".join([*lines, *self.differences()])


@entry_point("exporting")
def export_pretrained(
    model: nn.Module,
    folder: PathLike,
    *,
    tokenizer: Any = None,
    dummy_input: Any = None,
    onnx: bool = False,
    smallest: bool = False,
) -> PretrainedReport:
    """Write a folder that `from_pretrained` loads without this package, and return a report.

    If the config can't express the model's widths, they are padded with zeros to the nearest that
    it can, with a warning. The folder is kept only if it loads, and gives the model's outputs.
    A quantised model is written in the layout of `compressed-tensors`, and the report says whether
    vLLM loads that. Only the files of an earlier export are replaced, and a folder in which others
    are in the way is refused.

    Args:
        model: A model of transformers, or one such as a `SentenceTransformer` that holds some and
            has its own `save_pretrained`. It isn't changed.
        tokenizer: A tokenizer, an image processor or a processor, to be saved with the model.
        dummy_input: The input to compare on. For text, images and speech, one is made up.
        onnx: Write `onnx/model.onnx` in place of the weights, for optimum and the ONNX backend of
            sentence-transformers. That takes any widths, folded norms and rounded activations.
        smallest: Keep a language model's embedding and head in integers, which vLLM can't read.

    Examples:
        >>> from transformers import GPT2Config, GPT2Model
        >>> model = GPT2Model(GPT2Config(n_embd=8, n_layer=1, n_head=2))
        >>> nc.export_pretrained(model, "small").padding
        0
    """
    model = as_dense(unwrap(model))
    refuse_sharded(model, "the folder is written from whole weights; use pruner.export_model")
    if is_offloaded(model):
        raise ConfigError("the model is offloaded; use its own save_pretrained")
    if any(map(has_unmerged_lora, model.modules())):
        raise ConfigError(
            "the model has an unmerged LoRA adapter, for which the folder has no place; merge it "
            "(in peft, with merge_and_unload) before you prune or quantise, or use save"
        )
    parts = pretrained_parts(model)
    if not parts or not hasattr(model, "save_pretrained"):
        remedy = f"pass its part {listing(parts)}" if parts else "use save and load, or export_onnx"
        raise ConfigError(f"a {type(model).__name__} is no model of transformers; {remedy}")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise ConfigError(f"tokenizer is {tokenizer!r:.60}, but must be a tokenizer or a processor")

    if onnx:
        return _export_for_onnx(model, Path(folder), tokenizer, dummy_input)
    refuse_masked_experts(model)
    weights = {places[0].name: weight for weight, places in places_of_weights(model).items()}
    if weights:
        check_quantized_export(model)
    twin: Any = _with_weight_norms(model, weights)
    if change := next(filter(None, map(folded_part, pretrained_parts(twin).values())), None):
        raise ConfigError(f"{change}, which no config can express; use save, or export_onnx")
    destination = Destination(folder, model, tokenizer)

    before = sum(p.numel() for p in twin.parameters())
    for name, part in pretrained_parts(twin).items():
        if weights and not ConfigSizes(part).can_express(shapes_of(part)):
            twin = part = _with_weight_norms(with_floats(model), {})  # padding needs the values
        twin = fit_config(twin, name, part, dummy_input if part is twin else None)
    is_too_large = bool(weights) and 2 * sum(p.nbytes for p in twin.parameters()) > _free_memory()
    example = dummy_input if dummy_input is not None or is_too_large else made_up_input(model)
    example = None if is_too_large else example

    shapes = shapes_of(twin)
    unpadded = {name: weight for name, weight in weights.items() if weight.shape == shapes[name]}

    def write(*, may_pack: bool) -> Written:
        schemes = _schemes(twin, unpadded, may_pack=may_pack, smallest=smallest)
        written = Written(twin, layout.tensors_of(twin, unpadded, schemes), unpadded, schemes)
        with staging_folder(folder) as temporary:
            if weights:
                twin.save_pretrained(
                    str(temporary),
                    state_dict=dict(written.tensors),  # transformers empties it
                    max_shard_size=_SHARD_SIZE,
                    save_original_format=not schemes.has_own_names,
                )
            else:
                twin.save_pretrained(str(temporary))
            if tokenizer is not None:
                tokenizer.save_pretrained(str(temporary))
            check_folder(temporary, written, model, example, is_too_large=is_too_large)
            destination.publish(temporary)
        return written

    notes = [_TOO_LARGE] if is_too_large else []
    try:
        written = write(may_pack=True)
    except ConfigError as error:
        is_served = any(weight.mode.is_served for weight in weights.values())
        if is_served or not weights or not isinstance(error.__cause__, AttributeError):
            raise
        written, notes = write(may_pack=False), [*notes, _UNPACKED]
    notes = [*_notes_on(written, sorted(weights.keys() - unpadded.keys())), *notes]
    if weights and twin.config.is_encoder_decoder:
        notes.append(_CALL_FIRST)
    obstacles = {
        "transformers": written.schemes.obstacle_for_transformers(),
        "vllm": written.schemes.obstacle_for_vllm(),
    }
    after = sum(p.numel() for p in twin.parameters())
    report = PretrainedReport(
        Path(folder), after, after - before, example is not None, tuple(notes), obstacles
    )
    for line in report.differences():
        warn(line)
    return report


def _with_weight_norms(model: nn.Module, weights: dict[str, QuantizedWeight]) -> nn.Module:
    """Return a copy without integers, in which the weight norms that its config builds are back.

    Such a layer is written as floats, and so is taken out of `weights`.
    """
    twin = structural_copy(with_floats(model, placeholder))
    for path, part in pretrained_parts(twin).items():
        folded = [name for name, each in part.named_modules() if history.FOLDED_WEIGHT.of(each)]
        built = dict(stock.named_modules()) if folded and (stock := skeleton(part, {})) else {}
        for name in folded:
            if is_parametrized(built.get(name, part)) and is_weight_normed(built[name]):
                layer = part.get_submodule(name)
                if (integers := weights.pop(join(path, f"{name}.weight"), None)) is not None:
                    layer.weight = nn.Parameter(integers.dequantized())
                restore_weight_norm(layer, built[name])
                history.FOLDED_WEIGHT.write(layer, False)
    return twin


def _export_for_onnx(
    model: nn.Module, folder: Path, tokenizer: Any, dummy_input: Any
) -> PretrainedReport:
    destination = Destination(folder, model, tokenizer)
    with staging_folder(folder) as temporary:
        notes = write_onnx_folder(model, temporary, dummy_input).notes
        if tokenizer is not None:
            tokenizer.save_pretrained(str(temporary))
        destination.publish(temporary)
    params = sum(each.numel() for each in with_floats(model, placeholder).parameters())
    return PretrainedReport(folder, params, 0, True, notes, {"onnxruntime": None})


def check_quantized_export(model: nn.Module) -> None:
    """Raise if no folder can be written for this model once it is quantised."""
    if not is_pretrained(model):
        raise ConfigError(
            f"a quantised {type(model).__name__} has no folder; export its part "
            f"{listing(pretrained_parts(model))}, or use save or export_onnx"
        )
    require_compressed_tensors()


def require_compressed_tensors() -> None:
    require("compressed_tensors", extra="compressed", purpose="checking a quantised folder")


def _free_memory() -> int:
    psutil = require("psutil", extra="compressed", purpose="checking a quantised folder")
    return int(psutil.virtual_memory().available)


def folder_size(model: Any, tokenizer: Any) -> int:
    """Return at least the size of the folder for a model that was made for vLLM."""
    weights = {places[0].name: weight for weight, places in places_of_weights(model).items()}
    twin: Any = structural_copy(with_floats(model, placeholder))
    schemes = _schemes(twin, weights)
    with tempfile.TemporaryDirectory() as folder:
        for part in filter(None, (twin.config, twin.generation_config)):
            part.to_json_file(Path(folder, type(part).__name__))
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        texts = sum(Path(folder, name).stat().st_size for name in files_in(Path(folder)))
    return layout.bytes_of(twin, weights, schemes) + texts + _OTHER_FILES


def _schemes(twin: Any, weights: Mapping[str, QuantizedWeight], **options: bool) -> Schemes:
    """Choose the schemes, and put them into the copy's config."""
    schemes = Schemes(twin, weights, **options)
    if (config := layout.config_of(twin, schemes)) is not None:
        own_config(twin).quantization_config = config
    return schemes


def _notes_on(written: Written, padded: Sequence[str]) -> list[str]:
    notes, schemes = [], written.schemes
    if floats := [*schemes.unsupported, *padded]:
        notes.append(
            f"{listing(floats, 3)} are written as floats: transformers has no layout for their "
            "kind or their sizes. save keeps all integers."
        )
    if again := [name for name in schemes.of if written.weights[name].factors is not None]:
        notes.append(
            f"{listing(again, 3)} had taken in outliers, which the layout can't express. They were "
            "rounded again, and take float inputs; runtime='vllm' or activations=None avoids that."
        )
    return notes


def fit_config(twin: nn.Module, name: str, part: nn.Module, example: Any) -> nn.Module:
    """Update the config of one part of the copy, and pad that part if it must be."""
    sizes, shapes = ConfigSizes(part), shapes_of(part)
    if not sizes.shapes:
        raise ConfigError(
            f"a {type(part).__name__} can't be built from its config; use save and load"
        )
    changes = sizes.smallest_holding(shapes)
    if sizes.shapes_with(changes) == shapes:
        return Surgery([SetConfig(name, *change) for change in changes.items()]).apply(twin)
    if example is None and (example := made_up_input(part)) is None:
        raise ConfigError(f"padding this model to fit its config needs a dummy_input; or {REMEDY}")
    in_float32 = map_tensors(lambda t: t.float() if t.is_floating_point() else t, example)
    return Surgery([ReplaceModule(name, padded(part, changes, in_float32))]).apply(twin)
