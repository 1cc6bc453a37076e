"""Our best masker of single weights: sparse regression onto the dense model's outputs."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from nni_compress.calibration.regression import Regression
from nni_compress.maskers.calibrated.base import RefittingMasker, cut_lowest
from nni_compress.maskers.calibrated.least_squares import Problem, damped_inverse, pose
from nni_compress.maskers.plan import Plan
from nni_compress.maskers.registry import register_masker
from nni_compress.wrapper import Wrapper

TIGHTENING = 10  # iterations over which the mask reaches its sparsity
SETTLING = 3  # further ones on the final mask
PENALTY = 0.5
RELAX = 1.5
NOISE = 0.1


def tighten(problem: Problem, ridge: float, choose: Callable[[Tensor, float], Tensor]) -> tuple[Tensor, Tensor]:
    """Sparse weights and their mask, by ADMM with a mask that tightens as it goes (Boža, 2024).

    Args:
        choose: From scores, and the share of the way to the final sparsity, to a mask.
    """
    inverse = damped_inverse(problem.gram, ridge + PENALTY)
    right = problem.cross + ridge * problem.weight
    sparse, dual = problem.weight, torch.zeros_like(problem.weight)
    for step in range(1, TIGHTENING + SETTLING + 1):
        free = (sparse - dual).mul_(PENALTY).add_(right) @ inverse
        merged = sparse.lerp(free, RELAX).add_(dual)
        if step <= TIGHTENING:
            mask = choose((merged * problem.importance[..., None]).square_(), 1 - (1 - step / TIGHTENING) ** POWER)
        sparse = merged * mask
        dual = merged.sub_(sparse)
    return sparse, mask


POWER = 2


@register_masker("refit")
class RefitMasker(RefittingMasker):
    """Chooses and refits each layer's weights so that it gives the dense model's outputs.

    Its inputs come from the pruned model, so it also makes up for the errors of earlier layers.
    """

    statistics = {"regression": Regression}

    def score(self, wrapper: Wrapper) -> Tensor:
        return pose(wrapper).weight.abs().reshape(wrapper.weight.shape)

    def _solve(self, wrapper: Wrapper, sparsity: float) -> Plan:
        problem, plans = pose(wrapper), []

        def choose(scores: Tensor, share: float) -> Tensor:
            plan, mask = cut_lowest(wrapper, scores, share * sparsity)
            plans[:] = [plan]
            return mask

        _, outputs, inputs = problem.weight.shape
        ridge = problem.ridge(NOISE * sparsity, inputs)
        weight, mask = tighten(problem, ridge, choose)
        if steps := min(inputs, _POLISH // (problem.weight.numel() * inputs)):
            weight = problem.on_mask(mask, problem.ridge(problem.error(weight), inputs), weight, 4 * steps)
        problem.write(weight, plans[0])
        return plans[0]


_POLISH = 1 << 28
