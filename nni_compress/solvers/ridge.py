"""Ridge regression in which some weights are held at zero.

Both functions minimise `|Y - X W'|^2 / samples + ridge * |W - W0|^2`. Without constraints, the
solution is `W = (C + ridge * W0) (H + ridge * I)^-1`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from nni_compress.solvers.linalg import damped_cholesky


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
        factor = damped_cholesky(hessian[:, columns][:, :, columns], ridge)
        solution = torch.cholesky_solve(right[..., columns].mT, factor).mT
        return torch.zeros_like(prior).index_copy_(2, columns, solution)
    # The groups keep different numbers of inputs, so we zero the others instead of dropping them.
    factor = damped_cholesky(hessian * keep[:, None] * keep[:, :, None], ridge)
    return torch.cholesky_solve((right * keep[:, None]).mT, factor).mT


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
