"""The formats with one float16 scale for each 32 weights."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from nni_compress.number_formats.ggml.base import (
    BlockFormat,
    as_float16,
    shares,
    to_bytes,
    to_floats,
)
from nni_compress.number_formats.ggml.fitting import best_scales
from nni_compress.number_formats.ggml.planes import Plane

_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Scaled(BlockFormat):
    block_size = default_group_size = 32
    codes_at = 2

    def fit_blocks(self, groups: Tensor, importance: Tensor) -> Tensor:
        return as_float16(best_scales(self, groups, importance, is_thorough=False))

    def fit_group(
        self, weight: Tensor, importance: Tensor, parameters: Tensor, index: int
    ) -> tuple[Tensor, None]:
        scales = best_scales(self, weight, shares(importance), is_thorough=True)
        parameters[:, index, 0] = as_float16(scales)
        return parameters[:, index, 0], None

    def affine(self, parameters: Tensor) -> tuple[Tensor, None]:
        return parameters.flatten(1), None

    def pack_parameters(self, parameters: Tensor) -> Tensor:
        return to_bytes(parameters)

    def unpack_parameters(self, packed: Tensor) -> Tensor:
        return to_floats(packed)


class Q8_0(Scaled):
    name, bits = "q8_0", 8
    low, high = -127, 127  # llama.cpp's kernels negate codes, which -128 wouldn't survive
    fits_groups = False

    def fit_blocks(self, groups: Tensor, importance: Tensor) -> Tensor:
        """At this width a search gains nothing that shows in a model's outputs."""
        return as_float16(groups.abs().amax(2) / self.high)

    def pack(self, codes: Tensor) -> Tensor:
        return codes.to(torch.int8).contiguous()

    def unpack(self, packed: Tensor, inputs: int) -> Tensor:
        return packed


class Q5_0(Scaled):
    name, bits = "q5_0", 5
    low, high = -16, 15
    planes = Plane(4, 1, run=1), Plane(0, 4, run=16)


class Q4_0(Scaled):
    name, bits = "q4_0", 4
    low, high = -8, 7
    planes = (Plane(0, 4, run=16),)


class NonLinear(BlockFormat):
    """Sixteen levels that lie closer together around zero, where most weights are."""

    bits = 4
    low, high = 0, 15
    planes = (Plane(0, 4, run=16),)

    def levels(self, codes: Tensor) -> Tensor:
        levels = codes.new_tensor(_LEVELS, dtype=torch.float32)
        return levels.index_select(0, codes.flatten().int()).view(codes.shape)

    def round(self, x: Tensor) -> Tensor:
        return _look_up(_tables(x.device)[0], x)

    def snap(self, x: Tensor) -> Tensor:
        return _look_up(_tables(x.device)[1], x)


class IQ4NL(NonLinear, Scaled):
    name = "iq4_nl"


@cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the nearest code and level for each half-open half of a unit, from -128 up."""
    levels = torch.tensor(_LEVELS, dtype=torch.float32)
    codes = torch.bucketize(torch.arange(-127.75, 128, 0.5), (levels[1:] + levels[:-1]) / 2)
    return codes.to(device, torch.float32), levels[codes].to(device)


def _look_up(table: Tensor, x: Tensor) -> Tensor:
    places = x.mul(2).add_(256).nan_to_num_().clamp_(0, len(table) - 1).int()
    return table.index_select(0, places.flatten()).view(x.shape)
