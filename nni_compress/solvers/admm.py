"""Choosing a mask and its weights together, by the alternating direction method of multipliers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nni_compress.solvers.linalg import damped_inverse

_RELAXATION = 1.5


class Schedule(NamedTuple):
    """The iterations of `admm_prune`.

    Attributes:
        growing: Those over which the mask reaches its sparsity.
        choosing: Those in which the mask may change, including the former.
        settling: Further ones with the final mask.
        penalties: The values of `rho`, each for an equal part of the choosing. They suit inputs of
            unit variance.
    """

    growing: int
    choosing: int
    settling: int
    penalties: tuple[float, ...]


FOR_WEIGHTS = Schedule(10, 10, 2, (0.5,))
# A wrong block costs more than a wrong weight. A low penalty lets the mask explore, and a rising
# one makes it converge (Meng et al., 2024).
FOR_BLOCKS = Schedule(6, 21, 4, (0.3, 0.7, 1.7))


def admm_prune(
    hessian: Tensor,
    cross: Tensor,
    prior: Tensor,
    ridge: float,
    choose_mask: Callable[[Tensor, float], Tensor],
    schedule: Schedule = FOR_WEIGHTS,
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
    growing, choosing, settling, penalties = schedule
    right = cross + ridge * prior
    sparse, dual, rho = prior, torch.zeros_like(prior), 0.0
    for step in range(1, choosing + settling + 1):
        wanted = penalties[(min(step, choosing) - 1) * len(penalties) // choosing]
        if wanted != rho:
            dual, rho = dual * (rho / wanted), wanted
            inverse = damped_inverse(hessian, ridge + rho)
        dense = (sparse - dual).mul_(rho).add_(right) @ inverse
        relaxed = sparse.lerp(dense, _RELAXATION).add_(dual)
        if step <= choosing:
            mask = choose_mask(relaxed, 1 - (1 - min(1, step / growing)) ** 2)
        sparse = relaxed * mask
        dual = relaxed.sub_(sparse)
    return sparse, mask
