"""What a layer's activations look like, and the error of rounding them to bytes."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from nni_compress.calibration.statistic import Source, Statistic
from nni_compress.kernels.integer.activations import own_ranges, range_of, rounded
from nni_compress.layers.weight import LayerWeight

_VALUES = 1 << 18  # about how many of a layer's inputs are kept, in whole rows
_MANY = 32  # outputs or samples, from which their mean is worth taking out
_CLIPPINGS = (1, 0.85, 0.7, 0.55, 0.4)  # the shares of the observed range that are tried


class Extremes(Statistic):
    """The least and the greatest of a layer's outputs."""

    observes: ClassVar[Source] = "outputs"

    def update(self, value: Tensor) -> None:
        self._widen(*value.aminmax())

    def merge(self, other: Statistic) -> None:
        self._widen(other["low"], other["high"])

    def _widen(self, low: Tensor, high: Tensor) -> None:
        self.sums["low"] = low.minimum(self.sums.get("low", low))
        self.sums["high"] = high.maximum(self.sums.get("high", high))


class InputSample(Extremes):
    """The extremes and the sum of each input channel, and a random sample of the rows.

    Each row gets a random key, and the rows with the lowest keys are kept.
    """

    observes = "inputs"

    def update(self, value: Tensor) -> None:
        if not len(value):
            return
        # Layers that read the same tensor draw the same rows, and so get the same range.
        seed = len(value) + int(value[0].sum().nan_to_num().float().view(torch.int32).abs())
        keys = torch.rand(len(value), generator=torch.Generator().manual_seed(seed))
        self._widen(value.amin(0), value.amax(0))
        self.add(total=value.sum(0), samples=len(value))
        self._keep(value, keys.to(value.device))

    def merge(self, other: Statistic) -> None:
        if other.sums:
            super().merge(other)
            self.add(total=other["total"], samples=other["samples"])
            self._keep(other["rows"], other["keys"])

    def _keep(self, rows: Tensor, keys: Tensor) -> None:
        if "rows" in self.sums:
            rows, keys = torch.cat([self["rows"], rows]), torch.cat([self["keys"], keys])
        count = min(len(keys), max(64, _VALUES // rows.shape[1]))
        self.sums["keys"], chosen = keys.topk(count, largest=False)
        self.sums["rows"] = rows[chosen]


class Inputs:
    """A sample of one layer's inputs, on which ways to round them are compared.

    Errors are estimated as if the channels were uncorrelated: an error in a channel counts by the
    squared weights that read it. What all samples share is no signal. Nor is what many outputs
    share, as with the logits of a language model, whose mean is far larger than their differences.
    """

    def __init__(self, layer: LayerWeight, sample: Statistic, *, is_stacked: bool) -> None:
        weight = layer.as_matrices(layer.weight.float()).unflatten(2, (layer.shape[1], -1))
        spread = weight - weight.mean(1, keepdim=True) if weight.shape[1] > _MANY else weight
        self._gains = spread.square().sum((1, 3)).flatten()
        self._weight = weight[0, :, :, 0]
        self._rows, self._low, self._high = (sample[key].float() for key in ("rows", "low", "high"))
        if is_stacked:  # the experts' rows lie side by side, filled up with zeros
            rows = self._rows.view(-1, layer.shape[1])
            self._rows, self._gains = rows[rows.any(1)], self._gains.view(layer.groups, -1).mean(0)
            self._low, self._high = self._low.min(), self._high.max()

    def static_range(self, factors: Tensor | None) -> Tensor:
        """Return the range, clipped or not, that rounds the sample best."""
        scale = 1 if factors is None else factors
        rows, low, high = self._rows * scale, (self._low * scale).min(), (self._high * scale).max()
        ranges = [range_of(low * share, high * share) for share in _CLIPPINGS]
        return min(ranges, key=lambda each: float((rounded(rows, each) - rows).square().sum()))

    def error(self, factors: Tensor | None, static_range: Tensor | None) -> float:
        """Return the noise as a share of the signal. Without a range, rounding is dynamic."""
        rows = self._rows if factors is None else self._rows * factors
        ranges = own_ranges(rows, 1) if static_range is None else static_range
        gains = self._gains if factors is None else self._gains / factors.square()
        return self._share((rounded(rows, ranges) - rows).square() @ gains)

    def weight_error(self, factors: Tensor | None) -> float:
        """Return the same share for rounding a linear layer's weights to 8 bits."""
        scale = 1 if factors is None else factors
        steps = (self._weight / scale).abs().amax(1) / 127
        return self._share((self._rows * scale).square().sum(1) * steps.square().sum() / 12)

    def balancing_factors(self, strength: float) -> Tensor:
        """Return the factors of SmoothQuant (Xiao et al., 2023), for a linear layer."""
        peaks = [self._high.maximum(-self._low), self._weight.abs().amax(0)]
        # A channel that happened to be quiet in the calibration data isn't amplified.
        inputs, weights = (each.clamp(min=each.median().clamp(min=1e-20)) for each in peaks)
        factors = weights ** (1 - strength) / inputs**strength
        return factors / factors.median()

    def _share(self, noise: Tensor) -> float:
        """Average over the rows, so that a few huge tokens don't hide the others' error."""
        rows = self._rows - self._rows.mean(0) if len(self._rows) > _MANY else self._rows
        signal = rows.square() @ self._gains
        if not signal.any():
            return 0.0
        return float((noise / signal.clamp(min=signal[signal > 0].median())).mean())
