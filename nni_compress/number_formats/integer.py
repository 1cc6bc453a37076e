"""What the formats of plain integers share."""

from __future__ import annotations

import torch
from torch import Tensor

from nni_compress.number_formats.base import Format

_TINY = torch.finfo(torch.float32).tiny


class SymmetricInteger(Format):
    """A weight is its code times its group's scale. The parameters are those scales."""

    def fit(self, weight: Tensor, importance: Tensor | None = None) -> Tensor:
        """Return the smallest scales at which every weight is within half a step of a code."""
        return self.storable(self.grouped(weight).abs().amax(2) / ((self.high - self.low) / 2))

    def affine(self, parameters: Tensor) -> tuple[Tensor, None]:
        return parameters, None

    def storable(self, scales: Tensor) -> Tensor:
        """Return scales as they are stored: never zero, and for groups with bfloat16's digits."""
        if self.group_size is None:
            return scales.clamp(min=_TINY)
        return scales.where(scales.abs() > _TINY, _TINY).bfloat16().float()

    def pack_parameters(self, parameters: Tensor) -> Tensor:
        short = parameters.bfloat16()
        return short if self.group_size and short.float().equal(parameters) else parameters
