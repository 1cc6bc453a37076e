"""The formats in which a group has a scale and an offset, as multiples of two float16s."""

from __future__ import annotations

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
from nni_compress.number_formats.ggml.fitting import best_ranges, best_trial
from nni_compress.number_formats.ggml.planes import Plane, pack_planes, unpack_planes

_HALVES = (Plane(0, 4, run=16),)


class Shifted(BlockFormat):
    """A block's parameters are its two float16s, its groups' scales, and what they subtract.

    Attributes:
        reach: The largest multiple. That of a scale is never 0 here.
    """

    block_size, floats, low = 256, 2, 0
    default_group_size, codes_at = 32, 16
    reach: ClassVar[int] = 63

    def fit_blocks(self, groups: Tensor, importance: Tensor) -> Tensor:
        scales, offsets = best_ranges(self, groups, importance, is_thorough=False)
        wanted = torch.stack([scales, -offsets])
        units = as_float16(wanted.amax(2, keepdim=True) / self.reach)
        return torch.cat([*units, *self._multiples(groups, importance, wanted, units)], 1)

    def fit_group(
        self, weight: Tensor, importance: Tensor, parameters: Tensor, index: int
    ) -> tuple[Tensor, Tensor]:
        (block, place), importance = divmod(index, self.groups_in_block), shares(importance)
        scales, offsets = best_ranges(self, weight, importance, is_thorough=True)
        units = parameters[:, block, :2].T
        multiples = self._multiples(weight, importance, torch.stack([scales, -offsets]), units)
        parameters[:, block, 2 + place :: self.groups_in_block] = multiples.T
        return units[0] * multiples[0], -units[1] * multiples[1]

    def _multiples(self, x: Tensor, importance: Tensor, wanted: Tensor, units: Tensor) -> Tensor:
        """Try rounding both multiples down and up. The first axis runs over the two."""
        steps = x.new_tensor([[0, 0, 1, 1], [0, 1, 0, 1]]).view(2, 4, *[1] * (x.ndim - 1))
        trials = ((wanted / units).floor_()[:, None] + steps).clamp_(0, self.reach)
        trials[0].clamp_(min=1)
        scales, minima = trials * units[:, None]
        best = best_trial(self, x, importance, scales, -minima)
        return trials.gather(1, best.expand(2, *best.shape))[:, 0]

    def affine(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        scales, minima = parameters[..., 2:].chunk(2, 2)
        return (parameters[..., :1] * scales).flatten(1), -(parameters[..., 1:2] * minima).flatten(
            1
        )

    def pack_parameters(self, parameters: Tensor) -> Tensor:
        """The first four groups' multiples have a byte each, whose top bits the others borrow."""
        multiples = torch.unflatten(parameters[..., 2:].to(torch.uint8), 2, (2, 2, 4))
        early, late = multiples.unbind(3)
        low_bits = late[:, :, 0] & 15 | late[:, :, 1] << 4
        whole = (early | late >> 4 << 6).flatten(2)
        return torch.cat([to_bytes(parameters[..., :2]), whole, low_bits], 2)

    def unpack_parameters(self, packed: Tensor) -> Tensor:
        whole, low_bits = torch.unflatten(packed[..., 4:12], 2, (2, 4)), packed[..., 12:]
        late = torch.stack([low_bits & 15, low_bits >> 4], 2) | whole >> 6 << 4
        multiples = torch.stack([whole & 63, late], 3).flatten(2)
        return torch.cat([to_floats(packed[..., :4]), multiples], 2)


class Q5K(Shifted):
    name, bits, high = "q5_k", 5, 31
    planes = Plane(4, 1, run=32), Plane(0, 4, run=32)


class Q4K(Shifted):
    name, bits, high = "q4_k", 4, 15
    planes = (Plane(0, 4, run=32),)


class Q2K(Shifted):
    name, bits, high = "q2_k", 2, 3
    default_group_size, codes_at, reach = 16, 16, 15
    planes = (Plane(0, 2, run=32),)

    def pack_parameters(self, parameters: Tensor) -> Tensor:
        multiples = pack_planes(parameters[..., 2:].to(torch.uint8), _HALVES)
        return torch.cat([multiples, to_bytes(parameters[..., :2])], 2)

    def unpack_parameters(self, packed: Tensor) -> Tensor:
        return torch.cat([to_floats(packed[..., 16:]), unpack_planes(packed[..., :16], _HALVES)], 2)
