"""The best range for each activation, and the noise that it leaves at the model's outputs.

`noise.py` explains the estimate. Here the squared gradients are summed in a histogram over the
values that they belong to, so one backward pass serves to judge any range.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nni_compress.calibration.data import Calibration
from nni_compress.execution.batches import device_of
from nni_compress.execution.watching import hooked
from nni_compress.quantized.activations import LARGEST_BYTE, range_of, rounded
from nni_compress.quantized.operations import Limits
from nni_compress.quantizers.in_bytes.graph import Activation, Site
from nni_compress.quantizers.noise import send_back

_SHIFT = 19  # a bin is a float's sign, exponent and first four digits
_BINS = 1 << (32 - _SHIFT)
_ENDS = 2 ** torch.arange(1, -4, -1 / 8)  # that are tried, as multiples of the extreme
# Clipping is judged as if values were so much larger, since new samples bring new extremes, and
# since its errors all have one sign and so add up.
_MARGIN = 1.25
_DEAD = 64  # the highest value is taken to be at least the lowest one's size over this
_NEGLIGIBLE = 5e-6  # so much more noise is worth a wider range


class Rounding(NamedTuple):
    """A range, and the squared relative error of the model's outputs that it alone would cause."""

    range: Tensor
    noise: float


@contextmanager
def at_sites(functions: Mapping[Site, Callable[[Tensor], Tensor]]) -> Iterator[None]:
    """Inside the block, the tensor at each site is replaced by what its function returns."""

    def before(site: Site, args: Any, kwargs: Any) -> Any:
        return ((functions[site](args[0]), *args[1:]), kwargs) if args else None

    def after(site: Site, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        return functions[site](output)

    inputs, outputs = ({s: s[0] for s in functions if s[1] == side} for side in ("input", "output"))
    with hooked(inputs, before), hooked(outputs, after=after):
        yield


class Histogram:
    """The extremes of an activation, and the squared gradients by the size of their values."""

    def __init__(self) -> None:
        self._low, self._high, self._weights = 0.0, 0.0, torch.zeros(_BINS)

    def tap(self, zero: Tensor, x: Tensor) -> Tensor:
        low, high = x.detach().aminmax()
        self._low, self._high = min(self._low, float(low)), max(self._high, float(high))
        if (tapped := x + zero).requires_grad:
            bins = (x.detach().float().view(torch.int32) >> _SHIFT).short() & (_BINS - 1)
            tapped.register_hook(partial(self._add, bins))
        return tapped

    def _add(self, bins: Tensor, gradient: Tensor) -> None:
        order = bins.dim_order()  # that of the memory, so that nothing is copied
        bins, squares = (each.permute(order).flatten() for each in (bins, gradient.float() ** 2))
        self._weights += bins.bincount(squares, _BINS).cpu()

    def best(self, limits: Limits, spread: float, *, is_symmetric: bool) -> Rounding:
        """Return the widest range of those with the least noise."""
        # A ReLU that never fired may yet, and XNNPACK refuses a step far below its layer's own.
        high = max(self._high, -self._low / _DEAD) or 1
        lows, highs = _ends(self._low, limits[0]), _ends(high, limits[1])
        lows, highs = torch.cartesian_prod(lows, highs).T[..., None]
        if is_symmetric:
            lows, highs = lows.minimum(-highs), highs.maximum(-lows)
        bins = self._weights.nonzero()[:, 0].int()
        middles = ((bins << _SHIFT) | (1 << (_SHIFT - 1))).view(torch.float32)
        far = (_MARGIN * middles).clamp(*limits)
        # What is smaller than a step, such as the zeros after a ReLU, has itself as its error.
        errors = ((highs - lows).square() / LARGEST_BYTE**2 / 12).minimum(middles.square())
        errors += (far - far.clamp(lows, highs)).square()
        noises = errors @ self._weights[bins] / spread
        best = ((highs - lows)[:, 0] * (noises <= noises.min() + _NEGLIGIBLE)).argmax()
        found = range_of(lows[best, 0], highs[best, 0], is_symmetric=is_symmetric)
        return Rounding(found if is_symmetric else _snapped(found, limits[0]), float(noises[best]))


def _ends(extreme: float, limit: float) -> Tensor:
    """Values beyond the limit have no gradient, which hides what clipping them further costs."""
    if abs(extreme) >= abs(limit):
        return torch.tensor([float(limit)])
    return (extreme * _ENDS).clamp(-abs(limit), abs(limit))


def _snapped(range_: Tensor, limit: float) -> Tensor:
    """Return a range that has a lower limit on a byte, so that a flat function is exact there."""
    scale, zero_point = range_
    if math.isinf(limit) or (steps := (-limit / scale).floor()) < 1:
        return range_
    return torch.stack([-limit / steps, steps.minimum(zero_point)])


def measure_roundings(
    model: nn.Module, activations: Sequence[Activation], data: Calibration, *, is_symmetric: bool
) -> dict[Activation, Rounding]:
    """Return the best rounding of each. One that no gradient reaches gets a wide range.

    A histogram takes errors to be independent. Those of a channel that is quiet or flat aren't, so
    the ranges from one half of the batches are then tried on the other.
    """
    zero, batches = torch.zeros((), requires_grad=True), list(data.batches)

    def through(tap: Callable[[Activation, Tensor], Tensor], some: Sequence[Any]) -> float:
        taps = {site: partial(tap, each) for each in activations for site in each.sites}
        return send_back(model, data, some, partial(at_sites, taps), zero) or math.inf

    histograms = {each: Histogram() for each in activations}
    spread = through(lambda each, x: histograms[each].tap(zero, x), batches[::2])
    best = {a: h.best(a.limits, spread, is_symmetric=is_symmetric) for a, h in histograms.items()}
    squares = dict.fromkeys(activations, 0.0)

    def note(activation: Activation, errors: Tensor, gradient: Tensor) -> None:
        by_sample = (errors * gradient).sum(list(range(1, errors.ndim)))
        squares[activation] += float(by_sample.square().sum())

    def try_range(activation: Activation, x: Tensor) -> Tensor:
        if (tapped := x + zero).requires_grad:
            felt = x.detach().clamp(*activation.limits)
            errors = rounded(felt, best[activation].range).sub_(felt)
            tapped.register_hook(partial(note, activation, errors))
        return tapped

    spread = through(try_range, batches[1::2] or batches)
    return {
        each: Rounding(range_.to(device_of(model)), max(noise, squares[each] / spread))
        for each, (range_, noise) in best.items()
    }
