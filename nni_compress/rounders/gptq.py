"""GPTQ (Frantar et al., 2023)."""

from __future__ import annotations

import torch
from torch import Tensor

from nni_compress.calibration.held_out import gains
from nni_compress.calibration.regression import Hessian, split_hessian
from nni_compress.layers.weight import LayerWeight
from nni_compress.rounders.base import Rounded, WeightRounder, register_rounder
from nni_compress.rounders.grid import Grid
from nni_compress.solvers.linalg import damped_cholesky
from nni_compress.solvers.rounding import gptq_round

DAMPING = 0.01  # of the Hessian's mean diagonal, as in the paper


@register_rounder("gptq")
class GPTQRounder(WeightRounder):
    """Lets the weights that aren't rounded yet make up for the errors of those that are."""

    statistics = {"hessian": Hessian}

    def round(self, weight: Tensor, grid: Grid, layer: LayerWeight) -> Rounded:
        gram, held_out = split_hessian(layer, "hessian")
        hessian = gram.float()
        energy = hessian.diagonal(dim1=1, dim2=2)
        hessian = hessian / energy.mean(1).clamp(min=1e-30)[:, None, None]
        scales = grid.scales(weight)
        both = (
            Rounded(FactoredHessian(hessian, energy, DAMPING).round(weight, scales, grid), scales),
            Rounded(grid.nearest(weight, scales), scales),
        )
        values = (layer.as_matrices(grid.values(each.codes, scales)) for each in both)
        return both[0].where(gains(*map(held_out.errors, values)), both[1])


class FactoredHessian:
    """A Hessian, factored so that the inputs with the most energy are rounded first."""

    def __init__(self, hessian: Tensor, energy: Tensor, damping: float) -> None:
        self._order = energy.sum(0).argsort(stable=True)
        self._back = self._order.argsort()
        ordered = hessian.index_select(1, self._order).index_select(2, self._order)
        self._factor = damped_cholesky(ordered, damping)

    def costs(self) -> Tensor:
        """Return what a squared error in each input's weights costs, once others make up for it."""
        return self._factor.diagonal(dim1=1, dim2=2).square()[:, self._back]

    def solve(self, right: Tensor) -> Tensor:
        """Return `right` times the inverse of the damped Hessian."""
        return torch.cholesky_solve(right[..., self._order].mT, self._factor).mT[..., self._back]

    def round(
        self, weight: Tensor, scales: Tensor, grid: Grid, units: Tensor | None = None
    ) -> Tensor:
        """Return the codes for a weight of `[outputs, inputs]`.

        Args:
            units: What each input was divided by in the Hessian, as `[groups, inputs]`.
        """

        def in_order(matrix: Tensor) -> Tensor:
            groups = matrix.expand_as(weight).reshape(len(self._factor), -1, weight.shape[1])
            return (groups if units is None else groups * units[:, None])[..., self._order]

        def snap(x: Tensor) -> Tensor:
            return grid.format.levels(grid.format.round(x))

        steps, offsets = in_order(grid.steps(scales)), in_order(grid.offsets(scales))
        levels = gptq_round(in_order(weight), self._factor, steps, offsets, snap)
        return grid.format.round(levels[..., self._back].flatten(0, 1))
