"""Rounding weights so that the errors of one layer's inputs cancel, as in GPTQ."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from nni_compress.solvers.obs import BLOCK_COLUMNS

# Takes some columns and their weights as corrected so far, as `[columns, groups, outputs]`. Returns
# what their levels are multiplied by, and what is then added, in shapes that broadcast over them.
Affine = Callable[[slice, Tensor], tuple[Tensor, Tensor]]


def gptq_round(
    weight: Tensor, factor: Tensor, affine: Affine, snap: Callable[[Tensor], Tensor], run: int
) -> Tensor:
    """Round the columns from the last to the first, each making up for the errors so far.

    This is the algorithm of Frantar et al. (2023), in the form of Chee et al. (2023), which needs
    no inverse. With `H = L L'` and `E = W - Q`, the error is `|E L|^2`. Its column `k` is smallest
    for `q_k = round(w_k + sum(e_j * L_jk / L_kk for j > k))`. A weight that is zero gets the level
    that is nearest to zero.

    Args:
        factor: `L`, the lower Cholesky factor of the Hessian.
        snap: Returns the nearest level for each number.
        run: For so many columns at a time, `affine` is asked just before they are rounded.

    Returns:
        The levels.
    """
    weight = weight.permute(2, 0, 1).contiguous()
    factor = factor / factor.diagonal(dim1=1, dim2=2)[:, None]
    corrections, errors, levels = torch.zeros_like(weight), torch.empty_like(weight), []

    def pass_on(done: slice, start: int) -> None:
        moved = factor[:, done, start : done.start].mT @ errors[done].transpose(0, 1)
        corrections[start : done.start] += moved.transpose(0, 1)

    for block in _backwards(0, len(weight), BLOCK_COLUMNS):
        for some in _backwards(block.start, block.stop, run):
            is_free, own = weight[some] != 0, corrections[some]
            steps, offsets = affine(some, weight[some] + is_free * own)
            centred, steps = weight[some] - offsets, steps.expand_as(own)
            wanted, slopes = centred / steps, is_free / steps
            among = factor[:, some, some].permute(1, 2, 0)[..., None]
            rows = zip(wanted, slopes, own, centred, steps, errors[some], among, strict=True)
            for index, (x, slope, moved, w, step, error, shares) in reversed(list(enumerate(rows))):
                levels.append(level := snap(x.addcmul_(slope, moved)))
                torch.addcmul(w, level, step, value=-1, out=error)
                own[:index].addcmul_(shares[:index], error)
            pass_on(some, block.start)
        pass_on(block, 0)
    return torch.stack(levels[::-1]).permute(1, 2, 0)


def _backwards(start: int, stop: int, size: int) -> list[slice]:
    return [slice(max(start, end - size), end) for end in range(stop, start, -size)]
