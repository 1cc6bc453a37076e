"""A layer's statistics, turned into the least-squares problem that the solvers work on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from nni_compress.calibration.held_out import HeldOut, trusted_share
from nni_compress.calibration.regression import CarefulRegression, Regression, Samples, by_group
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
_QUIET = 0.03  # of the typical variance; a quieter input is taken to have this much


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
        held_out: Samples that are in none of the other attributes, scaled and centred alike.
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
    held_out: HeldOut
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

    def plain_shift(self, weight: Tensor) -> Tensor:
        """Return the `shift` with which `new_values` leaves the intercept as it is."""
        shift = (weight @ (self.input_mean / self.scale)[..., None])[..., 0] - self.target_mean
        return shift if self.intercept is not None else torch.zeros_like(shift)

    def validated(
        self, weight: Tensor, mask: Tensor, shift: Tensor | float = 0
    ) -> dict[TensorRef, Tensor]:
        """Return the `new_values` of a refit, as far as it beats masking alone on `held_out`."""
        plain = self.prior * mask
        plain_shift = self.plain_shift(plain)
        shift = torch.zeros_like(plain_shift) + shift
        errors = self.held_out.errors(weight, shift), self.held_out.errors(plain, plain_shift)
        share = trusted_share(*errors)[:, None]
        return self.new_values(plain.lerp(weight, share[..., None]), plain_shift.lerp(shift, share))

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
    collected = finite_statistic(layer, "regression")
    assert isinstance(collected, Regression)
    sums, held = collected.split()
    intercept = _find_intercept(layer, sums.site.running_mean)
    samples, held_rows = int(sums["samples"]), len(held["patches"])
    hessian, cross, variance = (sums[name] / samples for name in ("gram", "cross", "squares"))
    input_mean, target_mean = sums["inputs"], sums["targets"]
    if warns and samples + held_rows < hessian.shape[1]:
        warn(
            f"{layer.label!r} has {hessian.shape[1]} inputs, and calibration gave it only "
            f"{samples + held_rows} samples; its refit will be cautious, and more data would help"
        )
    mean_squares = hessian.diagonal(dim1=1, dim2=2) + input_mean.square()
    centres = input_mean, target_mean
    if intercept is None:  # the weights must then fit the means too, so we undo the centring
        hessian.baddbmm_(input_mean[..., None], input_mean[:, None])
        cross.baddbmm_(target_mean[..., None], input_mean[:, None])
        variance = variance + target_mean.square()
        centres = torch.zeros_like(input_mean), torch.zeros_like(target_mean)

    weight = layer.as_matrices(layer.weight).to(hessian)
    added = _missing_variance(hessian.diagonal(dim1=1, dim2=2), weight)
    hessian.diagonal(dim1=1, dim2=2).add_(added)
    cross.addcmul_(weight, added[:, None])
    variance = variance + (weight.square() @ added[..., None])[..., 0]

    # An input that is constant or always zero gets a small scale, and so is the first to be cut.
    spread = hessian.diagonal(dim1=1, dim2=2) + 1e-3 * mean_squares + 1e-8 * mean_squares.mean()
    scale = torch.where(spread > 1e-30, spread, 1).sqrt()
    gain = torch.ones_like(variance) if sums.site.gain is None else sums.site.gain
    gain = gain.to(hessian).flatten().expand(variance.numel()).reshape(variance.shape)
    fold = None
    if isinstance(sums, CarefulRegression) and sums.fold:
        gram, product = _about(sums.fold, *centres)
        fold = (
            gram.div_(samples * scale[:, None]).div_(scale[..., None]),
            product / (samples * scale[:, None]),
        )
    held_out = HeldOut(
        (by_group(layer, held["patches"]) - centres[0][:, None]) / scale[:, None],
        by_group(layer, held["targets"]) - centres[1][:, None],
        held["weights"].sqrt() * gain[:, None],
    )
    return LayerProblem(
        layer,
        hessian=hessian.div_(scale[:, None]).div_(scale[..., None]),
        cross=cross / scale[:, None],
        prior=weight * scale[:, None],
        variance=variance,
        importance=gain.abs(),
        signs=gain.sign(),
        samples=samples,
        scale=scale,
        input_mean=input_mean,
        target_mean=target_mean,
        intercept=intercept,
        held_out=held_out,
        rectified=_after(held_rows, sums.samples),
        fold=fold,
    )


def _missing_variance(variance: Tensor, weight: Tensor) -> Tensor:
    """Return what each input lacks of the least variance that we expect of it in other data.

    A neuron that is nearly silent in the calibration data may fire on the next sample. If it were
    taken at its word, it would get huge weights that cost nothing here, and ruin that sample. So it
    is given made-up samples, in which it varies alone and the layer answers as it does today.

    An input with large weights may just have a small unit, so it is quiet only if its effect is.
    """
    squares = weight.square().sum(1)
    by_effect = (variance * squares).mean(1, keepdim=True) / squares.clamp(min=1e-30)
    typical = by_effect.minimum(variance.mean(1, keepdim=True))
    return (_QUIET * typical - variance).clamp(min=0)


def _after(count: int, samples: list[Samples]) -> list[Samples]:
    """Return the samples without their first rows."""
    rest = []
    for each in samples:
        if count < len(each.patches):
            rest.append(Samples(*(rows[count:] for rows in each)))
        count = max(0, count - len(each.patches))
    return rest


def _about(sums: Mapping[str, Tensor], x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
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
