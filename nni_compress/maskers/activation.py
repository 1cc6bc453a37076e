"""Filters ranked by their activations."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

from torch import Tensor
from torch.nn import functional as F

from nni_compress.calibration.statistic import Statistic
from nni_compress.config import values
from nni_compress.maskers.base import StructuredWeightMasker
from nni_compress.maskers.registry import register_masker
from nni_compress.maskers.wrapper import Wrapper

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "relu6": F.relu6}


class ActivationSums(Statistic):
    observes = "normalized_outputs"

    def update(self, outputs: Tensor) -> None:
        activations = _ACTIVATIONS[self.wrapper.config["activation"]](outputs)
        self.add(
            total=activations.sum(0), active=activations.count_nonzero(0), samples=len(outputs)
        )


class _ActivationMasker(StructuredWeightMasker):
    statistics = {"activations": ActivationSums}
    config_keys: ClassVar = {"activation": values.one_of(_ACTIVATIONS)}
    activation = "relu"


@register_masker("apoz")
class APoZMasker(_ActivationMasker):
    """Cuts the filters with the highest average percentage of zeros (Hu et al., 2016).

    The score is `1 - APoZ`: the share of activations that aren't zero.
    """

    def score(self, wrapper: Wrapper) -> Tensor:
        sums: Statistic = wrapper.statistics["activations"]
        share = sums["active"].cpu().double() / int(sums["samples"])
        # A NaN activation counts as nonzero, so pass it on, or the filter would look active.
        return share.masked_fill(sums["total"].isnan().cpu(), float("nan"))


@register_masker("mean_activation")
class MeanActivationMasker(_ActivationMasker):
    """Keeps the filters with the highest mean activation (Molchanov et al., 2017)."""

    def score(self, wrapper: Wrapper) -> Tensor:
        sums: Statistic = wrapper.statistics["activations"]
        return sums["total"] / sums["samples"]
