"""Experts ranked by how much they add to the tokens that are routed to them."""

from __future__ import annotations

from torch import Tensor

from nni_compress.calibration.statistic import Statistic
from nni_compress.maskers.calibrated.refit_filter import RefitFilterMasker
from nni_compress.maskers.registry import register_masker


@register_masker("reap")
class ReapMasker(RefitFilterMasker):
    """Keeps the experts with the largest mean of gate times output norm (Lasby et al., 2025).

    The mean is over an expert's own tokens, so one that the calibration data rarely needs may stay.
    In all else it is `refit_filter`, and so it refits what is left.
    """

    def score_experts(self, use: Statistic) -> Tensor:
        return use["norms"] / use["tokens"].to(use["norms"]).clamp(min=1)
