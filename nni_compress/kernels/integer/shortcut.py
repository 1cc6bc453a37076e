"""Repeating a layer's latest call of the kernel, without working out its arguments again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from nni_compress.execution.modes import is_tracing
from nni_compress.kernels.integer.deferred import Deferred
from nni_compress.kernels.native import is_differentiated

# Takes a layer's input and returns its output, or None if the long way must be taken after all.
Repeat = Callable[[Tensor], Tensor | None]


class Shortcut:
    """A way to repeat a call, if there is one, and a `key` of all that this depends on.

    Copies and pickles of it are empty, since it holds addresses.
    """

    def __init__(self, key: Any, repeat: Repeat | None) -> None:
        self.key, self.repeat = key, repeat

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def is_plain(x: Any, bias: Tensor | None) -> bool:
    """Tell whether an input is one that the kernel takes as it is, outside any compiler."""
    if type(x) is Deferred:
        x = x.rounded
    elif type(x) is not Tensor or x.dtype != torch.float32 or x.is_nested:
        return False
    return x is not None and x.is_cpu and not is_tracing() and not is_differentiated(x, bias)


def state_of(tensors: Iterable[Tensor | None]) -> list[Any]:
    """Return something that changes if a tensor is replaced or written to."""
    return [(t.data_ptr(), t.is_inference() or t._version) for t in tensors if t is not None]
