"""Finding the group of coupled channels that each selected layer belongs to."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from nni_compress.execution.tensors import TensorRef
from nni_compress.graph.analysis import analyse
from nni_compress.graph.groups import Group, Role
from nni_compress.maskers.base import StructuredWeightMasker, WeightMasker, makes_own_masks
from nni_compress.maskers.filter_scope import SelectedGroup
from nni_compress.maskers.wrapper import Wrapper

_OWN_OUTPUTS = (Role.PRODUCES, Role.FOLLOWS)


def coupled_groups(
    masker: WeightMasker,
    dummy_input: Any,
    tensors: Mapping[str, TensorRef],
    excluded: Collection[TensorRef],
) -> list[Group] | None:
    """The model's groups, with the outputs of excluded layers pinned. None if nothing couples."""
    scores_filters = isinstance(masker, StructuredWeightMasker) and not makes_own_masks(masker)
    if dummy_input is None or not scores_filters:
        return None
    groups = analyse(masker.model, dummy_input, tensors).groups
    for group in groups:
        for member in group.members:
            if member.ref in excluded and member.role in _OWN_OUTPUTS:
                name = member.ref.places[0].module_name
                group.pin(member.units[member.units >= 0], f"coupled to the excluded {name!r}")
    return groups


def select_groups(
    masker: StructuredWeightMasker, wrappers: Sequence[Wrapper], groups: Sequence[Group] | None
) -> list[SelectedGroup]:
    """The groups that the wrappers select. Without a trace, each layer is a group by itself."""
    by_outputs = {
        (wrapper.ref, wrapper.layout.outputs): wrapper
        for wrapper in wrappers
        if groups is not None and masker._axis(wrapper) == wrapper.layout.outputs
    }
    selected = []
    for group in groups or []:
        members = [m for m in group.members if m.role in _OWN_OUTPUTS]
        found = [(by_outputs[m.ref, m.axis], m) for m in members if (m.ref, m.axis) in by_outputs]
        if found:
            selected.append(SelectedGroup(group, found))

    placed = {wrapper for group in selected for wrapper in group.wrappers}
    for wrapper in wrappers:
        if wrapper not in placed:
            selected.append(alone := masker._group_alone(wrapper))
            if wrapper in by_outputs.values():
                reason = "the trace of dummy_input didn't see it used as a layer"
                alone.group.pin(torch.arange(alone.group.size), reason)
    return selected
