"""Rounding weights so that the errors of one layer's inputs cancel, as in GPTQ."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from nni_compress.solvers.obs import BLOCK_COLUMNS


def gptq_round(
    weight: Tensor, factor: Tensor, steps: Tensor, offsets: Tensor, snap: Callable[[Tensor], Tensor]
) -> Tensor:
    """Round the columns from the last to the first, each making up for the errors so far.

    This is the algorithm of Frantar et al. (2023), in the form of Chee et al. (2023), which needs
    no inverse. With `H = L L'` and `E = W - Q`, the error is `|E L|^2`. Its column `k` is smallest
    for `q_k = round(w_k + sum(e_j * L_jk / L_kk for j > k))`. A weight that is zero gets the level
    that is nearest to zero.

    Args:
        factor: `L`, the lower Cholesky factor of the Hessian.
        steps: For each weight, what its level is multiplied by.
        offsets: For each weight, what is then added.
        snap: Returns the nearest level for each number.

    Returns:
        The levels.
    """
    is_free = weight != 0
    weight, steps, is_free = (
        t.permute(2, 0, 1).contiguous() for t in (weight - offsets, steps, is_free)
    )
    factor = factor / factor.diagonal(dim1=1, dim2=2)[:, None]
    wanted, slopes, levels = weight / steps, is_free / steps, []
    corrections, errors = torch.zeros_like(weight), torch.empty_like(weight)
    for stop in range(len(weight), 0, -BLOCK_COLUMNS):
        start = max(0, stop - BLOCK_COLUMNS)
        block = factor[:, start:stop, start:stop].permute(1, 2, 0)[..., None]
        for index in reversed(range(start, stop)):
            levels.append(column := snap(wanted[index].addcmul_(slopes[index], corrections[index])))
            error = torch.addcmul(weight[index], column, steps[index], value=-1, out=errors[index])
            corrections[start:index].addcmul_(block[index - start, : index - start], error)
        earlier = factor[:, start:stop, :start].mT @ errors[start:stop].transpose(0, 1)
        corrections[:start] += earlier.transpose(0, 1)
    return torch.stack(levels[::-1]).permute(1, 2, 0)
