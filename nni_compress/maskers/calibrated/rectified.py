"""Refining a refit for a convolution whose outputs go through a ReLU.

Where the dense model's ReLU is off, any output that leaves it off is as good as the target. Least
squares wastes the layer's capacity on matching those (Zhang et al., 2015). Forgiving them makes
the loss piecewise quadratic, and it stays convex.
"""

from __future__ import annotations

import torch
from torch import Tensor

from nni_compress.maskers.calibrated.least_squares import Problem, cholesky

_STEPS = 6


def refine(problem: Problem, weight: Tensor, keep: Tensor, ridge: float) -> Tensor:
    """Improve a solution on some columns by conjugate gradients, and move its intercept to match.

    The layer has one group. The least-squares system is the preconditioner.
    """
    samples, columns = problem.rectified, keep[0].nonzero().flatten()
    inputs, targets = problem.means[0][0], problem.means[1][0]
    centre = inputs[columns] if problem.offset else 0
    x = torch.cat(
        [(part[:, columns] - centre) / problem.scale[0, columns] for part, _, _ in samples]
    )
    wanted = torch.cat([part for _, part, _ in samples]) - (targets if problem.offset else 0)
    room = torch.cat([part for _, _, part in samples])
    is_off, low, high = room != 0, room.clamp(max=0), room.clamp(min=0)

    # The intercept is one more input, which is always 1 and has no ridge.
    x = torch.cat([x, x.new_full((len(x), 1), float(problem.offset is not None))], 1)
    factor = cholesky(
        torch.block_diag(problem.gram[0][columns][:, columns], x.new_ones(1, 1)), ridge
    )
    ridges = torch.cat([x.new_full((len(columns),), ridge), x.new_zeros(1)])
    prior, w = (torch.nn.functional.pad(t[0][:, columns], (0, 1)) for t in (problem.weight, weight))

    errors = x @ w.T - wanted
    direction, previous = torch.zeros_like(w), torch.ones_like(w[:, :1])
    for _ in range(_STEPS):
        # An output that is off may move by its room toward the edge, and freely away from it.
        excess = torch.where(room > 0, (errors - high).clamp(min=0), (errors - low).clamp(max=0))
        counted = torch.where(is_off, excess, errors)
        gradient = counted.T @ x / len(x) + ridges * (w - prior)
        scaled = torch.cholesky_solve(gradient.T, factor).T
        size = (gradient * scaled).sum(1, keepdim=True)
        direction, previous = size / previous * direction - scaled, size.clamp(min=1e-30)
        change = x @ direction.T
        # Outputs that are off for now may come on along the way, so they count for a little.
        share = torch.where(is_off & (excess == 0), 0.05, 1.0)
        curvature = (share * change.square()).mean(0) + (ridges * direction.square()).sum(1)
        step = -(gradient * direction).sum(1) / curvature.clamp(min=1e-30)
        w, errors = w + step[:, None] * direction, errors.addcmul_(change, step)

    problem.means = problem.means[0], (targets + w[:, -1])[None]
    return torch.zeros_like(weight).index_copy_(2, columns, w[None, :, :-1])
