"""Magnitude pruning."""

from __future__ import annotations

from torch import Tensor

from nni_compress.maskers.base import WeightMasker
from nni_compress.maskers.registry import register_masker
from nni_compress.maskers.weight_scope import WeightScope
from nni_compress.maskers.wrapper import Wrapper


@register_masker("level")
class LevelMasker(WeightMasker):
    """Keeps the weights of the largest magnitude, `|w|` (Han et al., 2015)."""

    def score(self, wrapper: Wrapper) -> Tensor:
        return wrapper.weight.abs()

    def _weight_scope(self, wrappers: list[Wrapper]) -> WeightScope:
        return WeightScope(wrappers, self.score, pointwise=Tensor.abs)
