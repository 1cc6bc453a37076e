"""Base classes for the maskers that prune single weights using calibration data."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from nni_compress.calibration.regression import has_room_for_hessian
from nni_compress.layers.layout import Kind
from nni_compress.maskers.base import WeightMasker
from nni_compress.maskers.plan import Plan, Scope
from nni_compress.maskers.planner import Planner
from nni_compress.maskers.weight_scope import WeightScope
from nni_compress.maskers.wrapper import Wrapper


class MatrixPlanner(Planner):
    """Accepts only the weights of linear layers and convolutions."""

    default_kinds: ClassVar = {Kind.FILTERS}

    def misfit(self, wrapper: Wrapper) -> str | None:
        return None if wrapper.is_matrix else "is neither a linear layer nor a convolution"


class RefittingPlanner(MatrixPlanner):
    """Lets a `RefittingMasker` solve for each layer's mask and weights together."""

    masker: RefittingMasker
    ranks_across_layers = False

    def weight_scope(self, wrappers: list[Wrapper]) -> Scope:
        if not has_room_for_hessian(wrappers[0]):
            return _ByMagnitude(wrappers, lambda wrapper: wrapper.weight.abs())
        # Refitting a tied weight would damage the other layer that uses it, such as an embedding.
        if wrappers[0].ref.is_tied:
            return super().weight_scope(wrappers)
        return _SolvedScope(wrappers, self.masker.solve)


class RefittingMasker(WeightMasker):
    """A masker that also refits the kept weights. A tied weight is only pruned, using `score`."""

    sequential = True
    planner_class = RefittingPlanner

    @abstractmethod
    def solve(self, wrapper: Wrapper, sparsity: float) -> Plan:
        """Return the plan with the mask and the new weights for one layer."""

    def has_new_score(self, built_in: type[RefittingMasker]) -> bool:
        """Return whether a subclass overrides `built_in.score`. Its scores then decide the mask."""
        return type(self).score is not built_in.score


class _ByMagnitude(WeightScope):
    """A `Scope` of one layer whose statistics would take too much memory."""

    @property
    def scored(self) -> list[Wrapper]:
        return []


@dataclass(eq=False)
class _SolvedScope:
    """A `Scope` of one layer, whose plan comes from the masker's `solve`."""

    wrappers: list[Wrapper]
    solve: Callable[[Wrapper, float], Plan]

    @property
    def scored(self) -> list[Wrapper]:
        return self.wrappers

    def plan(self, sparsity: float) -> Plan:
        return self.solve(self.wrappers[0], sparsity)


def cut_lowest(wrapper: Wrapper, scores: Tensor, sparsity: float) -> tuple[Plan, Tensor]:
    """Plan to cut the lowest scores, and also return the mask in the shape of the scores."""
    plan = WeightScope([wrapper], lambda _: scores.reshape(wrapper.shape)).plan(sparsity)
    return plan, wrapper.outputs_first(plan.kept(wrapper.ref)).reshape(scores.shape)
