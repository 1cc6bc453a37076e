"""What the calibrated maskers of single weights share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from nni_compress.layers.layout import Kind
from nni_compress.maskers.base import WeightMasker
from nni_compress.maskers.plan import Plan, Scope
from nni_compress.maskers.weight_scope import WeightScope
from nni_compress.maskers.wrapper import Wrapper


class CalibratedMasker(WeightMasker):
    sequential = True
    _default_kinds: ClassVar = {Kind.FILTERS}

    def _misfit(self, wrapper: Wrapper) -> str | None:
        return None if wrapper.is_matrix else "is neither a linear layer nor a convolution"


@dataclass(eq=False)
class _SolvedScope:
    wrappers: list[Wrapper]
    solve: Callable[[Wrapper, float], Plan]

    @property
    def scored(self) -> list[Wrapper]:
        return self.wrappers

    def plan(self, sparsity: float) -> Plan:
        return self.solve(self.wrappers[0], sparsity)


class RefittingMasker(CalibratedMasker):
    """Changes the weights that stay. Where it can't, it only cuts, by `score`."""

    _compares_layers = False

    def _solve(self, wrapper: Wrapper, sparsity: float) -> Plan:
        raise NotImplementedError

    def _weight_scope(self, wrappers: list[Wrapper]) -> Scope:
        if wrappers[0].ref.is_tied:
            return super()._weight_scope(wrappers)
        return _SolvedScope(wrappers, self._solve)


def cut_lowest(wrapper: Wrapper, scores: Tensor, sparsity: float) -> tuple[Plan, Tensor]:
    """The plan for these scores under the entry's pattern, and its mask shaped like them."""
    plan = WeightScope([wrapper], lambda _: scores.reshape(wrapper.shape)).plan(sparsity)
    return plan, wrapper.outputs_first(plan.kept(wrapper.ref)).reshape(scores.shape)
