"""What a layer's activations look like, and the error of rounding them to bytes.

The samples of each batch are divided into two halves. What is fitted on one, such as a range or
smoothing, can then be judged on the other.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from nni_compress.calibration.statistic import Source, Statistic, StatisticKinds, finite_statistic
from nni_compress.layers.weight import LayerWeight
from nni_compress.quantized.activations import range_of, rounded
from nni_compress.quantizers.targets import Target

_VALUES = 1 << 17  # about how many of a layer's inputs are kept for each half, in whole rows
_MANY = 32  # outputs or samples, from which their mean is worth taking out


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
    """The extremes and the sum of each input channel in one half, and a random sample of its rows.

    `peaks` sums the fourth powers of rows of unit length, to show how often a channel stands out.
    Each row gets a random key, and the rows with the lowest keys are kept.
    """

    observes = "inputs"

    def __init__(self, wrapper: LayerWeight, half: int) -> None:
        super().__init__(wrapper)
        self._half = half

    def update(self, value: Tensor) -> None:
        # The values decide which part is which, so that batches of one row fill both halves.
        seed = len(value) + int(value[:1].sum().nan_to_num().float().view(torch.int32).abs())
        value = value.tensor_split(2)[self._half ^ (seed.bit_count() % 2)]
        if not len(value):
            return
        # Layers that read the same tensor draw the same rows, and so get the same range.
        keys = torch.rand(len(value), generator=torch.Generator().manual_seed(seed))
        self._widen(value.amin(0), value.amax(0))
        peaks = F.normalize(value).square_().square_().sum(0)
        self.add(total=value.sum(0), peaks=peaks, samples=len(value))
        self._keep(value, keys.to(value.device))

    def merge(self, other: Statistic) -> None:
        if other.sums:
            super().merge(other)
            self.add(**{name: other[name] for name in ("total", "peaks", "samples")})
            self._keep(other["rows"], other["keys"])

    def _keep(self, rows: Tensor, keys: Tensor) -> None:
        if "rows" in self.sums:
            rows, keys = torch.cat([self["rows"], rows]), torch.cat([self["keys"], keys])
        count = min(len(keys), max(48, _VALUES // rows.shape[1]))
        self.sums["keys"], chosen = keys.topk(count, largest=False)
        self.sums["rows"] = rows[chosen]


_HALVES = {"first": partial(InputSample, half=0), "second": partial(InputSample, half=1)}
STATISTICS: StatisticKinds = {**_HALVES, "outputs": Extremes}


def halves_of(layer: LayerWeight) -> list[Statistic]:
    """Return the samples of a layer's inputs: two, unless it saw no row or only one."""
    names = [name for name in _HALVES if name in layer.statistics and layer.statistics[name].sums]
    return [finite_statistic(layer, name) for name in names]


class Inputs:
    """A sample of one layer's inputs, on which ways to round them are compared.

    Errors are estimated as if the channels were uncorrelated: an error in a channel counts by the
    squared weights that read it. What all samples share is no signal. Nor is what many outputs
    share, as with the logits of a language model, whose mean is far larger than their differences.

    Args:
        readers: All the linear layers that read this input, if they are to be judged as one.
    """

    def __init__(
        self, target: Target, samples: list[Statistic], readers: Sequence[Target] = ()
    ) -> None:
        self._target, layer = target, target.layer
        weight = torch.cat([each.layer.weight for each in readers]) if readers else layer.weight
        weight = layer.as_matrices(weight.float()).unflatten(2, (layer.shape[1], -1))
        spread = weight - weight.mean(1, keepdim=True) if weight.shape[1] > _MANY else weight
        self._gains = spread.square().sum((1, 3)).flatten()
        self._weight, self._is_convolution = weight[0, :, :, 0], len(layer.shape) > 2
        self._rows = torch.cat([each["rows"].float() for each in samples])
        self._low = torch.stack([each["low"].float() for each in samples]).amin(0)
        self._high = torch.stack([each["high"].float() for each in samples]).amax(0)
        self._peaks = torch.stack([each["peaks"].float() for each in samples]).sum(0) ** 0.25
        if target.is_stacked:  # the experts' rows lie side by side, filled up with zeros
            rows = self._rows.view(-1, layer.shape[1])
            self._rows, self._gains = rows[rows.any(1)], self._gains.view(layer.groups, -1).mean(0)
            self._low, self._high = self._low.min(), self._high.max()

    def static_range(self, smoothing: Tensor | None, room: float = 1) -> Tensor:
        """Return the range that holds `room` times all that was seen."""
        scale = room if smoothing is None else room * smoothing
        low, high = (self._low * scale).min(), (self._high * scale).max()
        high = high.clamp(max=self._target.most_input) if smoothing is None else high
        return range_of(low, high, is_symmetric=self._target.mode.is_symmetric)

    def error(self, smoothing: Tensor | None, static_range: Tensor | None) -> float:
        """Return the noise as a share of the signal. Without a range, rounding is dynamic."""
        rows = self._rows if smoothing is None else self._rows * smoothing
        if static_range is not None:
            values = rounded(rows, static_range)
        elif self._is_convolution:  # a row is one position, and an image has nearly the whole range
            values = rounded(rows, self.static_range(smoothing))
        else:
            values = self._target.dynamically_rounded(rows, 1)
        gains = self._gains if smoothing is None else self._gains / smoothing.square()
        return self._share((values - rows).square() @ gains)

    def weight_error(self, smoothing: Tensor | None) -> float:
        """Return the same share for rounding a linear layer's weights to 8 bits."""
        scale = 1 if smoothing is None else smoothing
        steps = (self._weight / scale).abs().amax(1) / 127
        return self._share((self._rows * scale).square().sum(1) * steps.square().sum() / 12)

    def smoothing(self, strength: float) -> Tensor:
        """Return the factors of SmoothQuant (Xiao et al., 2023), for a linear layer."""
        peaks = [self._high.maximum(-self._low), self._weight.abs().amax(0)]
        # A channel that happened to be quiet in the calibration data isn't amplified.
        inputs, weights = (each.clamp(min=each.median().clamp(min=1e-20)) for each in peaks)
        smoothing = weights ** (1 - strength) / inputs**strength
        return smoothing / smoothing.median()

    def token_smoothing(self, strength: float) -> Tensor:
        """Return powers of two, which can be folded without rounding, for a range for each token.

        What counts there is how often a channel sets a token's range, and not its largest value.
        """
        inputs, weights = (
            each.clamp(min=each.median().clamp(min=1e-20) / 2)
            for each in (self._peaks, self._weight.norm(dim=0))
        )
        smoothing = weights ** (1 - strength) / inputs**strength
        return (smoothing / smoothing.median()).log2().round().exp2()

    def _share(self, noise: Tensor) -> float:
        """Average over the rows, so that a few huge tokens don't hide the others' error."""
        return 0.0 if self._signal is None else float((noise / self._signal).mean())

    @cached_property
    def _signal(self) -> Tensor | None:
        rows = self._rows - self._rows.median(0)[0] if len(self._rows) > _MANY else self._rows
        signal = rows.square() @ self._gains
        return signal.clamp(min=signal[signal > 0].median()) if signal.any() else None
