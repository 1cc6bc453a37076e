"""Loading the folder of `export_pretrained` before it is kept, and comparing it with the model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError
from nni_compress.execution.batches import device_of
from nni_compress.execution.modes import evaluating, keeping_random_state
from nni_compress.formats.compressed.reading import StoredExperts
from nni_compress.formats.compressed.schemes import Schemes
from nni_compress.layers.blocks import is_inside
from nni_compress.layers.pretrained import is_pretrained
from nni_compress.quantized.points import stop_rounding
from nni_compress.quantized.swapping import places_of_weights, with_floats
from nni_compress.quantized.weight import QuantizedWeight
from nni_compress.support.extras import require
from nni_compress.surgery import check, probes
from nni_compress.surgery.padding import REMEDY

_EXACT, _ROUNDED_AGAIN = 1e-3, 0.2  # the least relative errors of the outputs that are tolerated


@dataclass(frozen=True)
class Written:
    """What went into a folder.

    Attributes:
        twin: The float model whose `save_pretrained` wrote it.
    """

    twin: nn.Module
    tensors: Mapping[str, Tensor]
    weights: Mapping[str, QuantizedWeight]
    schemes: Schemes


def check_folder(
    folder: Path, written: Written, model: nn.Module, example: Any, *, is_too_large: bool
) -> None:
    """Raise unless the tensors come back, and on any `example` the outputs too."""
    schemes, tensors = written.schemes, None
    if schemes.obstacle_for_transformers() or (schemes.experts and is_too_large):
        stored = StoredExperts(folder, written.twin, schemes)
        for name, decoded in stored.decoded():
            ours = (
                written.weights[name].dequantized() if name in schemes.of else written.tensors[name]
            )
            _compare(name, decoded := decoded.to(ours.dtype), ours)
            stored.others |= {} if is_too_large else {name: decoded}
        if is_too_large:  # transformers expands experts while it loads them
            return
        tensors = stored.others
    loaded = _load(folder, model, tensors)
    state = loaded.state_dict()
    for name, tensor in written.tensors.items():
        if not is_inside(name, schemes.experts):
            _compare(name, state.get(name), tensor)
    for name in (each for experts in schemes.experts for each in schemes.names_in(experts)):
        # transformers scales them in bfloat16, which is enough to send a token to another expert.
        ours, theirs = written.weights[name].dequantized().cpu(), loaded.get_parameter(name)
        if not theirs.to(ours).allclose(ours, rtol=2**-6, atol=1e-7):
            raise _lost(name)
        theirs.data = ours
    if example is not None:
        _compare_outputs(loaded.to(device_of(model)), model, written, example)


def _compare_outputs(loaded: nn.Module, model: nn.Module, written: Written, example: Any) -> None:
    """Activations stay floats here. Rounding them makes a large difference of the least one."""
    probe, floor = probes.probe_of(probes.with_noise(example)), _EXACT
    if places_of_weights(model):
        with evaluating(loaded), torch.no_grad():
            probe(loaded)
        library = require("compressed_tensors", extra="compressed", purpose="checking a folder")
        loaded.apply(library.quantization.disable_quantization)
        stop_rounding(model := with_floats(model))
        is_smoothed = any(written.weights[name].factors is not None for name in written.schemes.of)
        floor = _ROUNDED_AGAIN if is_smoothed else _EXACT
    if not check.agrees(loaded, model, probe, floor=floor):
        remedy = "use save and load" if written.weights else REMEDY
        raise ConfigError(f"the model in the folder would give other outputs; {remedy}")


def _load(folder: Path, model: nn.Module, tensors: Mapping[str, Tensor] | None) -> Any:
    """Load the folder, or with `tensors` only its config."""
    kind: Any = type(model)
    try:
        with keeping_random_state():
            if not is_pretrained(model):
                return getattr(kind, "from_pretrained", kind)(str(folder))
            if tensors is None:
                return kind.from_pretrained(folder, dtype="auto")
            config = kind.config_class.from_pretrained(folder)
            return kind.from_pretrained(None, config=config, state_dict=tensors, dtype="auto")
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"the folder wouldn't load ({reason:.200}); {REMEDY}") from error


def _compare(name: str, loaded: Tensor | None, written: Tensor) -> None:
    if loaded is None or not torch.equal(loaded.cpu(), written.cpu().to(loaded.dtype)):
        raise _lost(name)


def _lost(name: str) -> ConfigError:
    return ConfigError(f"{name!r} wouldn't come back from the folder; use save and load")
