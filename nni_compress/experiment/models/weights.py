"""Load the weights that an experiment's `model.checkpoint` names, in any of the usual formats."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError, listing
from nni_compress.execution.tensors import index_tensors
from nni_compress.formats.load import load_file
from nni_compress.formats.model_file import FORMAT, ModelFile, read_model_file
from nni_compress.support.files import read_tensors

_NESTED = ("state_dict", "model_state_dict", "model")  # keys under which scripts save the weights
_WRAPPERS = ("module", "_orig_mod")  # prefixes from (Distributed)DataParallel and torch.compile


def load_weights(model: nn.Module, path: str) -> None:
    """Load weights into `model` from a `torch.save` file, a safetensors file, or `save`'s file."""
    stored = _read(path)
    if isinstance(stored, ModelFile):
        load_file(model, stored, path)
    else:
        _load_state(model, stored, path)


def stored_names(path: str) -> list[str]:
    """Return the names under which a file of weights holds its tensors."""
    stored = _read(path)
    return list(map(str, stored.parts if isinstance(stored, ModelFile) else stored))


def _read(path: str) -> ModelFile | Mapping[str, Any]:
    """Read a file from `save`, or a `state_dict`, which may be nested under a key."""
    if path.lower().endswith(".safetensors"):
        try:
            with safetensors.safe_open(path, "pt") as opened:
                is_ours = (opened.metadata() or {}).get("format") == FORMAT
        except (OSError, safetensors.SafetensorError) as error:
            raise ConfigError(f"can't read {path!r}: {error}") from None
        return read_model_file(path) if is_ours else safetensors.torch.load_file(path)
    state = read_tensors(path)
    if not isinstance(state, Mapping):
        raise ConfigError(f"{path!r} holds a {type(state).__name__}, not a state_dict")
    return next((state[key] for key in _NESTED if isinstance(state.get(key), Mapping)), state)


def _load_state(model: nn.Module, state: Mapping[str, Any], path: str) -> None:
    """Load a `state_dict`, which may have a wrapper's prefix on its names.

    A missing or unexpected tensor raises a `ConfigError`.
    """
    own = model.state_dict().keys()
    if others := [str(k) for k, v in state.items() if not isinstance(v, Tensor) and k not in own]:
        raise ConfigError(f"{path!r} holds {listing(others)}, not a state_dict; save the model's")
    while own.isdisjoint(state) and state and all(k.partition(".")[0] in _WRAPPERS for k in state):
        state = {key.partition(".")[2]: value for key, value in state.items()}
    try:
        missing, unexpected = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()
        raise ConfigError(f"{path!r} is for another model: {reason}") from None
    tensors = index_tensors(model)  # safetensors stores a tied tensor under one of its names
    loaded = {tensors[name] for name in state if name in tensors}
    missing = [name for name in missing if tensors.get(name) not in loaded]
    if missing or unexpected:
        problem = f"lacks {listing(missing)}" if missing else f"also has {listing(unexpected)}"
        raise ConfigError(f"{path!r} is for another model: it {problem}")
