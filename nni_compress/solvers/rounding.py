"""Rounding weights so that the errors of one layer's inputs cancel, as in GPTQ."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from nni_compress.execution.graphs import Captured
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
    corrections, errors = torch.zeros_like(weight), torch.empty_like(weight)
    levels, sweep = torch.empty_like(weight), Captured(partial(_sweep, snap))

    def pass_on(done: slice, start: int) -> None:
        if start < done.start:
            moved = factor[:, done, start : done.start].mT @ errors[done].transpose(0, 1)
            corrections[start : done.start] += moved.transpose(0, 1)

    for block in _backwards(0, len(weight), BLOCK_COLUMNS):
        for some in _backwards(block.start, block.stop, run):
            is_free, own = weight[some] != 0, corrections[some]
            steps, offsets = affine(some, weight[some] + is_free * own)
            among = factor[:, some, some].permute(1, 2, 0)[..., None]
            found = sweep(weight[some] - offsets, steps.expand_as(own), is_free, own, among)
            levels[some], errors[some] = found
            pass_on(some, block.start)
        pass_on(block, 0)
    return levels.permute(1, 2, 0)


def _sweep(
    snap: Callable[[Tensor], Tensor],
    weight: Tensor,
    steps: Tensor,
    is_free: Tensor,
    corrections: Tensor,
    among: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the levels and the errors of one run. It takes five small kernels for each column."""
    levels, errors = [], torch.empty_like(corrections)
    columns = zip(
        weight / steps, is_free / steps, corrections, weight, steps, errors, among, strict=True
    )
    for index, (x, slope, moved, w, step, error, shares) in reversed(list(enumerate(columns))):
        levels.append(level := snap(x.addcmul_(slope, moved)))
        torch.addcmul(w, level, step, value=-1, out=error)
        corrections[:index].addcmul_(shares[:index], error)
    return torch.stack(levels[::-1]), errors


def _backwards(start: int, stop: int, size: int) -> list[slice]:
    return [slice(max(start, end - size), end) for end in range(stop, start, -size)]
