"""Wanda, which scores each weight by its magnitude times the norm of its input activations."""

from __future__ import annotations

from torch import Tensor

from nni_compress.calibration.statistic import Statistic, finite_statistic
from nni_compress.maskers.base import WeightMasker
from nni_compress.maskers.calibrated.base import MatrixPlanner
from nni_compress.maskers.registry import register_masker
from nni_compress.maskers.wrapper import Wrapper


class InputSquares(Statistic):
    observes = "patches"

    def update(self, patches: Tensor) -> None:
        self.add(squares=patches.square().sum(0))


@register_masker("wanda")
class WandaMasker(WeightMasker):
    """Keeps the largest `|w_ij| * |x_j|` in each row, and changes no weight (Sun et al., 2024)."""

    statistics = {"inputs": InputSquares}
    compare = "row"
    sequential = True
    planner_class = MatrixPlanner

    def score(self, wrapper: Wrapper) -> Tensor:
        norms = finite_statistic(wrapper, "inputs")["squares"].sqrt().view(wrapper.groups, 1, -1)
        return (wrapper.as_matrices(wrapper.weight).abs() * norms).reshape(wrapper.shape)
