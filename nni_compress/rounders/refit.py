"""Rounding each layer towards the dense model's outputs."""

from __future__ import annotations

from torch import Tensor

from nni_compress.calibration.held_out import gains
from nni_compress.calibration.problem import STATISTICS, LayerProblem, build_problem
from nni_compress.layers.weight import LayerWeight
from nni_compress.rounders.base import Rounded, WeightRounder, register_rounder
from nni_compress.rounders.gptq import DAMPING, FactoredHessian
from nni_compress.rounders.grid import Grid
from nni_compress.rounders.nearest import NearestRounder
from nni_compress.solvers.ridge import ridge_on_mask

_SHARE = 0.5  # of the way to the ridge solution; the whole way fits the calibration data's noise
_STEPS_ON_MASK = 20
# For codes of eight bits and for narrower ones: the least damping, and about the share of a layer's
# variance that rounding leaves unexplained. Large errors that are spread without damping cancel
# only on the samples that were seen.
_FINE, _COARSE = (DAMPING, 0.01), (0.05, 0.1)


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
        damping, error = _FINE if grid.bits >= 8 else _COARSE
        ridge, cross = damping + problem.ridge(error, problem.inputs), problem.cross.float()
        energy = hessian.diagonal(dim1=1, dim2=2) * scale.square()
        factored, kept = FactoredHessian(hessian, energy, ridge, grid), prior != 0
        if kept.all():
            solution = prior + factored.solve(cross - prior @ hessian)
        else:
            solution = ridge_on_mask(
                hessian, cross, prior, ridge, kept, start=prior, steps=_STEPS_ON_MASK
            )
        wanted = (prior.lerp(solution, _SHARE) / scale[:, None]).flatten(0, 1)
        scales = grid.scales(wanted, factored.costs() * scale.square())
        return _validated(factored.round(wanted, scales, scale), weight, grid, problem)


def _validated(refitted: Rounded, weight: Tensor, grid: Grid, problem: LayerProblem) -> Rounded:
    """Keep the refit, and then the bias that goes with it, where held-out samples show a gain."""
    layer, held_out = problem.layer, problem.held_out

    def solution(rounded: Rounded) -> Tensor:
        matrices = layer.as_matrices(grid.values(rounded.codes, rounded.scales))
        return matrices.to(problem.scale) * problem.scale[:, None]

    nearest = NearestRounder().round(weight, grid, layer)
    plain, shift = solution(nearest), problem.plain_shift(solution(nearest))
    errors, plain_errors = held_out.errors(plain), held_out.errors(plain, shift)
    is_corrected = gains(errors, plain_errors)
    plain_errors = errors.where(is_corrected[:, None, None], plain_errors)
    is_refitted = gains(held_out.errors(solution(refitted)), plain_errors)
    chosen = refitted.where(is_refitted, nearest)
    biases = problem.new_values(solution(chosen), shift * ~(is_refitted | is_corrected)[:, None])
    del biases[layer.ref]
    return chosen._replace(biases=biases)
