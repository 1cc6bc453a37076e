"""Our best masker of single weights: sparse regression onto the dense model's outputs."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from nni_compress.calibration.regression import Regression
from nni_compress.layers.weight import Wrapper
from nni_compress.maskers.calibrated.base import RefittingMasker, cut_lowest
from nni_compress.maskers.calibrated.least_squares import (
    TYPICAL_ERROR,
    Problem,
    damped_inverse,
    pose,
)
from nni_compress.maskers.plan import Plan
from nni_compress.maskers.registry import register_masker

_TIGHTENING = 10  # iterations over which the mask reaches its sparsity
_SETTLING = 2  # further ones on the final mask
_PENALTY = 0.5  # ADMM's rho, for inputs of unit variance
_RELAXATION = 1.5
_POLISHING_MACS = 1 << 30  # a small layer is then solved to the end, within this much work


def tighten(
    problem: Problem, ridge: float, choose: Callable[[Tensor, float], tuple[Plan, Tensor]]
) -> tuple[Plan, Tensor, Tensor]:
    """The final plan, its mask and the sparse weights, by ADMM with a tightening mask (Boža, 2024).

    Args:
        choose: From scores, and the share of the way to the final sparsity, to a plan and its mask.
    """
    inverse = damped_inverse(problem.gram, ridge + _PENALTY)
    right = problem.cross + ridge * problem.weight
    sparse, dual = problem.weight, torch.zeros_like(problem.weight)
    for step in range(1, _TIGHTENING + _SETTLING + 1):
        free = (sparse - dual).mul_(_PENALTY).add_(right) @ inverse
        merged = sparse.lerp(free, _RELAXATION).add_(dual)
        if step <= _TIGHTENING:
            scores = (merged * problem.importance[..., None]).square_()
            plan, mask = choose(scores, 1 - (1 - step / _TIGHTENING) ** 2)
        sparse = merged * mask
        dual = merged.sub_(sparse)
    return plan, mask, sparse


@register_masker("refit")
class RefitMasker(RefittingMasker):
    """Chooses and refits each layer's weights so that it gives the dense model's outputs.

    Its inputs come from the pruned model, so it also makes up for the errors of earlier layers.
    """

    statistics = {"regression": Regression}

    def score(self, wrapper: Wrapper) -> Tensor:
        return pose(wrapper).weight.abs().reshape(wrapper.shape)

    def _solve(self, wrapper: Wrapper, sparsity: float) -> Plan:
        return solve(pose(wrapper), sparsity)


def solve(problem: Problem, sparsity: float) -> Plan:
    """The mask and the weights for one layer."""
    inputs = problem.gram.shape[1]
    plan, mask, weight = tighten(
        problem,
        problem.ridge(TYPICAL_ERROR * sparsity, inputs),
        lambda scores, share: cut_lowest(problem.wrapper, scores, share * sparsity),
    )
    steps = _POLISHING_MACS // (weight.numel() * inputs)
    if steps >= 4:
        ridge = problem.ridge(problem.error(weight), inputs)
        weight = problem.on_mask(mask, ridge, weight, min(steps, 4 * inputs))
    problem.write(weight, plan)
    return plan
