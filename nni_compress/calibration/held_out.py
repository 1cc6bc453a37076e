"""Keeping a layer's first samples out of its sums, to judge a fit on samples that it hasn't seen.

They are the first and not a random choice, because the tokens of one text or the positions of one
image are alike. A fit that has memorised some of them would look good on the others.
"""

from __future__ import annotations

import copy
from abc import abstractmethod
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from nni_compress.calibration.statistic import Statistic

Rows = dict[str, Tensor]  # `patches`, and whatever else is known of each
_Self = TypeVar("_Self", bound="HoldingOut")

_PREFIX = "held_"  # of the names under which the rows are stored in pruners' states
_SHARE, _MOST_ROWS, _MOST_ELEMENTS = 8, 512, 1 << 24  # one sample in eight, up to these limits


class HoldingOut(Statistic):
    """Sums over a layer's patches. Read them through `split`, which settles what is held out."""

    observes = "patches"

    @abstractmethod
    def absorb(self, rows: Rows) -> None:
        """Add rows to the sums."""

    def combine(self, sums: dict[str, Tensor]) -> None:
        """Add another instance's sums to these."""
        self.add(**sums)

    def take(self, rows: Rows) -> None:
        """Hold as many of the rows as there is room for, and absorb the others."""
        held, patches = _held(self), rows["patches"]
        room = min(_MOST_ROWS, -(-_MOST_ELEMENTS // patches.shape[1])) - _count(held)
        if room > 0:
            for name, each in rows.items():
                earlier = held[name].to(each) if held else each[:0]
                self.sums[_PREFIX + name] = torch.cat([earlier, each[:room]])
        if room < len(patches):
            self.absorb({name: each[room:] for name, each in rows.items()})

    def merge(self, other: Statistic) -> None:
        if held := _held(other):
            self.take(held)
        if sums := _absorbed(other):
            self.combine(sums)

    def split(self: _Self) -> tuple[_Self, Rows]:
        """Return a statistic of the samples to fit on, and the rows to judge the fit on."""
        held, fitted = _held(self) or self._no_rows(), copy.copy(self)
        fitted.sums = _absorbed(self)
        total = int(self.sums.get("samples", 0)) + _count(held)
        count = min(-(-total // _SHARE), total - 1)
        if count < _count(held):
            fitted.absorb({name: each[count:] for name, each in held.items()})
        if not count:  # a single sample is fitted, and a row of zeros shows no gain
            return fitted, {name: torch.zeros_like(each) for name, each in held.items()}
        return fitted, {name: each[:count] for name, each in held.items()}

    def _no_rows(self) -> Rows:
        """Stand in for the rows of a state that was stored before any were held."""
        layer, like = self.wrapper, self["gram"]
        widths = layer.groups * layer.shape[1:].numel(), layer.shape[0], 1
        names = "patches", "targets", "weights"
        return {name: like.new_zeros(0, width) for name, width in zip(names, widths, strict=True)}


def _held(statistic: Statistic) -> Rows:
    return {k.removeprefix(_PREFIX): v for k, v in statistic.sums.items() if k.startswith(_PREFIX)}


def _absorbed(statistic: Statistic) -> dict[str, Tensor]:
    return {name: each for name, each in statistic.sums.items() if not name.startswith(_PREFIX)}


def _count(rows: Rows) -> int:
    return len(rows.get("patches", ()))


@dataclass(frozen=True)
class HeldOut:
    """Samples on which two fits of a layer are compared. Each group of the layer is judged alone.

    Attributes:
        patches: `[groups, samples, inputs]`.
        targets: `[groups, samples, outputs]`, which don't include the layer's bias.
        weights: What each error is multiplied by, in a shape that broadcasts over the targets.
    """

    patches: Tensor
    targets: Tensor
    weights: Tensor

    def errors(self, weight: Tensor, shift: Tensor | None = None) -> Tensor:
        """Return the errors of a weight of `[groups, outputs, inputs]`, whose bias has a shift."""
        outputs = self.patches @ weight.to(self.patches).mT
        return (outputs + (0 if shift is None else shift[:, None]) - self.targets) * self.weights


def gains(errors: Tensor, plain_errors: Tensor) -> Tensor:
    """Tell for each group whether its errors are smaller than the plain method's."""
    return errors.square().sum((1, 2)) < plain_errors.square().sum((1, 2))


def trusted_share(errors: Tensor, plain_errors: Tensor) -> Tensor:
    """Return how far each group should go from the plain weights to the refitted ones.

    That is the whole way if it gains. Otherwise it is the share with the least error, which is 0 if
    the refit points the wrong way, or if no sample shows its effect.
    """
    if not errors.shape[1]:  # the statistics were stored before any samples were held out
        return errors.new_ones(len(errors))
    change = errors - plain_errors
    best = -(change * plain_errors).sum((1, 2)) / change.square().sum((1, 2))
    return torch.where(gains(errors, plain_errors), 1, best.nan_to_num(0, 0, 0).clamp(0, 1))
