"""Magnitude pruning."""

from __future__ import annotations

from torch import Tensor

from nni_compress.maskers.base import WeightMasker
from nni_compress.maskers.plan import Scope
from nni_compress.maskers.planner import Planner
from nni_compress.maskers.registry import register_masker
from nni_compress.maskers.weight_scope import WeightScope
from nni_compress.maskers.wrapper import Wrapper


class _MagnitudePlanner(Planner):
    def weight_scope(self, wrappers: list[Wrapper]) -> Scope:
        """Return a scope that computes `|w|` in chunks, unless `score` or `compare` is changed."""
        if type(self.masker).score is not LevelMasker.score or self.masker.compare == "row":
            return super().weight_scope(wrappers)
        return WeightScope(wrappers, self.masker.score, pointwise=Tensor.abs)


@register_masker("level")
class LevelMasker(WeightMasker):
    """Keeps the weights of the largest magnitude, `|w|` (Han et al., 2015)."""

    planner_class = _MagnitudePlanner

    def score(self, wrapper: Wrapper) -> Tensor:
        return wrapper.weight.abs()
