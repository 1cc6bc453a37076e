"""An object that takes the place of a layer's weight, and decides how that weight is applied.

The layer keeps its class and its `forward`. When that hands the proxy to `F.linear`, `F.conv2d` or
the like, torch calls the proxy instead. Any other code that reads it gets ordinary floats.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nni_compress.layers.adapter import parse_call
from nni_compress.layers.calls import LayerCall, LayerInput
from nni_compress.layers.layout import Axis, StackedAxis
from nni_compress.quantized.read_only import read_only

# Calls the torch function that the layer called, with another input, weight and bias.
Run = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_CONVOLUTIONS = [f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)]
PRODUCTS = ("linear", "addmm", *_CONVOLUTIONS)


class WeightProxy:
    """The base class of such objects.

    Attributes:
        shape: That of the weight, as the layer has it.
        outputs: The weight's axis of outputs.
    """

    shape: torch.Size
    outputs: Axis
    requires_grad = False

    @property
    def dtype(self) -> torch.dtype:
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        raise NotImplementedError

    def dequantized(self) -> Tensor:
        """Return the weight as floats, in the layer's own layout and dtype."""
        raise NotImplementedError

    def product(self, call: LayerCall, run: Run) -> Tensor:
        """Return the output of a linear layer or a convolution."""
        raise NotImplementedError

    def rows(self, indices: Tensor) -> Tensor:
        """Return the output of an embedding."""
        return torch.embedding(self.dequantized(), indices)

    def part(self, index: int, count: int) -> Any:
        """Return one of `count` equal blocks of outputs, such as one expert."""
        return self.dequantized().chunk(count)[index].reshape(self.shape_of_part(count)[0])

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "embedding" and isinstance(args[1], WeightProxy):
            return args[1].rows(args[0])
        call = None
        if name in PRODUCTS:
            call = parse_call(name, args, kwargs)
        elif name in ("matmul", "__matmul__") and isinstance(args[0], Tensor) and args[1].ndim == 2:
            call = LayerCall(LayerInput(args[0]), args[1], None, Axis(0), Axis(1))
        if call is None or not isinstance(proxy := call.weight, WeightProxy):
            return func(*_as_floats(args), **_as_floats(kwargs))
        if call.outputs.dim != proxy.outputs.dim:  # it is used transposed, as by a tied decoder
            return func(*_as_floats(args), **_as_floats(kwargs))
        return proxy.product(_widened(call, proxy.dtype), runner(func, args, kwargs))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    def __eq__(self, other: object) -> Any:
        return (
            self.dequantized() == other
            if isinstance(other, int | float | Tensor)
            else self is other
        )

    def __ne__(self, other: object) -> Any:
        return (
            self.dequantized() != other
            if isinstance(other, int | float | Tensor)
            else self is not other
        )

    __hash__ = object.__hash__

    def __len__(self) -> int:
        return self.shape[0]

    def chunk(self, chunks: int, dim: int = 0) -> Any:
        if (dim, self.outputs, self.shape[0] % chunks) != (0, Axis(0), 0):
            return self.dequantized().chunk(chunks, dim)
        return tuple(self.part(index, chunks) for index in range(chunks))

    def __getitem__(self, index: Any) -> Any:
        is_one = isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)
        if isinstance(self.outputs, StackedAxis) and is_one:
            return self.part(range(len(self))[index], len(self))
        return read_only(self.dequantized())[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(read_only(self.dequantized()), name)

    def shape_of_part(self, count: int) -> tuple[torch.Size, Axis]:
        """Return the shape and the axis of outputs of what `part` returns."""
        if isinstance(self.outputs, StackedAxis):
            return self.shape[1:], Axis(self.outputs.dim - 1)
        return torch.Size([self.shape[0] // count, *self.shape[1:]]), self.outputs


def runner(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Run:
    """Return the `Run` for a call. It holds none of the call's tensors."""
    name, rest = func.__name__, args[3:]
    options = {key: each for key, each in kwargs.items() if key not in ("input", "weight", "bias")}

    def run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        if name == "addmm":
            return func(bias, x, weight)
        return func(x, weight, bias, *rest, **options) if name in PRODUCTS else x @ weight

    return run


def _widened(call: LayerCall, dtype: torch.dtype) -> LayerCall:
    """Give a float32 layer of a half-precision model its input in float32.

    T5 keeps such layers since their outputs overflow, but casts only for a weight that is a tensor.
    """
    x = call.input.tensor
    is_narrower = x.dtype.is_floating_point and x.dtype.itemsize < dtype.itemsize
    if not is_narrower or torch.is_autocast_enabled(x.device.type):
        return call
    return replace(call, input=LayerInput(x.to(dtype), call.input.window))


def _as_floats(value: Any) -> Any:
    if isinstance(value, WeightProxy):
        return read_only(value.dequantized())
    if isinstance(value, dict):
        return {key: _as_floats(item) for key, item in value.items()}
    return type(value)(map(_as_floats, value)) if type(value) in (tuple, list) else value


def _on_floats(name: str) -> Callable[..., Any]:
    def method(self: WeightProxy, *args: Any, **kwargs: Any) -> Any:
        return getattr(read_only(self.dequantized()), name)(*_as_floats(args), **kwargs)

    return method


# Python doesn't ask `__getattr__` for operators, and the other names are methods of modules too.
_OPERATORS = ("add", "sub", "mul", "truediv", "matmul", "pow")
for _name in (
    *(f"__{side}{operator}__" for side in ("", "r") for operator in _OPERATORS),
    *("__neg__", "__abs__", "__lt__", "__le__", "__gt__", "__ge__"),
    *("to", "type", "float", "double", "half", "bfloat16", "cpu", "cuda"),
):
    setattr(WeightProxy, _name, _on_floats(_name))
