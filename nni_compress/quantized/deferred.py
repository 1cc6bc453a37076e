"""Passing bytes from one convolution to the next, without a trip through float."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nni_compress.execution.batches import map_tensors

_QUERIES = {"size", "dim", "numel", "__len__", "shape", "ndim", "dtype", "device", "requires_grad"}


class Deferred(Tensor):
    """The output of a convolution that we expect to go through a ReLU into one other convolution.

    It is a float tensor that holds only the bytes which this next layer would make of it. Anything
    else that reads it, such as a hook or a branch that we didn't see, gets floats: after the ReLU
    those that the bytes stand for, and before it the convolution's, which are computed then.

    Attributes:
        rounded: The bytes, or None once the floats have been handed out and may have changed.
        scale: What a byte is multiplied by.
        is_rectified: Whether the ReLU has been applied. The bytes include it from the start.
    """

    rounded: Tensor | None
    scale: float
    is_rectified: bool
    floats: Callable[[], Tensor]

    @staticmethod
    def of(rounded: Tensor, scale: float, compute: Callable[[], Tensor]) -> Deferred:
        """`compute` gives the floats. It may be called much later, so it must use `kept_input`."""
        layout = {"strides": rounded.stride(), "dtype": torch.float32, "device": rounded.device}
        deferred = Tensor._make_wrapper_subclass(Deferred, rounded.shape, **layout)  # type: ignore[arg-type]
        vars(deferred).update(
            rounded=rounded, scale=scale, is_rectified=False, floats=cache(compute)
        )
        return deferred

    def form(self) -> tuple[Any, ...]:
        """Return all that a backend's choice may depend on."""
        return (
            None if self.rounded is None else self.rounded.shape,
            self.scale,
            self.is_rectified,
            self.shape,
        )

    def bytes_in(self, wanted: Tensor | None) -> Tensor | None:
        """Return the bytes, if they are what rounding to this range would give."""
        fits = self.is_rectified and wanted is not None and wanted.tolist() == [self.scale, 0]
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
        if name in ("relu", "relu_") and args and (rounded := args[0].rounded) is not None:
            scale, is_in_place = args[0].scale, name == "relu_" or kwargs.get("inplace")
            this = args[0] if is_in_place else cls.of(rounded, scale, args[0].floats)
            this.floats, this.is_rectified = cache(lambda: rounded.float() * scale), True
            return this
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = map_tensors(materialize, (args, kwargs or {}))
        return func(*args, **kwargs)


def kept_input(pixels: Tensor) -> Tensor:
    """Return a convolution's input in memory that nothing else writes to. Our bytes are so already.

    The caller may fill the same buffer with its next frame, in ways that leave no trace in torch.
    """
    is_ours = pixels.dtype == torch.uint8
    return pixels if is_ours else pixels.clone(memory_format=torch.contiguous_format)


def materialize(tensor: Tensor) -> Tensor:
    """Return an ordinary tensor with the same values."""
    if not isinstance(tensor, Deferred):
        return tensor
    tensor.rounded = None
    return tensor.floats()
