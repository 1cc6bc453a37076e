"""Rounding weights so that the errors of one layer's inputs cancel, as in GPTQ."""

from __future__ import annotations

import torch
from torch import Tensor

from nni_compress.solvers.obs import BLOCK_COLUMNS


def gptq_round(weight: Tensor, factor: Tensor, steps: Tensor, low: int, high: int) -> Tensor:
    """Round the columns from the last to the first, each making up for the errors so far.

    This is the algorithm of Frantar et al. (2023), in the form of Chee et al. (2023), which needs
    no inverse. With `H = L L'` and `E = W - Q`, the error is `|E L|^2`. Its column `k` is smallest
    for `q_k = round(w_k + sum(e_j * L_jk / L_kk for j > k))`. A weight that is zero stays zero.

    Args:
        factor: `L`, the lower Cholesky factor of the Hessian.
        steps: For each weight, what an integer is multiplied by.

    Returns:
        Whole numbers from `low` to `high`, as floats.
    """
    weight, steps = (each.permute(2, 0, 1).contiguous() for each in (weight, steps))
    factor = factor / factor.diagonal(dim1=1, dim2=2)[:, None]
    wanted, errors = weight.clone(), torch.empty_like(weight)
    integers = (weight != 0) / steps  # each column is the inverse of its steps until it is rounded
    for stop in range(len(weight), 0, -BLOCK_COLUMNS):
        start = max(0, stop - BLOCK_COLUMNS)
        block = factor[:, start:stop, start:stop].permute(1, 2, 0)[..., None]
        for index in reversed(range(start, stop)):
            column = integers[index].mul_(wanted[index]).round_().clamp_(low, high)
            error = torch.addcmul(weight[index], column, steps[index], value=-1, out=errors[index])
            wanted[start:index].addcmul_(block[index - start, : index - start], error)
        earlier = factor[:, start:stop, :start].mT @ errors[start:stop].transpose(0, 1)
        wanted[:start] += earlier.transpose(0, 1)
    return integers.permute(1, 2, 0)
