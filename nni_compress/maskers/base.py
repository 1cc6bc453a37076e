"""The two classes that maskers derive from."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from types import MappingProxyType
from typing import Any, ClassVar, Literal, Protocol

from torch import Tensor, nn

from nni_compress.calibration.statistic import StatisticKinds
from nni_compress.config import values
from nni_compress.execution.sharding import full_tensor
from nni_compress.execution.tensors import TensorRef
from nni_compress.graph.groups import single_layer_group
from nni_compress.layers.layout import Axis, Kind
from nni_compress.maskers.filter_scope import FilterScope, SelectedGroup
from nni_compress.maskers.plan import Plan, Scope, scored
from nni_compress.maskers.weight_scope import WeightScope
from nni_compress.maskers.wrapper import Wrapper

# Yields the wrappers, each while it has its statistics, from a model that follows the plan so far.
Replay = Callable[[Sequence[Wrapper], Plan | None], Iterator[Wrapper]]


class PrunerView(Protocol):
    """What a masker may ask of its pruner."""

    seed: int
    round_to: int
    global_sort: bool
    _tensors: dict[str, TensorRef]

    def get_modules_wrapper(self) -> list[Wrapper]: ...


class WeightMasker:
    """Decides which weights to cut. A subclass implements `score`, and that is all:

        class FarthestMasker(WeightMasker):
            def score(self, wrapper):
                return (wrapper.weight - wrapper.weight.mean()).abs()

    Patterns, global ranking and schedules come from this class and the pruner. A masker installs
    no hook and changes nothing.

    Attributes:
        statistics: The `Statistic` classes to collect, read as `wrapper.statistics[name]`.
        config_keys: Schemas for keys of its own, read as `wrapper.config[key]`. Each is also a
            keyword argument, which sets the default: the masker's attribute of that name.
        compare: `"row"` ranks within each output row instead of within the tensor.
        sequential: With calibration batches, take the layers one at a time in the order in which
            they run, each with statistics from a model whose earlier layers are pruned.
    """

    statistics: StatisticKinds = MappingProxyType({})
    config_keys: ClassVar[Mapping[str, Any]] = {}
    compare: ClassVar[Literal["tensor", "row"]] = "tensor"
    sequential: ClassVar[bool] = False

    _default_kinds: ClassVar[Set[Kind]] = {Kind.FILTERS, Kind.TABLE}  # what `default` selects
    _takes_sparsity = True
    _compares_layers: ClassVar[bool] = True
    _needs_groups: ClassVar[bool] = False

    def __init__(self, model: nn.Module, pruner: PrunerView, **kwargs: Any) -> None:
        self.model = model
        self.pruner = pruner
        name = f"the arguments of {type(self).__name__}"
        vars(self).update(values.check_mapping(kwargs, self.config_keys, (), name=name))

    def score(self, wrapper: Wrapper) -> Tensor:
        """How much each weight matters, shaped like `wrapper.weight`. The lowest are cut."""
        raise NotImplementedError(f"{type(self).__name__} must implement score or calc_mask")

    def calc_mask(
        self, sparsity: float, wrapper: Wrapper, wrapper_idx: int | None = None
    ) -> dict[str, Any] | None:
        """The masks for one layer by itself, shaped as stored; None for "not ready".

        Override it instead of `score` to make masks in some other way. The result may also hold
        `"values"`, new contents for the layer's parameters by name, which the pruner writes.
        """
        plan = self._plan_alone(sparsity, wrapper)
        bias_mask = None
        if wrapper.bias_ref in plan.masks:
            bias_mask = plan.kept(wrapper.bias_ref) & wrapper.bias_mask  # type: ignore[operator]
        elif isinstance(self, StructuredWeightMasker):
            bias_mask = wrapper.bias_mask
        weight_mask = wrapper.weight_mask & plan.kept(wrapper.ref)
        own = (p for ref in plan.values for p in ref.places if p.module is wrapper.module)
        refitted = {
            p.attribute: full_tensor(plan.values[self.pruner._tensors[p.name]]) for p in own
        }
        masks = {"weight_mask": weight_mask, "bias_mask": bias_mask}
        return masks | {"values": refitted} if refitted else masks

    def _plan(self, targets: Mapping[Scope, float], replay: Replay) -> Plan:
        """Plan each scope as soon as all its layers have their statistics."""
        plan, waiting = Plan(), {scope: set(scope.scored) for scope in targets}
        for wrapper in itertools.chain([None], replay(scored(targets), plan)):
            for scope in list(waiting):
                waiting[scope].discard(wrapper)
                if not waiting[scope]:
                    del waiting[scope]
                    plan.include(scope.plan(targets[scope]) or Plan())
        return plan

    def _plan_alone(self, sparsity: float, wrapper: Wrapper) -> Plan:
        return self._weight_scope([wrapper]).plan(sparsity) or Plan()

    def _weight_scope(self, wrappers: list[Wrapper]) -> Scope:
        return WeightScope(wrappers, self.score, by_row=self.compare == "row")

    def _misfit(self, wrapper: Wrapper) -> str | None:
        """Why this masker can't prune the tensor, to follow its name. None if it can."""
        return None


class StructuredWeightMasker(WeightMasker):
    """Decides which filters to cut: `score` returns one value for each output.

    A filter's bias goes with it. So does everything coupled to it, if the pruner was given a
    `dummy_input`.
    """

    _default_kinds: ClassVar[Set[Kind]] = {Kind.FILTERS}
    _normalizes: ClassVar[bool] = True  # whether scores need scaling to compare across layers

    def _axis(self, wrapper: Wrapper) -> Axis:
        """The axis that the scores run along."""
        return wrapper.layout.outputs

    def _group_alone(self, wrapper: Wrapper) -> SelectedGroup:
        axis = self._axis(wrapper)
        if axis == wrapper.layout.outputs:
            group = single_layer_group(wrapper.ref, axis, wrapper.bias_ref, "filters")
        else:
            group = single_layer_group(wrapper.ref, axis, None, "inputs")
        return SelectedGroup(group, [(wrapper, group.members[0])])

    def _filter_scope(self, groups: list[SelectedGroup]) -> FilterScope:
        pruner = self.pruner
        return FilterScope(
            groups, self.score, self._normalizes, pruner.round_to, pruner.global_sort
        )

    def _plan_alone(self, sparsity: float, wrapper: Wrapper) -> Plan:
        return self._filter_scope([self._group_alone(wrapper)]).plan(sparsity)

    def _misfit(self, wrapper: Wrapper) -> str | None:
        return None if len(wrapper.shape) > 1 else "has no filters"


def makes_own_masks(masker: WeightMasker) -> bool:
    return type(masker).calc_mask is not WeightMasker.calc_mask


def seed_for(seed: int, wrapper: Wrapper) -> int:
    """A layer's own seed, which depends neither on the rank nor on what else is selected."""
    return zlib.crc32(f"{seed} {wrapper.tensor_fqn}".encode())
