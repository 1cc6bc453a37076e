"""Passing bytes from one convolution to the next, without a trip through float."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nni_compress.execution.batches import map_tensors
from nni_compress.quantized.operations import fusable

_QUERIES = {"size", "dim", "numel", "__len__", "shape", "ndim", "dtype", "device", "requires_grad"}


class Deferred(Tensor):
    """The output of a convolution that we expect to go through an activation into one other.

    It is a float tensor that holds only the bytes which this next layer would make of it. Anything
    else that reads it, such as a hook or a branch that we didn't see, gets floats: after the
    activation those that the bytes stand for, and before it the convolution's, computed then.

    Attributes:
        rounded: The bytes, or None once the floats have been handed out and may have changed.
        range: Their scale and zero point.
        pending: The activation function, until it is called. The bytes include it from the start.
        compute: Gives the floats before that.
    """

    rounded: Tensor | None
    range: tuple[float, ...]
    pending: str | None
    compute: Callable[[], Tensor] | None
    floats: Tensor | None = None

    @staticmethod
    def of(
        rounded: Tensor,
        range_: tuple[float, ...],
        pending: str | None,
        compute: Callable[[], Tensor] | None,
    ) -> Deferred:
        """`compute` may be called much later, so it must use `kept_input`."""
        layout = {"strides": rounded.stride(), "dtype": torch.float32, "device": rounded.device}
        deferred = Tensor._make_wrapper_subclass(Deferred, rounded.shape, **layout)  # type: ignore[arg-type]
        vars(deferred).update(rounded=rounded, range=range_, pending=pending, compute=compute)
        return deferred

    def form(self) -> tuple[Any, ...]:
        """Return all that a backend's choice may depend on."""
        if self.rounded is None:
            return None, self.shape
        return self.rounded.shape, self.range, self.pending

    def bytes_in(self, wanted: Tensor | None) -> Tensor | None:
        """Return the bytes, if they are what rounding to this range would give."""
        fits = not self.pending and wanted is not None and tuple(wanted.tolist()) == self.range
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
        this: Any = args[0] if args else None
        pending = isinstance(this, Deferred) and this.rounded is not None and this.pending
        if pending and fusable(name, args, kwargs) == pending:
            if not (name.endswith("_") or kwargs.get("inplace")):
                return cls.of(this.rounded, this.range, None, None)
            this.pending = this.compute = None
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
    return pixels if is_ours else pixels.clone(memory_format=torch.channels_last)


def materialize(tensor: Tensor) -> Tensor:
    """Return an ordinary tensor with the same values."""
    if not isinstance(tensor, Deferred):
        return tensor
    if tensor.rounded is not None:
        (scale, zero_point), compute = tensor.range, tensor.compute
        tensor.floats = compute() if compute else (tensor.rounded.float() - zero_point) * scale
        tensor.rounded = tensor.compute = None
    assert tensor.floats is not None
    return tensor.floats
