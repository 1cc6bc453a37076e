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
from nni_compress.execution.modes import keeping_random_state
from nni_compress.formats.compressed.reading import StoredExperts
from nni_compress.formats.compressed.schemes import Schemes
from nni_compress.layers.blocks import is_inside
from nni_compress.layers.pretrained import is_pretrained
from nni_compress.quantized.swapping import places_of_weights
from nni_compress.quantized.weight import QuantizedWeight
from nni_compress.surgery import check, probes
from nni_compress.surgery.padding import REMEDY

# Two programs that round activations differ by about as much as each does from float. And
# transformers multiplies an expert's integers by their scales in bfloat16.
_EXACT, _WITH_EXPERTS, _WITH_ACTIVATIONS = 1e-3, 1e-2, 0.2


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
    if example is not None:
        rounds = any(each.mode.activations for each in places_of_weights(model))
        floor = _WITH_ACTIVATIONS if rounds else _WITH_EXPERTS if schemes.experts else _EXACT
        probe = probes.probe_of(probes.with_noise(example))
        if not check.agrees(loaded.to(device_of(model)), model, probe, floor=floor):
            raise ConfigError(f"the model in the folder would give other outputs; {REMEDY}")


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
        raise ConfigError(f"{name!r} wouldn't come back from the folder; use save and load")
