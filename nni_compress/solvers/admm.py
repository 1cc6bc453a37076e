"""Choosing a mask and its weights together, by the alternating direction method of multipliers."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from nni_compress.solvers.linalg import damped_inverse

_MASKING_STEPS = 10  # iterations over which the mask reaches its sparsity
_SETTLING_STEPS = 2  # further iterations with the final mask
_RHO = 0.5  # the penalty, which suits inputs of unit variance
_RELAXATION = 1.5


def admm_prune(
    hessian: Tensor,
    cross: Tensor,
    prior: Tensor,
    ridge: float,
    choose_mask: Callable[[Tensor, float], Tensor],
) -> tuple[Tensor, Tensor]:
    """Return a sparse weight and its mask, by ADMM with a gradually growing mask (Boža, 2024).

    With the sparse weight `Z` and the dual variable `U`, each iteration computes

        W = (C + ridge * W0 + rho * (Z - U)) (H + (ridge + rho) * I)^-1
        V = Z + relaxation * (W - Z) + U
        Z = V * mask
        U = V - Z

    Args:
        choose_mask: Receives `V` and the share of the final sparsity to reach in this iteration,
            and returns a mask that is True where a weight is kept.
    """
    inverse = damped_inverse(hessian, ridge + _RHO)
    right = cross + ridge * prior
    sparse, dual = prior, torch.zeros_like(prior)
    for step in range(1, _MASKING_STEPS + _SETTLING_STEPS + 1):
        dense = (sparse - dual).mul_(_RHO).add_(right) @ inverse
        relaxed = sparse.lerp(dense, _RELAXATION).add_(dual)
        if step <= _MASKING_STEPS:
            mask = choose_mask(relaxed, 1 - (1 - step / _MASKING_STEPS) ** 2)
        sparse = relaxed * mask
        dual = relaxed.sub_(sparse)
    return sparse, mask
