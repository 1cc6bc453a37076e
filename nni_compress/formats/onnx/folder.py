"""A model of transformers as `onnx/model.onnx` beside its config, where optimum looks for it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError, listing
from nni_compress.execution.batches import arguments
from nni_compress.execution.models import structural_copy
from nni_compress.formats.destination import ONNX_FILE
from nni_compress.formats.onnx.export import OnnxReport, write_onnx
from nni_compress.layers.pretrained import pretrained_parts
from nni_compress.quantized.swapping import with_floats
from nni_compress.surgery.made_up import made_up_input


def write_onnx_folder(model: nn.Module, folder: Path, dummy_input: Any) -> OnnxReport:
    """Let the model save itself, but with an ONNX file in place of its transformer's weights."""
    parts = pretrained_parts(model)
    if len(parts) > 1:
        raise ConfigError(f"an ONNX folder holds one model, and this has {listing(parts)}")
    part: Any
    ((name, part),) = parts.items()
    if part.config.is_encoder_decoder:
        raise ConfigError(
            "a model with an encoder and a decoder has no ONNX folder here; use export_onnx with "
            "cache=True"
        )
    example, reports = _inputs_of(part, dummy_input), []

    def save_part(place: str, *_: Any, **__: Any) -> None:
        part.config.save_pretrained(place)
        if part.can_generate():
            part.generation_config.save_pretrained(place)
        reports.append(
            write_onnx(part, example, Path(place, ONNX_FILE), "auto", part.can_generate())
        )

    twin: Any = structural_copy(with_floats(model) if name else model)
    vars(twin.get_submodule(name))["save_pretrained"] = save_part
    twin.save_pretrained(str(folder))
    if not reports:
        raise ConfigError(f"a {type(model).__name__} doesn't save its part {name!r}; pass that")
    if fixed := reports[0].fixed:
        axis, why = next(iter(fixed.items()))
        raise ConfigError(f"a server needs the axis {axis!r} free, but {why}")
    return reports[0]


def _inputs_of(part: Any, dummy_input: Any) -> dict[str, Tensor]:
    """Return all that a tokenizer would pass. A loader drops any input that the file lacks."""
    accepted = inspect.signature(part.forward).parameters
    args, given = arguments(made_up_input(part) or () if dummy_input is None else dummy_input)
    if args:
        given = dict(args[0]) if isinstance(args[0], Mapping) else {part.main_input_name: args[0]}
    inputs = {k: v for k, v in given.items() if k in accepted and isinstance(v, Tensor)}
    if not inputs:
        raise ConfigError(f"exporting this {type(part).__name__} to ONNX needs a dummy_input")
    inputs.pop("labels", None)
    if (ids := inputs.get("input_ids")) is not None:
        inputs.setdefault("attention_mask", torch.ones_like(ids))
        if "token_type_ids" in accepted and getattr(part.config, "type_vocab_size", 0) > 1:
            inputs.setdefault("token_type_ids", torch.zeros_like(ids))
    return inputs
