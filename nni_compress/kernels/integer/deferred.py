"""Passing bytes from one convolution to the next, without a trip through float."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nni_compress.execution.batches import map_tensors

_QUERIES = {"size", "dim", "numel", "__len__", "shape", "ndim", "device", "requires_grad"}


class Deferred(Tensor):
    """The output of a convolution that we expect to go through a ReLU into one other convolution.

    It holds the bytes that this next layer would make of it. If anything else reads it, as on a
    branch that we didn't see, the floats are computed after all. So it never changes a result.

    Attributes:
        rounded: The bytes, or None once the floats have been handed out and may have changed.
        range: The step and the zero point of the bytes.
        is_rectified: Whether the ReLU has been applied. The bytes include it from the start.
    """

    rounded: Tensor | None
    range: Tensor
    is_rectified: bool
    floats: Callable[[], Tensor]

    @staticmethod
    def of(rounded: Tensor, range: Tensor, compute: Callable[[], Tensor]) -> Deferred:
        deferred = rounded.as_subclass(Deferred)
        vars(deferred).update(rounded=rounded, range=range, is_rectified=False)
        deferred.floats = cache(compute)
        return deferred

    def bytes_in(self, range: Tensor | None) -> Tensor | None:
        """Return the bytes, if they are what rounding to this range would give."""
        fits = self.is_rectified and range is not None and range.equal(self.range)
        return self.rounded if fits else None

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "conv2d" and len(types) > 1:
            return NotImplemented  # so that torch asks the weight
        if (func.__self__.__name__ if name == "__get__" else name) in _QUERIES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name in ("relu", "relu_") and args and (this := args[0]).rounded is not None:
            before = this.floats
            if name == "relu" and not kwargs.get("inplace"):
                this = Deferred.of(this.rounded, this.range, before)
            this.floats, this.is_rectified = cache(lambda: before().relu()), True
            return this
        args, kwargs = map_tensors(settled, (args, kwargs))
        return func(*args, **kwargs)


def settled(tensor: Tensor) -> Tensor:
    """Return an ordinary tensor with the same values."""
    if not isinstance(tensor, Deferred):
        return tensor
    tensor.rounded = None
    return tensor.floats()
