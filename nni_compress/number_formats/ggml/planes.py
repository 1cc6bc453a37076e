"""Packing numbers of a few bits into bytes, so that vector instructions can unpack them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Plane(NamedTuple):
    """Some bits of each number.

    The numbers are taken in runs. The first run fills the lowest bits of as many bytes, the next
    run the bits above those, and so on until these bytes are full.

    Attributes:
        shift: The lowest bit of a number that the plane holds.
        width: How many of its bits the plane holds.
        run: The number of numbers in a run.
    """

    shift: int
    width: int
    run: int

    def places(self, like: Tensor) -> Tensor:
        return torch.arange(0, 8, self.width, dtype=torch.uint8, device=like.device)[:, None]


def pack_planes(numbers: Tensor, planes: Sequence[Plane]) -> Tensor:
    """Turn the bytes along the last axis into one plane after the other."""
    packed = []
    for plane in planes:
        bits = numbers >> plane.shift & (1 << plane.width) - 1
        runs = torch.unflatten(bits, -1, (-1, 8 // plane.width, plane.run))
        packed.append((runs << plane.places(runs)).sum(-2, dtype=torch.uint8).flatten(-2))
    return torch.cat(packed, -1)


def unpack_planes(packed: Tensor, planes: Sequence[Plane]) -> Tensor:
    count = 8 * packed.shape[-1] // sum(plane.width for plane in planes)
    numbers = packed.new_zeros(*packed.shape[:-1], count)
    parts = packed.split_with_sizes([count * plane.width // 8 for plane in planes], -1)
    for plane, part in zip(planes, parts, strict=True):
        runs = torch.unflatten(part, -1, (-1, 1, plane.run)) >> plane.places(part)
        numbers |= (runs & (1 << plane.width) - 1).flatten(-3) << plane.shift
    return numbers
