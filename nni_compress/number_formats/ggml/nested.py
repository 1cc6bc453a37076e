"""The formats in which a group's scale is a small integer times its block's float16."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from nni_compress.number_formats.ggml.base import (
    BlockFormat,
    as_float16,
    shares,
    to_bytes,
    to_floats,
)
from nni_compress.number_formats.ggml.fitting import best_scales, best_trial
from nni_compress.number_formats.ggml.planes import Plane, pack_planes, unpack_planes
from nni_compress.number_formats.ggml.scaled import NonLinear


class Nested(BlockFormat):
    """A block's parameters are its float16, and then each group's multiple of that.

    Attributes:
        reach: The multiples are from `-reach` to `reach - 1`, and here never 0.
        scale_planes: How they are packed, after `reach` is added to them.
    """

    block_size = 256
    reach: ClassVar[int] = 32
    scale_planes: ClassVar[Sequence[Plane]]

    def fit_blocks(self, groups: Tensor, importance: Tensor) -> Tensor:
        scales = best_scales(self, groups, importance, is_thorough=False)
        unit = as_float16(scales.gather(1, scales.abs().argmax(1, keepdim=True)) / -self.reach)
        return torch.cat([unit, self._multiples(groups, importance, scales, unit)], 1)

    def fit_group(
        self, weight: Tensor, importance: Tensor, parameters: Tensor, index: int
    ) -> tuple[Tensor, None]:
        (block, place), importance = divmod(index, self.groups_in_block), shares(importance)
        scales, unit = (
            best_scales(self, weight, importance, is_thorough=True),
            parameters[:, block, 0],
        )
        parameters[:, block, 1 + place] = self._multiples(weight, importance, scales, unit)
        return unit * parameters[:, block, 1 + place], None

    def _multiples(self, x: Tensor, importance: Tensor, scales: Tensor, unit: Tensor) -> Tensor:
        below = (scales / unit).floor_()
        trials = torch.stack([below, below + 1]).clamp_(-self.reach, self.reach - 1)
        trials = trials.where(trials != 0, 1)
        return trials.gather(0, best_trial(self, x, importance, trials * unit))[0]

    def affine(self, parameters: Tensor) -> tuple[Tensor, None]:
        return (parameters[..., :1] * parameters[..., 1:]).flatten(1), None

    def pack_parameters(self, parameters: Tensor) -> Tensor:
        parts = [self._pack_multiples(parameters[..., 1:]), to_bytes(parameters[..., :1])]
        return torch.cat(parts[::-1] if self.codes_at else parts, 2)

    def unpack_parameters(self, packed: Tensor) -> Tensor:
        first, second = packed.tensor_split([2 if self.codes_at else -2], 2)
        unit, multiples = (first, second) if self.codes_at else (second, first)
        return torch.cat([to_floats(unit), self._unpack_multiples(multiples)], 2)

    def _pack_multiples(self, multiples: Tensor) -> Tensor:
        return pack_planes((multiples + self.reach).to(torch.uint8), self.scale_planes)

    def _unpack_multiples(self, packed: Tensor) -> Tensor:
        return unpack_planes(packed, self.scale_planes).float() - self.reach


class Q6K(Nested):
    name, bits = "q6_k", 6
    low, high = -32, 31
    default_group_size, reach, codes_at = 16, 128, 0
    planes = Plane(0, 4, run=64), Plane(4, 2, run=32)

    def _pack_multiples(self, multiples: Tensor) -> Tensor:
        return multiples.to(torch.int8).view(torch.uint8)

    def _unpack_multiples(self, packed: Tensor) -> Tensor:
        return packed.view(torch.int8).float()


class IQ4XS(NonLinear, Nested):
    name = "iq4_xs"
    default_group_size, codes_at = 32, 8
    scale_planes = Plane(4, 2, run=1), Plane(0, 4, run=1)


class Q3K(Nested):
    name, bits = "q3_k", 3
    low, high = -4, 3
    default_group_size, codes_at = 16, 0
    planes = Plane(2, 1, run=32), Plane(0, 2, run=32)
    scale_planes = Plane(0, 4, run=8), Plane(4, 2, run=4)
