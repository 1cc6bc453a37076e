"""Pruning by weights and activations."""

from __future__ import annotations

from torch import Tensor

from nni_compress.calibration.regression import group_count, matrices
from nni_compress.calibration.statistic import Statistic
from nni_compress.layers.weight import Wrapper
from nni_compress.maskers.calibrated.base import CalibratedMasker, finite_sums
from nni_compress.maskers.registry import register_masker


class InputSquares(Statistic):
    observes = "patches"

    def update(self, patches: Tensor) -> None:
        self.add(squares=patches.square().sum(0))


@register_masker("wanda")
class WandaMasker(CalibratedMasker):
    """Keeps the largest `|w_ij| * |x_j|` in each row, and changes no weight (Sun et al., 2024)."""

    statistics = {"inputs": InputSquares}
    compare = "row"

    def score(self, wrapper: Wrapper) -> Tensor:
        norms = finite_sums(wrapper, "inputs")["squares"].sqrt().view(group_count(wrapper), 1, -1)
        return (matrices(wrapper, wrapper.weight).abs() * norms).reshape(wrapper.shape)
