"""A layer's refit as ridge regression, and its solutions for a given mask.

All tensors have the layer's groups first.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nni_compress.calibration.regression import Regression, Samples, matrices
from nni_compress.errors import warn
from nni_compress.execution.sharding import full_tensor
from nni_compress.execution.tensors import TensorRef
from nni_compress.layers.weight import Wrapper
from nni_compress.maskers.calibrated.base import finite_sums, is_tied, stored
from nni_compress.maskers.plan import Plan

_FLOOR = 1e-5  # the least ridge: about what float32 sums can resolve
_CAUTION = 5.0  # chosen on held-out calibration data; 1 and 15 were both worse
TYPICAL_ERROR = 0.1  # the share of variance that a refit leaves, for where it isn't known yet


def cholesky(matrix: Tensor, ridge: float) -> Tensor:
    """The factor of `matrix + ridge * I`, with more ridge if rounding has made that singular."""
    while True:
        damped = matrix.clone()
        damped.diagonal(dim1=-2, dim2=-1).add_(ridge)
        factor: Tensor
        factor, failed = torch.linalg.cholesky_ex(damped)
        if not failed.any() or not math.isfinite(ridge):
            return factor
        ridge *= 10


def damped_inverse(matrix: Tensor, ridge: float) -> Tensor:
    return torch.cholesky_inverse(cholesky(matrix, ridge))


@dataclass
class Problem:
    """Minimise `|Y - X W'|^2 / samples + ridge * |W - W0|^2`, with inputs scaled to unit variance.

    The ridge pulls toward the present weights, so that what the data says nothing about stays as
    it is. If the layer has a bias, or a BatchNorm that can stand in for one, both sides are
    centred.

    Attributes:
        gram: `X'X / samples`.
        cross: `Y'X / samples`.
        weight: `W0`, for the scaled inputs.
        variance: Of each output's targets.
        importance: How much an error in each output matters, to be squared.
        rectified: Some of the samples themselves, if a ReLU follows.
    """

    wrapper: Wrapper
    gram: Tensor
    cross: Tensor
    weight: Tensor
    variance: Tensor
    importance: Tensor
    samples: int
    scale: Tensor
    means: tuple[Tensor, Tensor]
    offset: tuple[TensorRef, int] | None
    rectified: Samples

    def ridge(self, error: float, inputs: int) -> float:
        """More ridge, the fewer samples there are for each input and the worse the fit is."""
        crowding = inputs / self.samples
        # With too few samples any fit is perfect, and its error says nothing.
        noise = error / (1 - crowding) if crowding < 0.5 else max(2 * error, TYPICAL_ERROR)
        return _FLOOR + _CAUTION * crowding * noise

    def error(self, weight: Tensor) -> float:
        """The share of the targets' variance that these weights leave unexplained."""
        left = self.variance + (weight * (weight @ self.gram - 2 * self.cross)).sum(2)
        squares = self.importance.square()
        share = (left * squares).sum() / (self.variance * squares).sum().clamp(min=1e-30)
        return float(share.clamp(0, 1))

    def on_columns(self, keep: Tensor, ridge: float) -> Tensor:
        """The solution that uses only some inputs, `[groups, inputs]`, in closed form."""
        if len(keep) == 1:
            columns = keep[0].nonzero().flatten()
            factor = cholesky(self.gram[:, columns][:, :, columns], ridge)
            right = (self.cross + ridge * self.weight)[..., columns]
            solution = torch.cholesky_solve(right.mT, factor).mT
            return torch.zeros_like(self.weight).index_copy_(2, columns, solution)
        factor = cholesky(self.gram * keep[:, None] * keep[:, :, None], ridge)
        right = (self.cross + ridge * self.weight) * keep[:, None]
        return torch.cholesky_solve(right.mT, factor).mT

    def on_mask(self, mask: Tensor, ridge: float, start: Tensor, steps: int) -> Tensor:
        """The solution in which each output uses its own inputs, by conjugate gradients."""

        def apply(weight: Tensor) -> Tensor:
            return (weight @ self.gram).add_(weight, alpha=ridge).mul_(mask)

        def dot(first: Tensor, second: Tensor) -> Tensor:
            return (first * second).sum(2, keepdim=True)

        mask, tiny = mask.to(start), torch.finfo(start.dtype).tiny
        weight, right = start * mask, (self.cross + ridge * self.weight) * mask
        direction = residual = right - apply(weight)
        size, settled = dot(residual, residual), 1e-12 * dot(right, right)
        for _ in range(steps):
            if (size <= settled).all():
                break
            image = apply(direction)
            curvature = dot(direction, image)
            step = torch.where((size > settled) & (curvature > tiny), size / curvature, 0)
            weight, residual = weight + step * direction, residual - step * image
            previous, size = size, dot(residual, residual)
            direction = residual + size / previous.clamp(min=tiny) * direction
        return weight

    def write(self, weight: Tensor, plan: Plan) -> None:
        """Put a solution into a plan, with the bias that goes with it."""
        weight = weight / self.scale[:, None]
        plan.values[self.wrapper.ref] = stored(self.wrapper, weight)
        if self.offset is not None:
            (ref, sign), (inputs, targets) = self.offset, self.means
            shift = (targets - (weight @ inputs[..., None])[..., 0]).flatten()
            plan.values[ref] = (full_tensor(ref.tensor.detach()) + sign * shift).to(
                ref.tensor.dtype
            )


def pose(wrapper: Wrapper) -> Problem:
    """The problem of a layer whose `Regression` statistic is called `regression`."""
    sums = finite_sums(wrapper, "regression")
    assert isinstance(sums, Regression)
    offset = _offset(wrapper, sums.site.running_mean)
    samples = int(sums["samples"])
    gram, cross, variance = (sums[name] / samples for name in ("gram", "cross", "squares"))
    inputs, targets = sums["inputs"], sums["targets"]
    if samples < gram.shape[1]:
        warn(
            f"{wrapper.label!r} has {gram.shape[1]} inputs, and calibration gave it only {samples} "
            "samples; its refit will be cautious, and more data would help"
        )
    squares = gram.diagonal(dim1=1, dim2=2) + inputs.square()
    if offset is None:
        gram.baddbmm_(inputs[..., None], inputs[:, None])
        cross.baddbmm_(targets[..., None], inputs[:, None])
        variance = variance + targets.square()
    # A constant or dead input gets a small scale, and so is the first to be cut.
    spread = gram.diagonal(dim1=1, dim2=2) + 1e-3 * squares + 1e-8 * squares.mean()
    scale = torch.where(spread > 1e-30, spread, 1).sqrt()
    gram.div_(scale[:, None]).div_(scale[..., None])
    weight = matrices(wrapper, wrapper.weight).to(gram) * scale[:, None]
    gain = sums.site.gain
    importance = (
        torch.ones_like(variance) if gain is None else gain.abs().to(gram).view(variance.shape)
    )
    return Problem(
        wrapper,
        gram,
        cross / scale[:, None],
        weight,
        variance,
        importance,
        samples,
        scale,
        (inputs, targets),
        offset,
        sums.samples,
    )


def _offset(wrapper: Wrapper, mean: TensorRef | None) -> tuple[TensorRef, int] | None:
    """What can take a constant change of the layer's outputs, and with which sign."""
    if wrapper.bias_ref is not None:
        return None if is_tied(wrapper.bias_ref) else (wrapper.bias_ref, 1)
    return None if mean is None else (mean, -1)
