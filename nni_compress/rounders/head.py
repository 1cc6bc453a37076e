"""Rounding the head of a language model, which may be its embedding too."""

from __future__ import annotations

import torch
from torch import Tensor

from nni_compress.calibration.held_out import HeldOut, gains
from nni_compress.calibration.regression import Hessian
from nni_compress.calibration.statistic import finite_statistic
from nni_compress.layers.weight import LayerWeight
from nni_compress.rounders.base import Rounded, WeightRounder
from nni_compress.rounders.gptq import FactoredHessian
from nni_compress.rounders.grid import Grid

# Of the median input's energy, since a few inputs of a head have nearly all of it. As an embedding,
# a row suffers from its errors in every direction, so a tied head spreads them less.
_DAMPING, _TIED_DAMPING = 0.1, 1.0
_AT_ONCE = 1 << 23  # weights


class HeadRounder(WeightRounder):
    """GPTQ on the dense model's last hidden states, for a part of the vocabulary at a time.

    It needs nothing of the other layers, so those can be refitted to the rounded embedding.
    """

    statistics = {"hessian": Hessian}

    def round(self, weight: Tensor, grid: Grid, layer: LayerWeight) -> Rounded:
        collected = finite_statistic(layer, "hessian")
        assert isinstance(collected, Hessian)
        sums, held = collected.split()
        factored = factor_head(sums["gram"].to(weight), layer.ref.is_tied, grid)
        x = held["patches"].to(weight)[None]
        held_out, parts = HeldOut(x, x.new_zeros(()), x.new_ones(())), []
        for rows in weight.split(-(-_AT_ONCE // weight.shape[1])):
            scales = grid.scales(rows, factored.costs())
            both = factored.round(rows, scales), Rounded(grid.nearest(rows, scales), scales)
            lost = (rows - grid.values(each.codes, each.scales) for each in both)
            is_better = gains(*(held_out.errors(each[None]) for each in lost))
            parts.append(both[0].where(is_better, both[1])[:2])
        codes, scales = map(torch.cat, zip(*parts, strict=True))
        return Rounded(codes, scales)


def factor_head(gram: Tensor, is_tied: bool, grid: Grid) -> FactoredHessian:
    energy, damping = gram.diagonal(dim1=1, dim2=2), _TIED_DAMPING if is_tied else _DAMPING
    return FactoredHessian(gram / energy.median().clamp(min=1e-30), energy, damping, grid)
