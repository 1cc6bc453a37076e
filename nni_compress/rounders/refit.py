"""Rounding each layer towards the dense model's outputs."""

from __future__ import annotations

from torch import Tensor

from nni_compress.calibration.problem import STATISTICS, build_problem
from nni_compress.layers.weight import LayerWeight
from nni_compress.rounders.base import Rounded, WeightRounder, register_rounder
from nni_compress.rounders.gptq import DAMPING, Sweep
from nni_compress.rounders.grid import Grid
from nni_compress.solvers.ridge import ridge_on_mask

_SHARE = 0.5  # of the way to the ridge solution; the whole way fits the calibration data's noise
_STEPS_ON_MASK = 20
# By bits: the least damping, and about the share of a layer's variance that rounding leaves
# unexplained. Large errors must be spread with caution, or they cancel only on the samples seen.
_CAUTION = {8: (DAMPING, 0.01), 4: (0.05, 0.1)}


@register_rounder("refit")
class RefitRounder(WeightRounder):
    """Also makes up for the errors of the earlier layers, the residual stream's included.

    The weights first move towards those that best map the rounded model's inputs to the dense
    model's outputs. Then each group's clipping is searched, and they are rounded as by GPTQ.
    """

    statistics = STATISTICS

    def round(self, weight: Tensor, grid: Grid, layer: LayerWeight) -> Rounded:
        problem = build_problem(layer, warns=False)
        hessian, prior, scale = (
            problem.hessian.float(),
            problem.prior.float(),
            problem.scale.float(),
        )
        damping, error = _CAUTION[grid.bits]
        ridge, cross = damping + problem.ridge(error, problem.inputs), problem.cross.float()
        energy = hessian.diagonal(dim1=1, dim2=2) * scale.square()
        sweep, kept = Sweep(hessian, energy, ridge), prior != 0
        if kept.all():
            solution = prior + sweep.solve(cross - prior @ hessian)
        else:
            solution = ridge_on_mask(
                hessian, cross, prior, ridge, kept, start=prior, steps=_STEPS_ON_MASK
            )
        wanted = prior.lerp(solution, _SHARE)

        scales = grid.scales(
            (wanted / scale[:, None]).flatten(0, 1), sweep.costs() * scale.square()
        )
        steps = layer.as_matrices(grid.steps(scales)) * scale[:, None]
        integers = sweep.round(wanted, steps, grid)
        biases = problem.new_values((integers * steps).to(problem.prior))
        del biases[layer.ref]
        return Rounded(integers.flatten(0, 1), scales, biases)
