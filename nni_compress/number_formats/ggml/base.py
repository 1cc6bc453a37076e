"""What ggml's formats share: blocks of a fixed size, with their parameters beside their codes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from nni_compress.number_formats.base import Format
from nni_compress.number_formats.ggml.planes import Plane, pack_planes, unpack_planes

_SMALLEST, _LARGEST = 2.0**-24, torch.finfo(torch.float16).max
_CACHED_WEIGHTS = 1 << 16  # the trials for so many weights fit in a core's cache
_GPU_WEIGHTS = 1 << 22


class BlockFormat(Format):
    """Its parameters are `[outputs, blocks, numbers]`: some float16s, and then any small integers.

    Attributes:
        planes: How a block's codes are packed, after `low` is subtracted from them.
        floats: How many of a block's parameters are float16s.
        codes_at: How many bytes of its parameters come before its codes.
    """

    block_size: ClassVar[int]
    planes: ClassVar[Sequence[Plane]]
    fits_groups = True
    floats: ClassVar[int] = 1
    codes_at: ClassVar[int]

    @abstractmethod
    def fit_blocks(self, groups: Tensor, importance: Tensor) -> Tensor:
        """Return `[blocks, numbers]` for tensors of `[blocks, groups, inputs in a group]`."""

    def fit(self, weight: Tensor, importance: Tensor | None = None) -> Tensor:
        """Fit with a few trials. `fit_group` makes many."""
        importance = torch.ones_like(weight[:1]) if importance is None else importance
        most = _CACHED_WEIGHTS if weight.is_cpu else _GPU_WEIGHTS
        rows, shape = -(-most // weight.shape[1]), (-1, self.groups_in_block, self.group_size or 0)
        parts = zip(weight.split(rows), importance.expand_as(weight).split(rows), strict=True)
        blocks = [self.fit_blocks(x.reshape(shape), shares(w.reshape(shape))) for x, w in parts]
        return torch.cat(blocks).view(len(weight), weight.shape[1] // self.block_size, -1)

    @property
    def groups_in_block(self) -> int:
        return self.block_size // (self.group_size or self.block_size)

    def round_tokens(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Round each block to bytes, as llama.cpp does on a CPU before it multiplies."""
        peaks = torch.unflatten(x, 1, (-1, self.block_size)).abs().amax(2)
        scales = (peaks / 127).clamp(min=torch.finfo(x.dtype).tiny)
        scales = scales.repeat_interleave(self.block_size, 1)
        return (x / scales).round_(), scales

    def rescaled(self, parameters: Tensor, gains: Tensor) -> Tensor:
        floats = as_float16(parameters[..., : self.floats] * gains[:, None, None])
        return torch.cat([floats, parameters[..., self.floats :]], 2)

    def pack(self, codes: Tensor) -> Tensor:
        blocks = torch.unflatten((codes - self.low).to(torch.uint8), -1, (-1, self.block_size))
        return pack_planes(blocks, self.planes).flatten(-2)

    def unpack(self, packed: Tensor, inputs: int) -> Tensor:
        blocks = torch.unflatten(packed, -1, (inputs // self.block_size, -1))
        return unpack_planes(blocks, self.planes).flatten(-2).to(torch.int8) + self.low

    def blocks(self, codes: Tensor, parameters: Tensor) -> Tensor:
        """Return the rows of a GGUF tensor, given packed codes and packed parameters."""
        codes = torch.unflatten(codes.view(torch.uint8), 1, (parameters.shape[1], -1))
        before, after = parameters.tensor_split([self.codes_at], 2)
        return torch.cat([before, codes, after], 2).flatten(1)


def shares(importance: Tensor) -> Tensor:
    """Scale each group's importance to a sum of 1. No weight is left entirely without."""
    padded = importance + (1e-4 * importance.mean(-1, keepdim=True) + 1e-30)
    return padded / padded.sum(-1, keepdim=True)


def as_float16(scales: Tensor) -> Tensor:
    """Return scales as they are stored, and never zero."""
    return scales.abs().clamp_(_SMALLEST, _LARGEST).copysign_(scales).half().float()


def to_bytes(floats: Tensor) -> Tensor:
    return floats.half().contiguous().view(torch.uint8)


def to_floats(packed: Tensor) -> Tensor:
    return packed.clone(memory_format=torch.contiguous_format).view(torch.float16).float()
