"""Where the input and output channels of a weight lie, and what kind of weight it is."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


class Kind(enum.Enum):
    """What a weight does in its layer. A masker says which kinds it prunes by default."""

    FILTERS = enum.auto()  # one filter for each output, as in linear layers and convolutions
    RECURRENT = enum.auto()  # the filters of a recurrent layer, which are pruned only on request
    TABLE = enum.auto()  # embeddings, and PReLU's slopes
    SCALE = enum.auto()  # the scale of a BatchNorm
    OTHER = enum.auto()


@dataclass(frozen=True)
class Axis:
    """The dimension of a tensor along which its channels lie.

    A grouped convolution stores the channels of one side in two parts: channel `g * n + i` is index
    `i` of dimension 1, within block `g` of dimension 0. That is written `Axis(1, groups)`.
    """

    dim: int
    groups: int = 1

    def size(self, shape: Sequence[int]) -> int:
        """Return the number of channels in a tensor of this shape."""
        return shape[self.dim] * self.groups

    def first(self, tensor: Tensor) -> Tensor:
        """Rearrange a tensor so that its first dimension runs over the channels."""
        if self.groups == 1:
            return tensor.movedim(self.dim, 0)
        return torch.unflatten(tensor, 0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)

    def restore(self, rows: Tensor) -> Tensor:
        """Undo `first`."""
        return rows.movedim(0, self.dim) if self.groups == 1 else self.first(rows)

    def take(self, tensor: Tensor, keep: Tensor) -> Tensor:
        """Return only the channels that `keep` flags. Each group keeps equally many, or none."""
        keep = keep.to(tensor.device)
        if self.groups == 1:
            return tensor.index_select(self.dim, keep.nonzero().flatten())
        pairs = zip(tensor.chunk(self.groups), keep.chunk(self.groups), strict=True)
        return torch.cat([block[:, flags] for block, flags in pairs if flags.any()])

    def spread(self, per_channel: Tensor, shape: Sequence[int]) -> Tensor:
        """Reshape one value for each channel so that it broadcasts over a tensor of `shape`."""
        if self.groups == 1:
            return per_channel.view([-1 if dim == self.dim else 1 for dim in range(len(shape))])
        blocks = per_channel.view(self.groups, -1).repeat_interleave(shape[0] // self.groups, 0)
        return blocks.view(*blocks.shape, *[1] * (len(shape) - 2))


@dataclass(frozen=True)
class StackedAxis(Axis):
    """The channels of `groups` matrices that are stacked along dimension 0, as experts are.

    Channel `g * n + i` is index `i` along `dim` of matrix `g`.
    """

    def first(self, tensor: Tensor) -> Tensor:
        return tensor.movedim(self.dim, 1).flatten(0, 1)

    def restore(self, rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 0, (self.groups, -1)).movedim(1, self.dim)

    def take(self, tensor: Tensor, keep: Tensor) -> Tensor:
        return self.restore(self.first(tensor)[keep.to(tensor.device)]).contiguous()

    def spread(self, per_channel: Tensor, shape: Sequence[int]) -> Tensor:
        return self.restore(per_channel.view(-1, *[1] * (len(shape) - 2)))


@dataclass(frozen=True)
class WeightLayout:
    """How a layer stores one of its weights.

    Attributes:
        attribute: The weight's name in its module.
        bias: The name of the tensor with one bias for each of its outputs, if there is one.
    """

    attribute: str
    kind: Kind = Kind.OTHER
    bias: str | None = None
    outputs: Axis = Axis(0)
    inputs: Axis = Axis(1)
