"""Factoring and inverting Hessians that may be nearly singular."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def damped_cholesky(matrix: Tensor, damping: float) -> Tensor:
    """Return the lower Cholesky factor of `matrix + damping * I`.

    If rounding has left that sum singular, the damping is raised tenfold until it isn't.
    """
    while True:
        damped = matrix.clone()
        damped.diagonal(dim1=-2, dim2=-1).add_(damping)
        factor: Tensor
        factor, failed = torch.linalg.cholesky_ex(damped)
        if not failed.any() or not math.isfinite(damping):
            return factor
        damping *= 10


def damped_inverse(matrix: Tensor, damping: float) -> Tensor:
    """Return the inverse of `matrix + damping * I`."""
    return torch.cholesky_inverse(damped_cholesky(matrix, damping))


def submatrix(matrix: Tensor, indices: Tensor) -> Tensor:
    """Return these rows and columns of a symmetric matrix."""
    rows = (matrix if matrix.is_contiguous() else matrix.T).index_select(0, indices)
    return rows.gather(1, indices.expand(len(indices), -1))
