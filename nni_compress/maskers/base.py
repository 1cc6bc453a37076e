"""The two classes that maskers derive from."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from nni_compress.calibration.statistic import StatisticKinds
from nni_compress.config import values
from nni_compress.execution.sharding import full_tensor
from nni_compress.maskers.plan import Plan
from nni_compress.maskers.planner import FilterPlanner, Planner, RankingSettings
from nni_compress.maskers.wrapper import Wrapper


class WeightMasker:
    """Decides which weights to cut. A subclass only has to implement `score`:

        class FarthestMasker(WeightMasker):
            def score(self, wrapper):
                return (wrapper.weight - wrapper.weight.mean()).abs()

    Patterns, global ranking and schedules come from this class and the pruner. A masker installs
    no hooks and doesn't modify the model.

    Attributes:
        statistics: The `Statistic` classes to collect, read as `wrapper.statistics[name]`.
        config_keys: Schemas for the masker's own config keys, read as `wrapper.config[key]`. A
            key's default is the masker's attribute of the same name, which a keyword argument of
            that name overrides.
        compare: `"row"` ranks within each output row instead of within the tensor.
        sequential: With calibration batches, take the layers one at a time in the order in which
            they run, each with statistics from a model whose earlier layers are pruned.
    """

    statistics: StatisticKinds = MappingProxyType({})
    config_keys: ClassVar[Mapping[str, Any]] = {}
    compare: ClassVar[Literal["tensor", "row"]] = "tensor"
    sequential: ClassVar[bool] = False

    planner_class: ClassVar[type[Planner]] = Planner  # internal: see `maskers.planner`

    def __init__(self, model: nn.Module, pruner: RankingSettings, **kwargs: Any) -> None:
        self.model = model
        self.pruner = pruner
        name = f"the arguments of {type(self).__name__}"
        vars(self).update(values.check_mapping(kwargs, self.config_keys, (), name=name))

    @cached_property
    def planner(self) -> Planner:
        return self.planner_class(self)

    def score(self, wrapper: Wrapper) -> Tensor:
        """Return how much each weight matters, shaped like `wrapper.weight`. The lowest are cut."""
        raise NotImplementedError(f"{type(self).__name__} must implement score or calc_mask")

    def calc_mask(
        self, sparsity: float, wrapper: Wrapper, wrapper_idx: int | None = None
    ) -> dict[str, Any] | None:
        """Return one layer's masks, ignoring other layers, or None if the masker isn't ready.

        The keys are `"weight_mask"` and `"bias_mask"`. Each mask has the shape of its parameter as
        the module stores it.

        Override this instead of `score` to make masks in some other way. The result may also hold
        `"values"`: new contents for the layer's parameters, by name, which the pruner writes.
        """
        plan = self.planner.scope_alone(wrapper).plan(sparsity) or Plan()
        masks: dict[str, Any] = {"weight_mask": wrapper.weight_mask & plan.kept(wrapper.ref)}
        masks["bias_mask"] = None
        if isinstance(self, StructuredWeightMasker) and wrapper.bias_ref is not None:
            masks["bias_mask"] = plan.kept(wrapper.bias_ref) & wrapper.bias_mask  # type: ignore[operator]
        refitted = {
            place.attribute: full_tensor(value)
            for ref, value in plan.values.items()
            for place in ref.places
            if place.module is wrapper.module
        }
        return masks | {"values": refitted} if refitted else masks


class StructuredWeightMasker(WeightMasker):
    """Decides which filters to cut: `score` returns one value for each output.

    A filter's bias is cut with it. If the pruner was given a `dummy_input`, so are the channels of
    other layers that are coupled to the filter.
    """

    planner_class: ClassVar[type[Planner]] = FilterPlanner


def makes_own_masks(masker: WeightMasker) -> bool:
    """Return whether a masker overrides `calc_mask`, in which case its scores aren't used."""
    return type(masker).calc_mask is not WeightMasker.calc_mask


def seed_for(seed: int, wrapper: Wrapper) -> int:
    """Return a seed for one layer that depends neither on the rank nor on the other layers."""
    return zlib.crc32(f"{seed} {wrapper.tensor_fqn}".encode())
