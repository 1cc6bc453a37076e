"""A layer's statistics, turned into the least-squares problem that the solvers work on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from nni_compress.calibration.regression import CarefulRegression, Regression, Samples
from nni_compress.calibration.statistic import finite_statistic
from nni_compress.errors import warn
from nni_compress.execution.sharding import full_tensor
from nni_compress.execution.tensors import TensorRef
from nni_compress.layers.weight import LayerWeight

STATISTICS = {"regression": Regression}  # what `build_problem` needs to have been collected
CAREFUL_STATISTICS = {"regression": CarefulRegression}  # the same, for a layer that loses much
TYPICAL_ERROR = 0.1  # the share of variance that a refit leaves, assumed until it is known
MIN_RIDGE = 1e-5  # about what float32 sums can resolve
_RIDGE_FACTOR = 5.0  # chosen on held-out calibration data, where 1 and 15 were both worse


@dataclass(frozen=True)
class Intercept:
    """A tensor that can shift a layer's outputs: its bias, or the next BatchNorm's running mean.

    Attributes:
        sign: 1 for a bias, which is added, and -1 for a running mean, which is subtracted.
    """

    ref: TensorRef
    sign: int


@dataclass(frozen=True)
class LayerProblem:
    """The problem of minimising `|Y - X W'|^2 / samples + ridge * |W - W0|^2` over `W`.

    The ridge pulls towards the present weights `W0`, so that whatever the data says nothing about
    stays as it is. The columns of `X` are scaled to unit variance, and `W` is scaled inversely. If
    there is an intercept, `X` and `Y` are also centred. The first dimension of each tensor runs
    over the layer's groups.

    Attributes:
        hessian: `X'X / samples`.
        cross: `Y'X / samples`.
        prior: `W0`.
        variance: The variance of each column of `Y`.
        importance: The factor by which the next norm multiplies an error in each output.
        signs: The sign of that factor.
        scale: What each column of `X` was divided by.
        rectified: Some of the rows of `X` and `Y`, unscaled, if a ReLU follows the layer.
        fold: What some whole batches add to `hessian` and to `cross`, if that is known.
    """

    layer: LayerWeight
    hessian: Tensor
    cross: Tensor
    prior: Tensor
    variance: Tensor
    importance: Tensor
    signs: Tensor
    samples: int
    scale: Tensor
    input_mean: Tensor
    target_mean: Tensor
    intercept: Intercept | None
    rectified: list[Samples]
    fold: tuple[Tensor, Tensor] | None = None

    @property
    def inputs(self) -> int:
        """The number of columns of `X`."""
        return self.hessian.shape[1]

    def ridge(self, error: float, inputs: int) -> float:
        """Return the ridge for a fit with this `error` that uses this many inputs.

        It grows with the error, and with the number of inputs for each sample.
        """
        crowding = inputs / self.samples
        # With too few samples any fit is perfect, so its error says nothing about the noise.
        noise = error / (1 - crowding) if crowding < 0.5 else max(2 * error, TYPICAL_ERROR)
        return MIN_RIDGE + _RIDGE_FACTOR * crowding * noise

    def error(self, weight: Tensor) -> float:
        """Return the share of the targets' variance that a solution leaves unexplained."""
        left = self.variance + (weight * (weight @ self.hessian - 2 * self.cross)).sum(2)
        squares = self.importance.square()
        share = (left * squares).sum() / (self.variance * squares).sum().clamp(min=1e-30)
        return float(share.clamp(0, 1))

    def new_values(self, weight: Tensor, shift: Tensor | float = 0) -> dict[TensorRef, Tensor]:
        """Return the values that a solution gives to the layer's weight and to its intercept.

        Args:
            shift: A constant for each output, on top of the one that makes the means match.
        """
        weight = weight / self.scale[:, None]
        values = {self.layer.ref: self.layer.as_parameter(weight)}
        if self.intercept is not None:
            old = full_tensor(self.intercept.ref.tensor.detach())
            change = self.target_mean + shift - (weight @ self.input_mean[..., None])[..., 0]
            values[self.intercept.ref] = (old + self.intercept.sign * change.flatten()).to(
                old.dtype
            )
        return values


def build_problem(layer: LayerWeight, *, warns: bool = True) -> LayerProblem:
    """Return the problem of a layer for which `STATISTICS` have been collected.

    Args:
        warns: Whether to warn if there are fewer samples than inputs.
    """
    sums = finite_statistic(layer, "regression")
    assert isinstance(sums, Regression)
    intercept = _find_intercept(layer, sums.site.running_mean)
    samples = int(sums["samples"])
    hessian, cross, variance = (sums[name] / samples for name in ("gram", "cross", "squares"))
    input_mean, target_mean = sums["inputs"], sums["targets"]
    if warns and samples < hessian.shape[1]:
        warn(
            f"{layer.label!r} has {hessian.shape[1]} inputs, and calibration gave it only "
            f"{samples} samples; its refit will be cautious, and more data would help"
        )
    mean_squares = hessian.diagonal(dim1=1, dim2=2) + input_mean.square()
    if intercept is None:  # the weights must then fit the means too, so we undo the centring
        hessian.baddbmm_(input_mean[..., None], input_mean[:, None])
        cross.baddbmm_(target_mean[..., None], input_mean[:, None])
        variance = variance + target_mean.square()

    # An input that is constant or always zero gets a small scale, and so is the first to be cut.
    spread = hessian.diagonal(dim1=1, dim2=2) + 1e-3 * mean_squares + 1e-8 * mean_squares.mean()
    scale = torch.where(spread > 1e-30, spread, 1).sqrt()
    gain = torch.ones_like(variance) if sums.site.gain is None else sums.site.gain
    fold = None
    if isinstance(sums, CarefulRegression) and sums.fold and sums.fold["samples"] < samples:
        means = (0, 0) if intercept is None else (input_mean, target_mean)
        gram, product = _about(sums.fold, *means)
        fold = (
            gram.div_(samples * scale[:, None]).div_(scale[..., None]),
            product / (samples * scale[:, None]),
        )
    return LayerProblem(
        layer,
        hessian=hessian.div_(scale[:, None]).div_(scale[..., None]),
        cross=cross / scale[:, None],
        prior=layer.as_matrices(layer.weight).to(hessian) * scale[:, None],
        variance=variance,
        importance=gain.abs().to(hessian).view(variance.shape),
        signs=gain.sign().to(hessian).view(variance.shape),
        samples=samples,
        scale=scale,
        input_mean=input_mean,
        target_mean=target_mean,
        intercept=intercept,
        rectified=sums.samples,
        fold=fold,
    )


def _about(sums: Mapping[str, Tensor], x: Tensor | int, y: Tensor | int) -> tuple[Tensor, Tensor]:
    """Return `X'X` and `Y'X`, with these centres in place of the means."""
    dx, dy, count = sums["inputs"] - x, sums["targets"] - y, int(sums["samples"])
    return (
        sums["gram"].baddbmm(dx[..., None], dx[:, None], alpha=count),
        sums["cross"].baddbmm(dy[..., None], dx[:, None], alpha=count),
    )


def _find_intercept(layer: LayerWeight, running_mean: TensorRef | None) -> Intercept | None:
    if layer.bias_ref is not None:
        return None if layer.bias_ref.is_tied else Intercept(layer.bias_ref, 1)
    return None if running_mean is None else Intercept(running_mean, -1)
