"""Network slimming."""

from __future__ import annotations

from typing import ClassVar

from torch import Tensor

from nni_compress.layers.layout import Kind
from nni_compress.maskers.base import StructuredWeightMasker
from nni_compress.maskers.planner import FilterPlanner
from nni_compress.maskers.registry import register_masker
from nni_compress.maskers.wrapper import Wrapper


class _ScalePlanner(FilterPlanner):
    default_kinds: ClassVar = {Kind.SCALE}
    normalizes = False

    def misfit(self, wrapper: Wrapper) -> str | None:
        return None if wrapper.layout.kind is Kind.SCALE else "is no BatchNorm's scale"


@register_masker("slim")
class SlimMasker(StructuredWeightMasker):
    """Keeps the channels with the largest BatchNorm scale, `|gamma|` (Liu et al., 2017).

    The config selects the BatchNorms themselves. Scales are compared across layers without being
    normalised.
    """

    planner_class = _ScalePlanner

    def score(self, wrapper: Wrapper) -> Tensor:
        return wrapper.weight.abs()
