"""The class that rounders derive from, and finding one by its name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from nni_compress.calibration.statistic import StatisticKinds
from nni_compress.execution.tensors import TensorRef
from nni_compress.layers.weight import LayerWeight
from nni_compress.rounders.grid import Grid
from nni_compress.support.registry import Registry

_Rounder = TypeVar("_Rounder", bound="type[WeightRounder]")


class Rounded(NamedTuple):
    """A rounder's result.

    Attributes:
        biases: New values of the tensors that shift the layer's outputs. With None, the layer's
            bias is corrected for the mean error that rounding has caused.
    """

    codes: Tensor
    scales: Tensor
    biases: Mapping[TensorRef, Tensor] | None = None

    def where(self, is_kept: Tensor, other: Rounded) -> Rounded:
        """Return these weights in the layer's flagged groups, and elsewhere the other's."""
        rows = is_kept.repeat_interleave(len(self.codes) // len(is_kept))[:, None]
        scales = self.scales.flatten(1).where(rows, other.scales.flatten(1))
        return Rounded(self.codes.where(rows, other.codes), scales.view_as(self.scales))


class WeightRounder:
    """Decides which integer each weight becomes. A subclass only has to implement `round`:

        class TruncatingRounder(WeightRounder):
            def round(self, weight, grid, layer):
                scales = grid.scales(weight)
                return (weight / grid.steps(scales)).trunc(), scales

    Attributes:
        statistics: The `Statistic` classes to collect, read as `layer.statistics[name]`. Layers are
            then taken in the order in which they run, and each sees the earlier ones rounded.
    """

    statistics: StatisticKinds = MappingProxyType({})

    def round(
        self, weight: Tensor, grid: Grid, layer: LayerWeight
    ) -> tuple[Tensor, Tensor] | Rounded:
        """Return integers in the shape of `weight`, and their scales.

        Integers beyond the grid are clipped afterwards, and those of zero weights become zero.

        Args:
            weight: The layer's weight in float32, as `[outputs, inputs]`.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement round")


ROUNDERS = Registry(WeightRounder, "rounder", argument="algorithm")


def register_rounder(name: str) -> Callable[[_Rounder], _Rounder]:
    """Return a class decorator that makes `name` an `algorithm` of `quantize`, also in YAML.

    Examples:
        >>> @nc.register_rounder("towards_zero")
        ... class TowardsZero(nc.WeightRounder):
        ...     def round(self, weight, grid, layer):
        ...         scales = grid.scales(weight)
        ...         return (weight / grid.steps(scales)).trunc(), scales
        >>> result = nc.quantize(nn.Linear(8, 4), torch.randn(2, 8), algorithm="towards_zero")
        >>> result.report.algorithm
        'towards_zero'
    """
    return ROUNDERS.decorator(name)


def find_rounder(algorithm: Any) -> WeightRounder:
    """Return the rounder that an `algorithm` argument stands for."""
    return algorithm if isinstance(algorithm, WeightRounder) else ROUNDERS.find(algorithm)()
