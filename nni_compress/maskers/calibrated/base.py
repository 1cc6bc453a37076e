"""What the calibrated maskers of single weights share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from nni_compress.calibration.statistic import Statistic
from nni_compress.errors import ConfigError
from nni_compress.execution.tensors import TensorRef
from nni_compress.layers.adapter import adapter_for
from nni_compress.layers.layout import Kind
from nni_compress.layers.weight import Wrapper
from nni_compress.maskers.base import WeightMasker
from nni_compress.maskers.plan import Plan, Scope
from nni_compress.maskers.weight_scope import WeightScope


class CalibratedMasker(WeightMasker):
    sequential = True
    _default_kinds: ClassVar = {Kind.FILTERS}

    def _misfit(self, wrapper: Wrapper) -> str | None:
        return None if is_matrix(wrapper) else "is neither a linear layer nor a convolution"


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
        if is_tied(wrappers[0].ref):
            return super()._weight_scope(wrappers)
        return _SolvedScope(wrappers, self._solve)


def is_matrix(wrapper: Wrapper) -> bool:
    """Whether the tensor is the weight of a linear layer or a convolution."""
    return wrapper.layout.kind is Kind.FILTERS and adapter_for(wrapper.module).is_matrix


def is_tied(ref: TensorRef) -> bool:
    """Whether a refit for one layer would also change another, such as an embedding."""
    return len({place.module for place in ref.places}) > 1


def cut_lowest(wrapper: Wrapper, scores: Tensor, sparsity: float) -> tuple[Plan, Tensor]:
    """The plan for these scores under the entry's pattern, and its mask shaped like them."""
    plan = WeightScope([wrapper], lambda _: scores.reshape(wrapper.shape)).plan(sparsity)
    return plan, wrapper.outputs_first(plan.kept(wrapper.ref)).reshape(scores.shape)


def finite_sums(wrapper: Wrapper, name: str) -> Statistic:
    statistic: Statistic = wrapper.statistics[name]
    if not all(total.sum().isfinite() for total in statistic.sums.values()):
        raise ConfigError(
            f"the inputs of {wrapper.label!r} contain NaN or infinity; look for them in the "
            "calibration data and in the weights, or use a wider dtype"
        )
    return statistic


def stored(wrapper: Wrapper, values: Tensor) -> Tensor:
    """Refitted weights, shaped and typed as the parameter is."""
    weight = wrapper.ref.tensor
    result = wrapper.as_stored(values.reshape(wrapper.shape)).to(weight.dtype)
    if not result.isfinite().all():
        raise ValueError(
            f"the refitted weights of {wrapper.label!r} would contain NaN or overflow "
            f"{weight.dtype}; look for NaN in its weights, or use a wider dtype"
        )
    return result
