"""A masker that keeps only a band of weights around the diagonal."""

from __future__ import annotations

from typing import Any, ClassVar

import torch

from nni_compress.config import values
from nni_compress.layers.layout import Kind
from nni_compress.maskers.base import WeightMasker
from nni_compress.maskers.planner import Planner
from nni_compress.maskers.registry import register_masker
from nni_compress.maskers.wrapper import Wrapper


def _width(value: Any) -> int:
    if type(value) is int and (value <= 0 or value % 2):
        return value
    raise values.expected("an odd whole number, since the band is centred on the diagonal")


class _BandPlanner(Planner):
    default_kinds: ClassVar = {Kind.FILTERS}
    takes_sparsity = False

    def misfit(self, wrapper: Wrapper) -> str | None:
        shape, width = wrapper.shape, wrapper.config["nearliness"]
        if len(shape) < 2:
            return "is no matrix"
        if width // 2 >= min(shape[:2]):
            return f"is {shape[0]} x {shape[1]}, too small for a 'nearliness' of {width}"
        return None


@register_masker("nearly_diagonal")
class NearlyDiagonalMasker(WeightMasker):
    """Keeps the `nearliness` diagonals nearest to the main one; 0 or less keeps nothing."""

    config_keys: ClassVar = {"nearliness": values.Value(_width)}
    nearliness = 1
    planner_class = _BandPlanner

    def calc_mask(
        self, sparsity: float, wrapper: Wrapper, wrapper_idx: int | None = None
    ) -> dict[str, Any]:
        shape = wrapper.shape
        distance = (torch.arange(shape[0])[:, None] - torch.arange(shape[1])).abs()
        band = 2 * distance < wrapper.config["nearliness"]
        band = band.view(*shape[:2], *[1] * (len(shape) - 2)).expand(shape)
        return {"weight_mask": wrapper.as_stored(band)}
