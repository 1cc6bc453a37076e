"""Rounding each weight by itself."""

from __future__ import annotations

from torch import Tensor

from nni_compress.layers.weight import LayerWeight
from nni_compress.rounders.base import Rounded, WeightRounder, register_rounder
from nni_compress.rounders.grid import Grid


@register_rounder("nearest")
class NearestRounder(WeightRounder):
    """Takes the nearest integer for each weight. It needs no data."""

    def round(self, weight: Tensor, grid: Grid, layer: LayerWeight) -> Rounded:
        scales = grid.scales(weight)
        return Rounded(grid.nearest(weight, scales), scales)
