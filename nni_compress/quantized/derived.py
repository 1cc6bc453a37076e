"""Keeping what a backend derives from a weight, such as its own layout, outside the model."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nni_compress.execution.graphs import is_capturing

_Value = TypeVar("_Value")
_DERIVED = WeakIdKeyDictionary()


def state_of(tensors: Iterable[Tensor | None]) -> list[Any]:
    """Return something that changes if a tensor is replaced or written to."""
    return [(t.data_ptr(), t.is_inference() or t._version) for t in tensors if t is not None]


def derived(sources: Sequence[Tensor], purpose: Hashable, build: Callable[[], _Value]) -> _Value:
    """Return what `build` returns, and keep it until a source changes or the first one is freed."""
    first = sources[0]
    known: dict[Any, Any] = _DERIVED.setdefault(first.untyped_storage(), {})
    key = purpose, first.storage_offset(), first.shape
    state = state_of(sources)
    if key not in known or known[key][0] != state:
        if is_capturing(first.device):  # nothing is computed until the graph is replayed
            return build()
        with torch.inference_mode(False), torch.no_grad():
            known[key] = state, build()
    value: _Value = known[key][1]
    return value


def forget_derived(source: Tensor) -> None:
    """Drop what was derived from a tensor. Changes in inference mode don't show in its version."""
    _DERIVED.pop(source.untyped_storage(), None)
