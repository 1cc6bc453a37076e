"""A call of a linear layer or a convolution, seen as a product of patches with a matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from nni_compress.execution.torch_private import (
    explicit_padding,
)
from nni_compress.layers import adapter as layers


@dataclass(frozen=True)
class Window:
    """How a convolution's kernel moves over its input."""

    kernel: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    padding: Sequence[int] | str
    output_padding: Sequence[int] | None = None  # None unless it is transposed

    def patches(self, x: Tensor) -> Tensor:
        """A view of `[batch, *positions, channels, *kernel]`."""
        count = len(self.kernel)
        x = x if x.ndim == count + 2 else x[None]
        spans = [d * (k - 1) for k, d in zip(self.kernel, self.dilation, strict=True)]
        if isinstance(self.padding, str):
            sides = [(s // 2, s - s // 2) if self.padding == "same" else (0, 0) for s in spans]
        else:
            sides = [(amount, amount) for amount in self.padding]
        strides = self.stride
        if self.output_padding is not None:
            # Transposed, it is a plain convolution over the spread-out input, kernel reversed.
            sizes = [(n - 1) * s + 1 for n, s in zip(x.shape[2:], self.stride, strict=True)]
            spread = x.new_zeros(*x.shape[:2], *sizes)
            every = (slice(None, None, step) for step in (1, 1, *self.stride))
            spread[tuple(every)] = x
            extras = zip(spans, sides, self.output_padding, strict=True)
            sides = [(span - before, span - after + more) for span, (before, after), more in extras]
            x, strides = spread, [1] * count
        x = F.pad(x, [amount for pair in reversed(sides) for amount in pair])
        for axis, (span, step, gap) in enumerate(zip(spans, strides, self.dilation, strict=True)):
            x = x.unfold(2 + axis, span + 1, step)[..., ::gap]
        if self.output_padding is not None:
            x = x.flip(list(range(-count, 0)))
        return x.movedim(1, count + 1)


@dataclass(frozen=True)
class LayerInput:
    """What a layer was called on. Each output position, or token, is one sample."""

    input: Tensor
    window: Window | None = None

    def patches(self) -> tuple[Tensor, int]:
        """The samples along the leading dimensions of a view, and how many dimensions those are."""
        if self.window is None:
            tokens = self.input if self.input.ndim > 1 else self.input[None]
            return tokens, tokens.ndim - 1
        return self.window.patches(self.input), len(self.window.kernel) + 1

    def channels_last(self, activation: Tensor) -> Tensor:
        """The layer's input or output as `[samples, channels]`."""
        if self.window is not None:
            activation = activation.movedim(-len(self.window.kernel) - 1, -1)
        return activation.reshape(-1, activation.shape[-1])

    def all_patches(self) -> Tensor:
        view, leading = self.patches()
        return view.reshape(math.prod(view.shape[:leading]), -1)


@dataclass(frozen=True)
class LayerCall:
    """The arguments of a function that applies a weight."""

    product: LayerInput
    weight: Tensor
    bias: Tensor | None


def operation_of(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> LayerCall | None:
    """Read a call of the torch function `name`, if it is a linear layer or a convolution."""
    if name == "addmm" and len(args) == 3 and args[0].ndim == 1:
        return LayerCall(LayerInput(args[1]), args[2], args[0])
    is_convolution = name[:-2] in ("conv", "conv_transpose")
    if name != "linear" and not is_convolution:
        return None
    last = ["output_padding", "groups", "dilation"] if "transpose" in name else ["dilation"]
    given = dict(zip(["input", "weight", "bias", "stride", "padding", *last], args, strict=False))
    given |= kwargs
    weight, window = given["weight"], None
    if is_convolution:

        def each(key: str, default: int) -> Any:
            value = given.get(key, default)
            if isinstance(value, str):
                return value
            listed = [value] if isinstance(value, int) else list(value)
            return listed * ((weight.ndim - 2) // len(listed))

        extra = each("output_padding", 0) if "transpose" in name else None
        window = Window(
            weight.shape[2:], each("stride", 1), each("dilation", 1), each("padding", 0), extra
        )
    return LayerCall(LayerInput(given["input"], window), weight, given.get("bias"))


def product_of(module: nn.Module, x: Tensor) -> LayerInput:
    """The same, from a layer's own settings."""
    if not layers.is_convolution(module):
        return LayerInput(x)
    conv: Any = module
    padding = conv.padding
    if conv.padding_mode != "zeros":
        x, padding = F.pad(x, explicit_padding(conv), conv.padding_mode), "valid"
    extra = conv.output_padding if conv.transposed else None
    return LayerInput(x, Window(conv.kernel_size, conv.stride, conv.dilation, padding, extra))
