"""The values that one layer's weights may take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from nni_compress.number_formats.base import Format


class Constraint(Protocol):
    """What a runtime asks of a layer's codes, beyond their format."""

    def fit(self, format: Format, weight: Tensor, importance: Tensor | None) -> Tensor:
        """Like `Format.fit`, but return parameters with which the codes can obey."""

    def enforced(self, codes: Tensor) -> Tensor:
        """Return the nearest codes that obey."""


@dataclass(frozen=True)
class Grid:
    """A number format as it applies to one layer. `docs/writing-a-rounder.md` has its members.

    Weights are `[outputs, inputs]`. `scales` are the format's parameters, which for plain integers
    are `[outputs, groups]`.

    Attributes:
        smoothing: For each input, a further factor of its weights, which takes in its outliers.
    """

    format: Format
    smoothing: Tensor | None = None
    constraint: Constraint | None = None

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def low(self) -> int:
        return self.format.low

    @property
    def high(self) -> int:
        return self.format.high

    @property
    def group_size(self) -> int | None:
        return self.format.group_size

    def scales(self, weight: Tensor, importance: Tensor | None = None) -> Tensor:
        """Return the format's parameters for a weight.

        Args:
            importance: The cost of a squared error in the weights of each input, with one set of
                inputs for each group of a convolution.
        """
        if importance is not None:
            importance = importance.reshape(-1, weight.shape[1])
            importance = self._smoothed(self._smoothed(importance))  # errors are squared
            importance = importance.repeat_interleave(len(weight) // len(importance), 0)
        if self.constraint is not None:
            return self.constraint.fit(self.format, self._unsmoothed(weight), importance)
        return self.format.fit(self._unsmoothed(weight), importance)

    def steps(self, scales: Tensor) -> Tensor:
        """Return what each level is multiplied by, in a shape that broadcasts over the weight."""
        return self._for_each_input(self.format.affine(scales)[0])

    def offsets(self, scales: Tensor) -> Tensor:
        """Return what is then added, in such a shape too."""
        _, offsets = self.format.affine(scales)
        return (
            scales.new_zeros(len(scales), 1) if offsets is None else self._for_each_input(offsets)
        )

    def nearest(self, weight: Tensor, scales: Tensor) -> Tensor:
        """Return the code that comes closest to each weight."""
        return self.format.encode(self._unsmoothed(weight), scales)

    def values(self, codes: Tensor, scales: Tensor) -> Tensor:
        """Return the weights that codes stand for."""
        return self._smoothed(self.format.decode(codes, scales))

    def legal(self, codes: Tensor, scales: Tensor, weight: Tensor) -> Tensor:
        """Return codes within all limits, and as near to zero as can be wherever the weight is."""
        codes = codes.round().clamp_(self.low, self.high)
        if not weight.all():
            codes = codes.where(weight != 0, self.nearest(torch.zeros_like(weight), scales))
        return codes if self.constraint is None else self.constraint.enforced(codes)

    def _for_each_input(self, groups: Tensor) -> Tensor:
        size = self.group_size
        return self._smoothed(groups if size is None else groups.repeat_interleave(size, 1))

    def _smoothed(self, matrix: Tensor) -> Tensor:
        return matrix if self.smoothing is None else matrix * self.smoothing

    def _unsmoothed(self, matrix: Tensor) -> Tensor:
        return matrix if self.smoothing is None else matrix / self.smoothing
