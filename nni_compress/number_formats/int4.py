"""Four-bit integers, in groups."""

from __future__ import annotations

import torch
from torch import Tensor

from nni_compress.number_formats.integer import SymmetricInteger

_CLIPPINGS = [1 - step / 25 for step in range(11)]  # the shares of a group's range that are tried


class Int4(SymmetricInteger):
    name, bits = "int4", 4
    low, high = -8, 7
    default_group_size = 64

    def fit(self, weight: Tensor, importance: Tensor | None = None) -> Tensor:
        """With `importance`, shrink each scale as far as that makes rounding cost less.

        A group's scale then takes the sign that puts its largest weight at -8, which has no
        counterpart above zero.
        """
        scales = super().fit(weight)
        if importance is not None and self.group_size is not None:
            lowest, highest = self.grouped(weight).aminmax(dim=2)
            scales = lowest.where(highest < -lowest, highest) / self.low
        return self.clipped(weight, scales, importance)

    def clipped(self, weight: Tensor, scales: Tensor, importance: Tensor | None) -> Tensor:
        if importance is None:
            return scales
        best, least = self.storable(scales), torch.full_like(scales, torch.inf)
        for share in _CLIPPINGS:
            trial = self.storable(scales * share)
            errors = self.decode(self.encode(weight, trial), trial).sub_(weight)
            cost = self.grouped(errors.square_().mul_(importance)).sum(2)
            best, least = trial.where(cost < least, best), cost.minimum(least)
        return best
