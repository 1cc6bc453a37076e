"""The Optimal Brain Surgeon update, applied column by column as in SparseGPT."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

BLOCK_COLUMNS = 128  # columns whose updates are applied to the later ones in one product

# Receives the saliencies of some columns and the index of the first, and returns their mask.
ChooseMask = Callable[[Tensor, int], Tensor]


def obs_update(
    weight: Tensor, factor: Tensor, choose_mask: ChooseMask, every: int
) -> tuple[Tensor, Tensor]:
    """Cut weights from left to right, and let the later columns make up for each cut.

    This is the algorithm of Frantar and Alistarh (2023). With `H^-1 = U'U`, the saliency of a
    weight in column `j` is `(w_j / U_jj)^2`. Cutting it changes its row by `-w_j / U_jj * U[j]`.

    Args:
        factor: `U`, the upper Cholesky factor of the inverse Hessian.
        every: The number of columns for which `choose_mask` is asked at a time.

    Returns:
        The new weight, and a mask that is True where a weight is kept.
    """
    columns = weight.mT.contiguous()  # so that each column is a contiguous row
    keep = torch.ones_like(columns, dtype=torch.bool)
    pivots = factor.diagonal(dim1=1, dim2=2)[..., None]
    size, block = columns.shape[1], max(1, BLOCK_COLUMNS // every) * every
    for start in range(0, size, block):
        stop = min(start + block, size)
        errors = torch.zeros_like(columns[:, start:stop])
        for index in range(start, stop):
            if index % every == 0:
                span = slice(index, index + every)
                keep[:, span] = choose_mask(
                    (columns[:, span] / pivots[:, span]).square().mT, index
                ).mT
            error = errors[:, index - start] = (
                columns[:, index] * ~keep[:, index] / pivots[:, index]
            )
            columns[:, index:stop].addcmul_(
                factor[:, index, index:stop, None], error[:, None], value=-1
            )
        columns[:, stop:] -= factor[:, start:stop, stop:].mT @ errors
    return (columns * keep).mT, keep.mT
