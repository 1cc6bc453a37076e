"""One call of a layer, seen as a matrix product.

A *patch* is the vector of inputs from which one output position is computed. For a linear layer it
is one token, and for a convolution it is what lies under the kernel. A layer multiplies each patch
by its weight, flattened to a matrix.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nni_compress.layers.layout import Axis


@dataclass(frozen=True)
class Window:
    """How a convolution's kernel moves over its input."""

    kernel: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    padding: Sequence[int] | str
    output_padding: Sequence[int] | None = None  # None unless it is transposed

    @property
    def reads_padding(self) -> bool:
        """Whether some outputs see zeros from beyond the input's border, or between its pixels."""
        if isinstance(self.padding, str):
            return self.padding == "same" and math.prod(self.kernel) > 1
        return self.output_padding is not None or any(self.padding)

    @property
    def spans(self) -> list[int]:
        """The distance from the kernel's first tap to its last, along each dimension."""
        return [d * (k - 1) for k, d in zip(self.kernel, self.dilation, strict=True)]

    @property
    def sides(self) -> list[tuple[int, int]]:
        """The padding before and after the input, along each dimension."""
        if isinstance(self.padding, str):
            return [(s // 2, s - s // 2) if self.padding == "same" else (0, 0) for s in self.spans]
        return [(amount, amount) for amount in self.padding]

    def fits(self, sizes: Sequence[int]) -> bool:
        """Tell whether the kernel fits into an input of these sizes, with its padding."""
        triples = zip(sizes, self.sides, self.spans, strict=True)
        return all(size > 0 and size + sum(sides) > span for size, sides, span in triples)

    def patches(self, x: Tensor) -> Tensor:
        """Return a view of the patches, shaped `[batch, *positions, channels, *kernel]`."""
        count = len(self.kernel)
        x = x if x.ndim == count + 2 else x[None]
        spans, sides, strides = self.spans, self.sides, self.stride
        if self.output_padding is not None:
            # A transposed convolution is a plain one with the kernel reversed, over an input that
            # has zeros inserted between its pixels.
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
    """The tensor that a weight is applied to. Each output position, or token, is one sample."""

    tensor: Tensor
    window: Window | None = None

    @property
    def channel_dim(self) -> int:
        """The dimension of the channels in the input and in the output, counted from the end."""
        return -1 if self.window is None else -len(self.window.kernel) - 1

    def patches(self) -> tuple[Tensor, int]:
        """Return a view of the patches, and how many of its leading dimensions run over samples."""
        if self.window is None:
            tokens = torch.atleast_2d(self.tensor)
            return tokens, tokens.ndim - 1
        return self.window.patches(self.tensor), len(self.window.kernel) + 1

    def channels_last(self, activation: Tensor) -> Tensor:
        """Reshape the layer's input or output to `[samples, channels]`."""
        activation = activation.movedim(self.channel_dim, -1)
        return activation.reshape(-1, activation.shape[-1])


@dataclass(frozen=True)
class LayerCall:
    """The arguments of a torch function that applies a weight, such as `F.linear`.

    Attributes:
        inputs: The weight's axis of input channels.
        outputs: Its axis of output channels.
        input_parts: The number of parts of the input channels that must stay equally large, apart
            from its `groups`.
    """

    input: LayerInput
    weight: Tensor
    bias: Tensor | None = None
    # `torch.compile` traces a quantised layer through this class, and needs factories for that.
    inputs: Axis = field(default_factory=lambda: Axis(1))
    outputs: Axis = field(default_factory=lambda: Axis(0))
    groups: int = 1
    input_parts: int = 1


@dataclass(frozen=True)
class ModuleCall:
    """The arguments and the result of a module's `forward`, as a forward hook receives them.

    Attributes:
        real_tokens: Takes the shape of some tokens, and returns the flat indices of those that
            aren't padding, or None for all.
    """

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    result: Any
    real_tokens: Callable[[torch.Size], Tensor | None] = lambda _: None

    @property
    def first_argument(self) -> Any:
        return (*self.args, *self.kwargs.values())[0]


def by_name(names: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Name the arguments of a function whose parameters are `names`, separated by spaces."""
    return {**dict(zip(names.split(), args, strict=False)), **kwargs}
