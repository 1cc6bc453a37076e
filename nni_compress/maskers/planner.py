"""How a masker's scores become a plan.

A masker only scores. Its *planner* decides which layers it can work on, which of them are ranked
together, and in what order their plans are made. Users' maskers get one of the two planners here,
and some built-in maskers have their own.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from nni_compress.execution.tensors import TensorRef
from nni_compress.graph.groups import (
    EXPERTS,
    HIDDEN,
    OWN_OUTPUTS,
    Group,
    Member,
    Role,
    single_layer_group,
)
from nni_compress.graph.identities import components
from nni_compress.layers.adapter import weights_of
from nni_compress.layers.layout import Axis, Kind
from nni_compress.maskers.filter_scope import FilterScope, SelectedGroup
from nni_compress.maskers.plan import Plan, Scope, scored
from nni_compress.maskers.weight_scope import WeightScope
from nni_compress.maskers.wrapper import Wrapper

_Item = TypeVar("_Item")
_UNSEEN = "the trace of dummy_input didn't see it used as a layer"
_OF_OTHER_UNITS = "they go only with whole experts or the hidden width, by an entry's 'unit'"

# A function that yields the given wrappers one by one, each while its statistics are available. For
# a sequential masker they come from the model with the plan so far applied, or from the unchanged
# model if the plan is None.
Stream = Callable[[Sequence[Wrapper], Plan | None], Iterator[Wrapper]]


class RankingSettings(Protocol):
    """The settings of a pruner that its masker and planner read."""

    seed: int
    round_to: int
    global_sort: bool


class Scorer(Protocol):
    """What a planner needs of its masker."""

    @property
    def pruner(self) -> RankingSettings: ...

    @property
    def compare(self) -> str: ...

    def score(self, wrapper: Wrapper) -> Tensor: ...


class Planner:
    """Plans cuts of single weights, or of blocks of them.

    Attributes:
        default_kinds: The weights that `op_types: [default]` selects.
        ranks_across_layers: Whether it can work with `global_sort`.
        needs_groups: Whether the model must be traced for it.
        takes_sparsity: Whether the masker cuts to a given sparsity, and so can follow a schedule.
    """

    default_kinds: ClassVar[Set[Kind]] = {Kind.FILTERS, Kind.TABLE}
    ranks_across_layers: ClassVar[bool] = True
    needs_groups: ClassVar[bool] = False
    takes_sparsity: bool = True

    def __init__(self, masker: Scorer) -> None:
        self.masker = masker

    def misfit(self, wrapper: Wrapper) -> str | None:
        """Return why this tensor can't be pruned, as words to follow "which", or None if it can."""
        return None

    def scopes(
        self,
        wrappers: Sequence[Wrapper],
        groups: Sequence[Group] | None,
        tensors: Mapping[str, TensorRef],
    ) -> list[Scope]:
        """Divide the wrappers into the sets that are ranked together.

        Args:
            groups: The model's coupled channels, if it was traced.
            tensors: The index of the model's tensors.
        """
        if not self.masker.pruner.global_sort:
            return [self.weight_scope([wrapper]) for wrapper in wrappers]
        return [self.weight_scope(pool) for pool in _pools(wrappers, lambda w: [id(w.config)])]

    def weight_scope(self, wrappers: list[Wrapper]) -> Scope:
        return WeightScope(wrappers, self.masker.score, by_row=self.masker.compare == "row")

    def scope_alone(self, wrapper: Wrapper) -> Scope:
        """Return a scope for one layer by itself, ignoring the layers that are coupled to it."""
        return self.weight_scope([wrapper])

    def plan(self, targets: Mapping[Scope, float], stream: Stream) -> Plan:
        """Plan each scope for its target sparsity, as soon as all its layers have statistics."""
        plan, waiting = Plan(), {scope: set(scope.scored) for scope in targets}
        # The None lets scopes that need no statistics go first.
        for wrapper in itertools.chain([None], stream(scored(targets), plan)):
            for scope in list(waiting):
                waiting[scope].discard(wrapper)
                if not waiting[scope]:
                    del waiting[scope]
                    plan.include(scope.plan(targets[scope]) or Plan())
        return plan


class FilterPlanner(Planner):
    """Plans cuts of whole filters, with all that is coupled to them.

    Attributes:
        normalizes: Whether each layer's scores are divided by their mean before layers are
            compared.
    """

    default_kinds: ClassVar[Set[Kind]] = {Kind.FILTERS}
    normalizes: ClassVar[bool] = True

    def axis(self, wrapper: Wrapper) -> Axis:
        """Return the axis of the weight that the masker's scores run along."""
        return wrapper.layout.outputs

    def misfit(self, wrapper: Wrapper) -> str | None:
        return None if len(wrapper.shape) > 1 else "has no filters"

    def scopes(
        self,
        wrappers: Sequence[Wrapper],
        groups: Sequence[Group] | None,
        tensors: Mapping[str, TensorRef],
    ) -> list[Scope]:
        def links(selected: SelectedGroup) -> list[Any]:
            """Return the keys for pooling: the layers, and with `global_sort` their entries."""
            if not self.masker.pruner.global_sort:
                return [*selected.wrappers]
            return [*selected.wrappers, frozenset(id(w.config) for w in selected.wrappers)]

        selected = self._select(wrappers, groups)
        if groups is None:
            self._pin_last_layer(selected, tensors)
        return [self.filter_scope(pool) for pool in _pools(selected, links)]

    def filter_scope(self, groups: list[SelectedGroup]) -> FilterScope:
        score, pruner = self.masker.score, self.masker.pruner
        return FilterScope(groups, score, self.normalizes, pruner.round_to, pruner.global_sort)

    def scope_alone(self, wrapper: Wrapper) -> Scope:
        return self.filter_scope([self._group_alone(wrapper)])

    def _select(
        self, wrappers: Sequence[Wrapper], groups: Sequence[Group] | None
    ) -> list[SelectedGroup]:
        """Return the groups of the wrappers' outputs. Without a trace, each layer is a group."""
        traced = {
            (wrapper.ref, wrapper.layout.outputs): wrapper
            for wrapper in wrappers
            if groups is not None and self.axis(wrapper) == wrapper.layout.outputs
        }
        selected = []
        for group in groups or []:
            members = [member for member in group.members if member.role in OWN_OUTPUTS]
            if group.unit == EXPERTS:
                members = list(map(_by_filter, members))
            found = [(traced[m.ref, m.axis], m) for m in members if (m.ref, m.axis) in traced]
            is_asked = group.is_hidden and any(wrapper.unit == HIDDEN for wrapper, _ in found)
            unit = HIDDEN if is_asked else EXPERTS if group.unit == EXPERTS else None
            if found := [(wrapper, member) for wrapper, member in found if wrapper.unit == unit]:
                selected.append(SelectedGroup(group, found))

        placed = {wrapper for group in selected for wrapper in group.wrappers}
        for wrapper in wrappers:
            if wrapper not in placed:
                selected.append(alone := self._group_alone(wrapper))
                if wrapper in traced.values():
                    is_seen = any(m.ref is wrapper.ref for g in groups or () for m in g.members)
                    reason = _OF_OTHER_UNITS if is_seen else _UNSEEN
                    alone.group.pin(torch.arange(alone.group.size), reason)
        return selected

    def _pin_last_layer(
        self, selected: Sequence[SelectedGroup], tensors: Mapping[str, TensorRef]
    ) -> None:
        """Without a trace, take its filters for the model's outputs, unless an entry names it."""
        modules = (place.module for ref in reversed([*tensors.values()]) for place in ref.places)
        last = next(
            (m for m in modules if any(w.kind is Kind.FILTERS for w in weights_of(m))), None
        )
        for each in selected:
            (wrapper,) = each.wrappers
            is_named = wrapper.config.keys() & {"op_names", "op_partial_names", "tensor_fqn"}
            cuts_outputs = self.axis(wrapper) == wrapper.layout.outputs
            if wrapper.module is last and cuts_outputs and not is_named:
                reason = "they seem to be the model's output; name the layer to cut them"
                each.group.pin(torch.arange(each.group.size), reason)

    def _group_alone(self, wrapper: Wrapper) -> SelectedGroup:
        axis = self.axis(wrapper)
        if axis == wrapper.layout.outputs:
            group = single_layer_group(wrapper.ref, axis, wrapper.bias_ref, "filters")
        else:
            group = single_layer_group(wrapper.ref, axis, None, "inputs")
        return SelectedGroup(group, [(wrapper, group.members[0])])


def _by_filter(member: Member) -> Member:
    """Return the filters of the experts' second matrix, each with its expert as its unit."""
    if member.role is not Role.PRODUCES:
        return member
    axis = weights_of(member.ref.places[0].module)[-1].outputs
    units = member.units.repeat_interleave(member.ref.tensor.shape[axis.dim])
    return Member(member.ref, axis, member.role, units)


def _pools(items: Sequence[_Item], keys: Callable[[_Item], Iterable[Any]]) -> list[list[_Item]]:
    """Partition the items so that those sharing a key, directly or transitively, are together."""
    first: dict[Any, int] = {}
    pairs = [(i, first.setdefault(key, i)) for i, item in enumerate(items) for key in keys(item)]
    links = np.array(pairs, dtype=int).reshape(-1, 2)
    pools: dict[int, list[_Item]] = {}
    for item, root in zip(items, components(len(items), [(links[:, 0], links[:, 1])]), strict=True):
        pools.setdefault(root, []).append(item)
    return list(pools.values())
