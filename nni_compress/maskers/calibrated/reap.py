"""Experts ranked by how much they add to the tokens that are routed to them."""

from __future__ import annotations

from torch import Tensor

from nni_compress.calibration.statistic import Statistic
from nni_compress.graph.groups import EXPERTS
from nni_compress.maskers.calibrated.refit_filter import RefitFilterMasker, RefitFilterPlanner
from nni_compress.maskers.registry import register_masker
from nni_compress.maskers.wrapper import Wrapper


class _ExpertsPlanner(RefitFilterPlanner):
    def misfit(self, wrapper: Wrapper) -> str | None:
        return None if wrapper.unit == EXPERTS else f"isn't selected with 'unit': {EXPERTS!r}"


@register_masker("reap")
class ReapMasker(RefitFilterMasker):
    """Keeps the experts with the largest mean of gate times output norm (Lasby et al., 2025).

    The mean is over an expert's own tokens, so one that the calibration data rarely needs may stay.
    The rest of the model is then refitted, as by `refit_filter`.
    """

    planner_class = _ExpertsPlanner

    def score_experts(self, use: Statistic) -> Tensor:
        return use["norms"] / use["tokens"].to(use["norms"]).clamp(min=1)
