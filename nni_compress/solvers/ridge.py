"""Ridge regression in which some weights are held at zero.

The solvers minimise `|Y - X W'|^2 / samples + ridge * |W - W0|^2`. Without constraints, the
solution is `W = (C + ridge * W0) (H + ridge * I)^-1`.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from nni_compress.solvers.linalg import damped_cholesky, submatrix

_FACTOR, _MOST_STEPS = 4.0, 5  # `validated_ridge` moves by this factor, at most so many times
_JUDGED = 128  # the outputs that it fits


def ridge_on_columns(
    hessian: Tensor, cross: Tensor, prior: Tensor, ridge: float, keep: Tensor
) -> Tensor:
    """Return, in closed form, the best weight that uses only the inputs flagged in `keep`.

    Args:
        keep: `[groups, inputs]`.
    """
    right = cross + ridge * prior
    if len(keep) == 1:
        columns = keep[0].nonzero().flatten()
        factor = damped_cholesky(submatrix(hessian[0], columns)[None], ridge)
        solution = torch.cholesky_solve(right[..., columns].mT, factor).mT
        return torch.zeros_like(prior).index_copy_(2, columns, solution)
    # The groups keep different numbers of inputs, so we zero the others instead of dropping them.
    factor = damped_cholesky(hessian * keep[:, None] * keep[:, :, None], ridge)
    return torch.cholesky_solve((right * keep[:, None]).mT, factor).mT


def validated_ridge(
    hessian: Tensor,
    cross: Tensor,
    prior: Tensor,
    guess: float,
    keep: Tensor,
    fold: tuple[Tensor, Tensor],
    importance: Tensor,
    least: float,
) -> float:
    """Return the ridge with which a fit without a fold of the samples does best on that fold.

    Args:
        guess: Where the search starts.
        fold: What those samples add to `hessian` and to `cross`.
        importance: The weight of an error in each output, `[groups, outputs]`.
    """
    some = slice(None, None, -(-prior.shape[1] // _JUDGED))
    held_hessian, held_cross = fold[0], fold[1][:, some]
    rest = hessian - held_hessian, cross[:, some] - held_cross, prior[:, some]

    @cache
    def error(step: int) -> float:
        weight = ridge_on_columns(*rest, guess * _FACTOR**step, keep)
        errors = (weight * (weight @ held_hessian - 2 * held_cross)).sum(2, dtype=torch.float64)
        return float((errors * importance[:, some].square()).sum())

    step, direction = (1, 1) if error(1) < error(0) else (0, -1)
    while (
        abs(step) < _MOST_STEPS
        and guess * _FACTOR ** (step + direction) >= least
        and error(step + direction) < error(step)
    ):
        step += direction
    return guess * _FACTOR**step


def ridge_on_mask(
    hessian: Tensor,
    cross: Tensor,
    prior: Tensor,
    ridge: float,
    mask: Tensor,
    *,
    start: Tensor,
    steps: int,
) -> Tensor:
    """Approach the best weight that is zero wherever `mask` is False, by conjugate gradients.

    Each output has its own system of equations, and all are solved at once.
    """

    def multiply(weight: Tensor) -> Tensor:
        return (weight @ hessian).add_(weight, alpha=ridge).mul_(mask)

    def dot(first: Tensor, second: Tensor) -> Tensor:
        return (first * second).sum(2, keepdim=True)

    mask, tiny = mask.to(start), torch.finfo(start.dtype).tiny
    weight, right = start * mask, (cross + ridge * prior) * mask
    direction = residual = right - multiply(weight)
    size, tolerance = dot(residual, residual), 1e-12 * dot(right, right)
    for _ in range(steps):
        if (size <= tolerance).all():
            break
        image = multiply(direction)
        curvature = dot(direction, image)
        step = torch.where((size > tolerance) & (curvature > tiny), size / curvature, 0)
        weight, residual = weight + step * direction, residual - step * image
        previous, size = size, dot(residual, residual)
        direction = residual + size / previous.clamp(min=tiny) * direction
    return weight
