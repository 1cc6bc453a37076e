"""The constraint of a runtime that refuses a negative scale for a group of four-bit weights."""

from __future__ import annotations

from torch import Tensor

from nni_compress.number_formats.base import Format
from nni_compress.number_formats.int4 import Int4


class PositiveScales:
    def fit(self, format: Format, weight: Tensor, importance: Tensor | None) -> Tensor:
        scales = format.fit(weight)
        return format.clipped(weight, scales, importance) if isinstance(format, Int4) else scales

    def enforced(self, codes: Tensor) -> Tensor:
        return codes
