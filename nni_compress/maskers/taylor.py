"""Filters ranked by a first-order estimate of their effect on the loss."""

from __future__ import annotations

from torch import Tensor

from nni_compress.calibration.statistic import Statistic
from nni_compress.maskers.base import StructuredWeightMasker
from nni_compress.maskers.registry import register_masker
from nni_compress.maskers.wrapper import Wrapper


class TaylorContribution(Statistic):
    observes = "gradient"

    def update(self, gradient: Tensor) -> None:
        self.add(importance=(self.wrapper.weight * gradient).square().flatten(1).sum(1))


@register_masker("taylorfo")
class TaylorFOMasker(StructuredWeightMasker):
    """Keeps the filters with the largest `sum (w * g)^2` (Molchanov et al., 2019).

    The sum runs over the filter's weights and over the batches.
    """

    statistics = {"taylor": TaylorContribution}

    def score(self, wrapper: Wrapper) -> Tensor:
        importance: Tensor = wrapper.statistics["taylor"]["importance"]
        return importance
