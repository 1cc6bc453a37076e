"""The values that one layer's weights may take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_PAIR_LIMIT = 128
_CLIPPINGS = [1 - step / 25 for step in range(11)]  # the shares of a group's range that are tried


@dataclass(frozen=True)
class Grid:
    """A weight is an integer from `low` to `high`, times the scale of its group.

    Weights are `[outputs, inputs]`, and scales `[outputs, groups]`.

    Attributes:
        group_size: The number of inputs that share a scale, or None for all.
        factors: For each input, a further factor of its weights, which takes in its outliers.
        neighbours: Pairs of columns, as two tensors of indices. A CPU without VNNI adds the two
            products of each pair in 16 bits. If their integers add up to at most 128, that can't
            overflow, and so every CPU and runtime gives the exact sum.
    """

    bits: int
    group_size: int | None = None
    factors: Tensor | None = None
    neighbours: Sequence[tuple[Tensor, Tensor]] = ()

    @property
    def high(self) -> int:
        return (1 << self.bits - 1) - 1

    @property
    def low(self) -> int:
        return -8 if self.bits == 4 else -self.high

    def scales(self, weight: Tensor, importance: Tensor | None = None) -> Tensor:
        """Return the smallest scales at which every weight is within half a step of the grid.

        Args:
            importance: The cost of a squared error in the weights of each input, with one set of
                inputs for each group of a convolution. With it, 4-bit scales are shrunk as far as
                that makes rounding to the nearest cost less. A group's scale then takes the sign
                that puts its largest weight at -8, which has no counterpart above zero.
        """
        scaled = weight if self.factors is None else weight / self.factors
        largest = self._grouped(scaled.abs()).amax(2)
        for first, second in self.neighbours:
            sums = scaled.index_select(1, first).add_(scaled.index_select(1, second))
            largest = largest.maximum(sums.abs_().amax(1, keepdim=True))
        scales = self.storable(largest / ((self.high - self.low) / 2))
        if importance is None or self.bits == 8:
            return scales
        importance = importance.reshape(-1, weight.shape[1])
        importance = importance.repeat_interleave(len(weight) // len(importance), 0)
        if self.group_size is not None:
            highest = self._grouped(scaled).amax(2)
            scales = largest.where(highest < largest, -largest) / -self.low
        best, least = self.storable(scales), torch.full_like(scales, torch.inf)
        for share in _CLIPPINGS:
            steps = self.steps(trial := self.storable(scales * share))
            errors = (weight / steps).round_().clamp_(self.low, self.high).mul_(steps).sub_(weight)
            cost = self._grouped(errors.square_().mul_(importance)).sum(2)
            best, least = trial.where(cost < least, best), cost.minimum(least)
        return best

    def storable(self, scales: Tensor) -> Tensor:
        """Return scales as they are stored: never zero, and for groups with bfloat16's digits."""
        tiny = torch.finfo(torch.float32).tiny
        if self.group_size is None:
            return scales.clamp(min=tiny)
        return scales.where(scales.abs() > tiny, tiny).bfloat16().float()

    def steps(self, scales: Tensor) -> Tensor:
        """Return what each integer is multiplied by, in a shape that broadcasts over the weight."""
        steps = scales if self.group_size is None else scales.repeat_interleave(self.group_size, 1)
        return steps if self.factors is None else steps * self.factors

    def nearest(self, weight: Tensor, scales: Tensor) -> Tensor:
        """Return the integer that comes closest to each weight."""
        return (weight / self.steps(scales)).round().clamp(self.low, self.high)

    def legal(self, integers: Tensor, weight: Tensor) -> Tensor:
        """Return int8 within all limits, and zero wherever the weight is."""
        integers = integers.round().clamp_(self.low, self.high).mul_(weight != 0)
        for first, second in self.neighbours:
            sums = integers.index_select(1, first).add_(integers.index_select(1, second))
            excess = sums - sums.clamp(-_PAIR_LIMIT, _PAIR_LIMIT)
            integers.index_add_(1, first, half := (excess / 2).trunc(), alpha=-1)
            integers.index_add_(1, second, excess - half, alpha=-1)
        return integers.to(torch.int8)

    def _grouped(self, matrix: Tensor) -> Tensor:
        return matrix.reshape(len(matrix), -1, self.group_size or matrix.shape[1])


def neighbours_in(shape: Sequence[int], device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Return the `neighbours` of a weight of `[outputs, channels, *kernel]`.

    Kernels read a patch with its channels last. If their number is odd, it depends on the kernel
    where a pair starts.
    """
    order = (
        torch.arange(torch.Size(shape[1:]).numel(), device=device).view(shape[1], -1).T.flatten()
    )
    starts = range(1 + shape[1] % 2)
    return [(order[i:-1:2], order[i + 1 :: 2]) for i in starts if len(order) > i + 1]
