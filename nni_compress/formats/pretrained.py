"""Export to a folder that the stock `from_pretrained` loads, checked by loading it."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nni_compress.errors import ConfigError, listing, warn
from nni_compress.execution.batches import device_of, map_tensors
from nni_compress.execution.models import clean_copy, unwrap
from nni_compress.execution.modes import keeping_random_state, outside_inference_mode
from nni_compress.execution.sharding import refuse_sharded
from nni_compress.execution.tensors import index_tensors
from nni_compress.kernels.sparse.layers import as_dense
from nni_compress.layers.config_sizes import ConfigSizes, shapes_of
from nni_compress.layers.obstacles import refuse_quantized
from nni_compress.layers.pretrained import is_pretrained, pretrained_parts
from nni_compress.support.files import PathLike, publish_folder
from nni_compress.support.progress import reporting
from nni_compress.surgery import check, probes
from nni_compress.surgery.edits import ReplaceModule, SetConfig, Surgery
from nni_compress.surgery.padding import REMEDY, padded

# An earlier export's weights would be loaded in place of ours, or be left to confuse.
_WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin*")


@dataclass(frozen=True, repr=False)
class PretrainedReport:
    """What `export_pretrained` wrote.

    Attributes:
        params: The number of parameters in the folder.
        padding: How many of those are zeros that were added to fit the config.
        was_run: Whether the loaded model's outputs were compared, as well as its tensors.
    """

    folder: Path
    params: int
    padding: int
    was_run: bool

    def __repr__(self) -> str:
        checked = "outputs" if self.was_run else "tensors; pass dummy_input to compare outputs too"
        lines = [
            f"{self.folder} has {self.params:,} parameters, and loads with the same {checked}."
        ]
        if self.padding:
            lines.append(
                f"The config can't express the model's widths, so {self.padding:,} zeros were "
                f"added ({self.padding / (self.params - self.padding):.1%} more parameters). "
                "They take room and time; auto_compress with uniform=True needs none."
            )
        return "\n".join(lines)


@reporting("exporting")
@outside_inference_mode
def export_pretrained(
    model: nn.Module, folder: PathLike, *, tokenizer: Any = None, dummy_input: Any = None
) -> PretrainedReport:
    """Write a folder that `from_pretrained` loads without this package, and return a report.

    If the config can't express the model's widths, they are padded with zeros to the nearest that
    it can, with a warning. The folder is kept only if it loads, and gives the model's outputs.

    Args:
        model: A model of transformers, or one such as a `SentenceTransformer` that holds some and
            has its own `save_pretrained`. It isn't changed.
        tokenizer: A tokenizer, an image processor or a processor, to be saved with the model.
        dummy_input: The input to compare on. For text, images and speech, one is made up.

    Examples:
        >>> from transformers import GPT2Config, GPT2Model
        >>> model = GPT2Model(GPT2Config(n_embd=8, n_layer=1, n_head=2))
        >>> nc.export_pretrained(model, "small").padding
        0
    """
    model = as_dense(unwrap(model))
    refuse_sharded(model, "the folder is written from whole weights; use pruner.export_model")
    refuse_quantized(model, "a folder for transformers")
    parts = pretrained_parts(model)
    if not parts or not hasattr(model, "save_pretrained"):
        remedy = f"pass its part {listing(parts)}" if parts else "use save and load, or export_onnx"
        raise ConfigError(f"a {type(model).__name__} is no model of transformers; {remedy}")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise ConfigError(f"tokenizer is {tokenizer!r:.60}, but must be a tokenizer or a processor")

    twin: Any = clean_copy(model, {id(r.tensor): r.tensor for r in index_tensors(model).values()})
    for name, part in parts.items():
        twin = _fit_config(twin, name, part, dummy_input if part is model else None)
    example = dummy_input if dummy_input is not None else _made_up_input(model)
    with publish_folder(folder, replaces=_WEIGHT_FILES) as temporary:
        twin.save_pretrained(str(temporary))
        if tokenizer is not None:
            tokenizer.save_pretrained(str(temporary))
        _check_folder(temporary, twin, model, example)

    before, after = (sum(p.numel() for p in each.parameters()) for each in (model, twin))
    report = PretrainedReport(Path(folder), after, after - before, example is not None)
    if report.padding:
        warn(str(report).splitlines()[-1])
    return report


def _fit_config(twin: nn.Module, name: str, part: nn.Module, example: Any) -> nn.Module:
    """Update the config of one part of the copy, and pad that part if it must be."""
    sizes, shapes = ConfigSizes(part), shapes_of(part)
    if not sizes.shapes:
        raise ConfigError(
            f"a {type(part).__name__} can't be built from its config; use save and load"
        )
    changes = sizes.smallest_holding(shapes)
    if sizes.shapes_with(changes) == shapes:
        return Surgery([SetConfig(name, *change) for change in changes.items()]).apply(twin)
    if example is None and (example := _made_up_input(part)) is None:
        raise ConfigError(f"padding this model to fit its config needs a dummy_input; or {REMEDY}")
    in_float32 = map_tensors(lambda t: t.float() if t.is_floating_point() else t, example)
    return Surgery([ReplaceModule(name, padded(part, changes, in_float32))]).apply(twin)


def _check_folder(folder: Path, written: nn.Module, model: nn.Module, example: Any) -> None:
    kind: Any = type(model)
    try:
        with keeping_random_state():
            if is_pretrained(model):
                loaded = kind.from_pretrained(folder, dtype="auto")
            else:
                loaded = getattr(kind, "from_pretrained", kind)(str(folder))
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"the folder wouldn't load ({reason:.200}); {REMEDY}") from error
    state = loaded.state_dict()
    for name, tensor in written.state_dict().items():
        if name not in state or not state[name].cpu().equal(tensor.cpu().to(state[name].dtype)):
            raise ConfigError(f"{name!r} wouldn't come back from the folder; use save and load")
    if example is not None:
        loaded.to(device_of(model))
        probe = probes.probe_of(probes.with_noise(example))
        if not check.agrees(loaded, model, probe, floor=1e-3):
            raise ConfigError(f"the model in the folder would give other outputs; {REMEDY}")


def _made_up_input(model: nn.Module) -> dict[str, Any] | None:
    """Return keyword arguments that a model of transformers runs on, or None if we find none."""
    if is_pretrained(model):
        with keeping_random_state():
            torch.manual_seed(0)
            return next((each for each in _inputs_to_try(model) if probes.runs(model, each)), None)
    return None


def _inputs_to_try(model: Any) -> Iterator[dict[str, Any]]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    side = getattr(vision, "image_size", 224)
    image = getattr(vision, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side)
    frames = 2 * getattr(config, "max_source_positions", 50)
    ids = torch.randint(min(getattr(config.get_text_config(), "vocab_size", 2), 1000), (2, 9))
    known = {
        "input_ids": ids,
        "pixel_values": torch.randn(2, *image).to(model.dtype),
        "input_features": torch.randn(2, getattr(config, "num_mel_bins", 80), frames).to(
            model.dtype
        ),
        "input_values": torch.randn(2, 4000).to(model.dtype),
    }
    inputs = {name: value for name, value in known.items() if name in accepted}
    decoder = {"decoder_input_ids": ids[:, :5]} if "decoder_input_ids" in accepted else {}
    yield inputs | decoder
    if len(inputs) > 1 and model.main_input_name in inputs:
        yield {model.main_input_name: inputs[model.main_input_name]} | decoder
