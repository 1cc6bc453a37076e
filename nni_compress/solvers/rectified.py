"""Two corrections of a least-squares fit for the ReLU that follows it.

Where the dense model's ReLU is off, any output that leaves it off is as good as the target, and
least squares wastes the layer's capacity on matching those (Zhang et al., 2015). So in
`rectified_ridge` such an output costs nothing until it has used up its *slack*, the distance to the
point where the ReLU comes on. The loss is then piecewise quadratic, and still convex.

A fit also regresses to the mean, so the ReLU lets less through. Over a deep network the activations
fade, which does more harm than the fit's own error. `matched_moments` mends only that, for far less
time and data.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from nni_compress.solvers.linalg import damped_cholesky

_STEPS, _NEWTON_STEPS = 6, 4


def rectified_ridge(
    x: Tensor,
    targets: Tensor,
    slack: Tensor,
    hessian: Tensor,
    prior: Tensor,
    ridge: float,
    *,
    start: Tensor,
    has_intercept: bool,
) -> tuple[Tensor, Tensor]:
    """Improve a least-squares solution by conjugate gradients, preconditioned with the Hessian.

    The tensors here are matrices, for a layer with one group.

    Args:
        x: `[samples, inputs]`.
        targets: `[samples, outputs]`.
        slack: For each target, the signed error that would switch its ReLU on, or 0 if it is on.

    Returns:
        The weight, and a constant to add to each output, which is 0 without an intercept.
    """
    # Errors between these bounds are free.
    low, high = slack.masked_fill(slack > 0, -torch.inf), slack.masked_fill(slack < 0, torch.inf)

    # The intercept is one more input, which is always 1 and has no ridge.
    ridges = F.pad(x.new_full(x.shape[1:], ridge), (0, 1))
    x = F.pad(x, (0, 1), value=float(has_intercept))
    factor = damped_cholesky(torch.block_diag(hessian, x.new_ones(1, 1)), ridge)
    prior, weight = F.pad(prior, (0, 1)), F.pad(start, (0, 1))

    errors = x @ weight.T - targets
    direction, previous = torch.zeros_like(weight), torch.ones_like(weight[:, :1])
    for _ in range(_STEPS):
        counted = errors - errors.clamp(low, high)
        gradient = counted.T @ x / len(x) + ridges * (weight - prior)
        scaled = torch.cholesky_solve(gradient.T, factor).T
        size = (gradient * scaled).sum(1, keepdim=True)
        direction, previous = size / previous * direction - scaled, size.clamp(min=1e-30)
        change = x @ direction.T
        # An output that is off now may come on during the step, so it adds a little curvature.
        squares = change.square().mul_(counted.sign_().abs_().clamp_(min=0.05))
        curvature = squares.mean(0) + (ridges * direction.square()).sum(1)
        step = -(gradient * direction).sum(1) / curvature.clamp(min=1e-30)
        weight, errors = weight + step[:, None] * direction, errors.addcmul_(change, step)
    return weight[:, :-1], weight[:, -1]


def matched_moments(
    outputs: Tensor, targets: Tensor, margins: Tensor, signs: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a gain and a shift for each output. Two numbers can't overfit.

    The gain goes half of the way to the targets' spread, since it magnifies the error too. The
    shift then restores the mean after the ReLU.

    Args:
        outputs: What a fit gives for the `targets`. Both are centred.
        margins: What the ReLU receives for each target.
        signs: Whether an error in each output raises that, or lowers it.
    """
    spread = outputs.square().mean(0)
    gain = torch.where(spread > 0, targets.square().mean(0) / spread, 1).pow(0.25).clamp(0.5, 2)
    received = (outputs * gain).sub_(targets).mul_(signs).add_(margins)
    wanted, shift = margins.relu().mean(0), torch.zeros_like(gain)
    for _ in range(_NEWTON_STEPS):
        active = (received + shift).relu_()
        shift += (wanted - active.mean(0)) / (active.sign().mean(0) + 0.01)
    return gain, shift * signs
