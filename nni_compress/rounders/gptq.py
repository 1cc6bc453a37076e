"""GPTQ (Frantar et al., 2023)."""

from __future__ import annotations

import torch
from torch import Tensor

from nni_compress.calibration.held_out import gains
from nni_compress.calibration.regression import Hessian, split_hessian
from nni_compress.execution import graphs
from nni_compress.layers.weight import LayerWeight
from nni_compress.rounders.base import Rounded, WeightRounder, register_rounder
from nni_compress.rounders.grid import Grid
from nni_compress.solvers.linalg import damped_cholesky
from nni_compress.solvers.obs import BLOCK_COLUMNS
from nni_compress.solvers.rounding import gptq_round

DAMPING = 0.01  # of the Hessian's mean diagonal, as in the paper
# The columns that pass their errors on together. A CPU wants them in its cache, and a GPU wants few
# launches.
_RUN, _CAPTURED_RUN = 32, BLOCK_COLUMNS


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
            FactoredHessian(hessian, energy, DAMPING, grid).round(weight, scales),
            Rounded(grid.nearest(weight, scales), scales),
        )
        values = (layer.as_matrices(grid.values(each.codes, each.scales)) for each in both)
        return both[0].where(gains(*map(held_out.errors, values)), both[1])


class FactoredHessian:
    """A Hessian, factored so that the inputs with the most energy are rounded first.

    For a format that fits each group when its turn comes, the inputs of a group stay together.
    """

    def __init__(self, hessian: Tensor, energy: Tensor, damping: float, grid: Grid) -> None:
        self._grid = grid
        size = grid.group_size if grid.format.fits_groups else 1
        groups = energy.sum(0).view(-1, size or 1)
        places = torch.arange(groups.numel(), device=groups.device).view_as(groups)
        places = places.gather(1, groups.argsort(dim=1, stable=True))
        self._order = places[groups.sum(1).argsort(stable=True)].flatten()
        self._back = self._order.argsort()
        ordered = hessian.index_select(1, self._order).index_select(2, self._order)
        self._factor = damped_cholesky(ordered, damping)

    def costs(self) -> Tensor:
        """Return what a squared error in each input's weights costs, once others make up for it."""
        return self._factor.diagonal(dim1=1, dim2=2).square()[:, self._back]

    def solve(self, right: Tensor) -> Tensor:
        """Return `right` times the inverse of the damped Hessian."""
        return torch.cholesky_solve(right[..., self._order].mT, self._factor).mT[..., self._back]

    def spread(self, errors: Tensor) -> Tensor:
        """Return the errors that the weights end up with, if each one's rounding has these."""
        unit = self._factor / self._factor.diagonal(dim1=1, dim2=2)[:, None]
        ordered: Tensor = torch.linalg.solve_triangular(
            unit, errors[..., self._order], upper=False, left=False
        )
        return ordered[..., self._back]

    def round(self, weight: Tensor, scales: Tensor, units: Tensor | None = None) -> Rounded:
        """Round a weight of `[outputs, inputs]`, starting from these parameters.

        Args:
            units: What each input was divided by in the Hessian, as `[groups, inputs]`.
        """
        grid, format, groups = self._grid, self._grid.format, len(self._factor)
        units = weight.new_ones(groups, weight.shape[1]) if units is None else units
        ordered_units, scales = units.T[self._order, :, None], scales.clone()

        def in_order(matrix: Tensor) -> Tensor:
            matrices = matrix.expand_as(weight).reshape(groups, -1, weight.shape[1])
            return matrices.permute(2, 0, 1)[self._order] * ordered_units

        if format.fits_groups:
            run = grid.group_size or 1
            costs = (self.costs() * units.square()).T[self._order, :, None]
            indices = (self._order // run).tolist()

            def affine(some: slice, moved: Tensor) -> tuple[Tensor, Tensor]:
                unit = ordered_units[some]
                x, cost = (
                    t.expand_as(moved).flatten(1).T.contiguous()
                    for t in (moved / unit, costs[some])
                )
                step, offset = format.fit_group(x, cost, scales, indices[some.start])
                offset = torch.zeros_like(step) if offset is None else offset
                return step.view(groups, -1) * unit, offset.view(groups, -1) * unit
        else:
            run = _CAPTURED_RUN if graphs.can_capture(weight.device) else _RUN
            steps, offsets = in_order(grid.steps(scales)), in_order(grid.offsets(scales))

            def affine(some: slice, moved: Tensor) -> tuple[Tensor, Tensor]:
                return steps[some], offsets[some]

        ordered = in_order(weight).permute(1, 2, 0)
        levels = gptq_round(ordered, self._factor, affine, format.snap, run)
        return Rounded(format.round(levels[..., self._back].flatten(0, 1)), scales)
