"""Finding the units that can be removed without changing what the model computes.

A unit can go if every layer that reads it either has only zero weights for it, or receives a
constant from it. A constant other than zero is folded into that layer's bias.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nni_compress.execution.tensors import TensorRef, join
from nni_compress.execution.torch_private import parameter_slots
from nni_compress.graph.analysis import Graph
from nni_compress.graph.groups import Group, Role
from nni_compress.graph.record import Reading

_REMEDY = "prune with dummy_input=..."


@dataclass
class Cut:
    """The decision for one group.

    Attributes:
        keep: For each unit, whether it stays.
        notes: The reasons why units stay that can never be cut, or that look pruned.
        is_exact: False if a constant is folded into a padded convolution, which changes
            the result near the borders; or if a LayerNorm's mean is taken over fewer channels.
    """

    keep: Tensor
    notes: list[str] = field(default_factory=list)
    is_exact: bool = True


@dataclass(frozen=True)
class Fold:
    """Where a layer can absorb constant inputs, as `target += sign * weight @ constants`.

    Attributes:
        target: The name of its bias, or of the running mean of the norm after it, which takes a
            negative sign. It is None if the layer can't absorb them.
    """

    reading: Reading
    target: str | None
    sign: int = 1


def folds_of(graph: Graph) -> dict[TensorRef, Fold]:
    """Return, for each weight that reads channels, where it can absorb constant ones."""
    by_weight: dict[TensorRef, list[Reading]] = {}
    for reading in graph.record.readings:
        by_weight.setdefault(reading.weight, []).append(reading)
    users: dict[TensorRef | None, set[TensorRef]] = {}  # the weights that use each bias or mean
    for reading in graph.record.readings:
        for ref in (reading.bias, reading.next_mean):
            users.setdefault(ref, set()).add(reading.weight)
    return {weight: _fold(readings, users) for weight, readings in by_weight.items()}


def _fold(readings: list[Reading], users: dict[TensorRef | None, set[TensorRef]]) -> Fold:
    first = readings[0]
    place = first.weight.places[0]

    def is_private(ref: TensorRef) -> bool:
        return len(ref.places) == 1 and users[ref] == {first.weight}

    # A layer that is called twice has one bias for both calls, so they must receive the same.
    if not all(
        reading.can_fold and reading.bias is first.bias and reading.value.equal(first.value)
        for reading in readings
    ):
        return Fold(first, None)
    if first.bias is not None:
        return Fold(first, first.bias.name if is_private(first.bias) else None)
    mean = first.next_mean
    if mean and is_private(mean) and all(r.readers == 1 and r.next_mean is mean for r in readings):
        return Fold(first, mean.name, -1)
    has_room = (
        len(first.weight.places) == 1 and parameter_slots(place.module).get("bias", 0) is None
    )
    return Fold(first, join(place.module_name, "bias") if has_room else None)


def find_cuts(graph: Graph, folds: dict[TensorRef, Fold], *, exact: bool) -> list[Cut]:
    """Decide for each group which units stay."""
    needs: list[dict[str, Tensor]] = [{} for _ in graph.groups]  # the needed units, by reason
    approximate = [torch.zeros(group.size, dtype=torch.bool) for group in graph.groups]

    def units_of(reading: Reading, flags: NDArray[np.bool_]) -> Iterable[tuple[int, Tensor]]:
        ids = reading.ids[flags]
        owners = graph.group_of[ids]
        for index in np.unique(owners[owners >= 0]):
            units = torch.zeros(graph.groups[index].size, dtype=torch.bool)
            units[graph.unit_of[ids[owners == index]]] = True
            yield index, units

    for group, needed, inexact in zip(graph.groups, needs, approximate, strict=True):
        _note_norms(group, needed, inexact, exact=exact)

    for reading in graph.record.readings:
        name = reading.weight.places[0].module_name
        is_read = graph.record.nonzero(reading.weight, reading.inputs)
        is_constant = (
            is_read & ~reading.varies & ~(reading.is_uniform & (reading.value == 0).numpy())
        )
        is_uneven = is_constant & (reading.is_padded | ~reading.is_uniform)
        reasons = {f"a coupled layer still writes to them; {_REMEDY}": is_read & reading.varies}
        if folds[reading.weight].target is None:
            reasons[f"they emit a constant that {name!r} can't absorb; {_REMEDY}"] = is_constant
        elif exact:
            reason = f"they emit a constant, which padding makes uneven at {name!r}"
            reasons[f"{reason}; {_REMEDY}, or pass exact=False"] = is_uneven
        for reason, flags in reasons.items():
            for index, units in units_of(reading, flags):
                needs[index][reason] = units | needs[index].get(reason, False)
        for index, units in units_of(reading, is_uneven):
            approximate[index] |= units

    cuts = [_cut(graph, group, needed) for group, needed in zip(graph.groups, needs, strict=True)]
    for cut, units in zip(cuts, approximate, strict=True):
        cut.is_exact = not (units & ~cut.keep).any()
    return cuts


def _note_norms(group: Group, needed: dict[str, Tensor], inexact: Tensor, *, exact: bool) -> None:
    """A norm can do without channels of zeros, and one that subtracts the mean only roughly."""
    group.release()
    for span, units in group.spans:
        flags = torch.zeros(group.size + 1, dtype=torch.bool)
        if span.behaviour.is_centred:
            flags[units] = True
            inexact |= flags[:-1]
            if exact:
                needed[f"{span.reason}, so that only exact=False removes any"] = flags[:-1]
        else:
            flags[units[torch.from_numpy(~span.is_zero)]] = True
            needed[span.reason] = flags[:-1] | needed.get(span.reason, False)


def _cut(graph: Graph, group: Group, needs: dict[str, Tensor]) -> Cut:
    """Keep the needed units, at least one in each layer, and equally many in balanced parts."""
    cut = Cut(group.pinned, list(group.pins))
    looks_pruned = _looks_pruned(graph, group)
    for reason, units in needs.items():
        if (units & looks_pruned & ~cut.keep).any() and len(cut.notes) < 2:
            cut.notes.append(reason)
        cut.keep |= units

    if cut.keep.all() and not cut.notes:
        cut.notes += group.norm_pins[:1]
    for member in group.members:
        if member.role is Role.PRODUCES and not cut.keep[member.units].any():
            cut.keep[member.units[0]] = True
    most = max(group.least, int(cut.keep[group.parts].sum(1).max()))
    most = math.ceil(most / group.multiple) * group.multiple
    before = int(cut.keep.sum())
    for part in group.parts:
        dead = part[~cut.keep[part]]
        cut.keep[dead[: most - (len(part) - len(dead))]] = True
    if cut.keep.sum() > before and len(group.parts) > 1:
        cut.notes.append(f"{len(group.parts)} parts must stay equal; {_REMEDY}")
    return cut


def _looks_pruned(graph: Graph, group: Group) -> Tensor:
    """Return the units in which some layer's filter, or some norm's scale, is zero."""
    flags = torch.zeros(group.size, dtype=torch.bool)
    for member in group.members:
        is_scale = member.role is Role.FOLLOWS and member.ref.places[0].attribute == "weight"
        if member.role is Role.PRODUCES or is_scale:
            is_zero = torch.from_numpy(~graph.record.nonzero(member.ref, member.axis))
            flags |= member.any_per_unit(is_zero, group.size)
    return flags
