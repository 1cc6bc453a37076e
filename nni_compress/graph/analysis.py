"""Turn the record of a trace into groups of channels that are cut together.

Identities that were merged form a unit. Units that one layer produces, or that are in one balance,
form a *family*. Each family that has a producing layer becomes a `Group`. See `identities` and
`groups` for the other terms.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

import nni_compress.graph.rules  # noqa: F401, registers them
from nni_compress.execution.sharding import refuse_sharded
from nni_compress.execution.tensors import TensorRef
from nni_compress.graph.groups import Group, Member, Role
from nni_compress.graph.identities import Identities, Labels, components, labelled_axes
from nni_compress.graph.record import Record
from nni_compress.graph.tracer import trace, unreached


@dataclass(frozen=True)
class Graph:
    """A model's groups, in the order in which it first produces them.

    Attributes:
        group_of: For each identity, the index of its group; -1 if no layer produces it.
        unit_of: For each identity, its unit within that group.
        unreached: The layers that the example input didn't run.
    """

    groups: list[Group]
    record: Record
    group_of: Labels
    unit_of: Labels
    unreached: list[str]


def analyse(model: nn.Module, dummy_input: Any, tensors: Mapping[str, TensorRef]) -> Graph:
    """Trace the model, and work out which channels must be cut together."""
    refuse_sharded(
        model,
        "tracing it with a dummy_input needs whole weights; make the pruner before fully_shard, "
        "and shrink a model that has loaded the file of export_model",
    )
    record = trace(model, dummy_input, tensors)
    ids = record.ids
    for key, reason in record.fixed_axes.items():
        if key in record.axes:
            ids.pin(record.axes[key].ids, reason)
    for name, experts in record.routed.items():
        if model.get_submodule(name) not in record.routers:
            ids.pin(experts, f"the router of {name!r} isn't one matrix with a row for each expert")
    producers = [axis.ids for axis in record.axes.values() if Role.PRODUCES in axis.roles]

    _flatten_grids(ids)
    # Split each family into parts that satisfy its balances. Where that is impossible, merge more
    # identities and start again.
    while True:
        roots = ids.roots()
        families = _families(roots, producers + ids.balances)
        balances = _open_balances(ids, roots, families)
        parts = {f: _parts(rows, np.unique(roots[families == f])) for f, rows in balances.items()}
        awkward = [
            rows for family in balances if parts[family] is None for rows in balances[family]
        ]
        if not awkward:
            break
        for rows in awkward:
            # Make every row lose the same positions. That is stricter than losing the same number,
            # but always possible.
            ids.tie(rows, 0)

    group_of, unit_of = np.full((2, ids.count), -1)
    groups: list[Group] = []
    order = np.argsort(families, kind="stable")
    ordered = families[order]
    for family in dict.fromkeys(int(families[producer[0]]) for producer in producers):
        own = order[np.searchsorted(ordered, family) : np.searchsorted(ordered, family, "right")]
        units, unit_of[own] = np.unique(roots[own], return_inverse=True)
        group_of[own] = len(groups)
        balanced = parts.get(family)
        whole = np.arange(len(units))[None]
        groups.append(
            Group(len(units), [], torch.from_numpy(whole if balanced is None else balanced))
        )

    graph = Graph(groups, record, group_of, unit_of, unreached(model, record))
    _add_members(graph)
    _add_pins(graph)
    _add_spans(graph)
    return graph


def _flatten_grids(ids: Identities) -> None:
    """Where labels could still shrink along several axes, tie all of those but the longest.

    Cutting single elements out of such a grid wouldn't leave a rectangular tensor.
    """
    roots = ids.roots()
    for grid in ids.grids:
        found = roots[grid]
        free = [axis for axis in labelled_axes(grid) if (found != found.take([0], axis)).any()]
        if len(free) > 1 and not _is_balanced(found, roots, ids.balances):
            for axis in sorted(free, key=grid.shape.__getitem__)[:-1]:
                ids.tie(grid, axis)
            roots = ids.roots()


def _is_balanced(grid: Labels, roots: Labels, balances: list[Labels]) -> bool:
    """Return whether a balance keeps the grid's rows equally long, as in an LSTM's final state."""
    rows = grid.squeeze()
    return any(np.array_equal(roots[balance], rows) for balance in balances)


def _families(roots: Labels, sets: list[Labels]) -> Labels:
    """Return a family number for each identity. The identities in each of `sets` share one."""
    pairs = [(roots[ids.ravel()], np.full(ids.size, roots[ids.flat[0]])) for ids in sets]
    return components(len(roots), pairs)[roots]


def _open_balances(ids: Identities, roots: Labels, families: Labels) -> dict[int, list[Labels]]:
    """Return the balances that still constrain the cut, keyed by family.

    A balance whose rows all consist of the same units is satisfied by any cut, and is left out.
    """
    found: dict[int, list[Labels]] = {}
    for balance in ids.balances:
        rows = roots[balance]
        if (np.sort(rows, axis=1) != np.sort(rows[0])).any():
            found.setdefault(int(families[rows.flat[0]]), []).append(rows)
    return found


def _parts(balances: list[Labels], units: Labels) -> Labels | None:
    """Split `units` into equal parts, such that cutting as many from each keeps every balance.

    Two units are in the same part if they share a row in every balance.

    Returns:
        Indices into `units`, of shape `[parts, units in each]`. None if a balance doesn't have each
        unit exactly once, or if the parts are unequal or have only one unit each.
    """
    signatures = np.zeros((len(units), len(balances)), dtype=int)
    for column, rows in enumerate(balances):
        if rows.size != len(units) or len(np.unique(rows)) != len(units):
            return None
        signatures[np.searchsorted(units, rows), column] = np.arange(len(rows))[:, None]
    _, part_of, sizes = np.unique(signatures, axis=0, return_inverse=True, return_counts=True)
    if (sizes != sizes[0]).any() or sizes[0] == 1:
        return None
    return np.argsort(part_of.ravel(), kind="stable").reshape(len(sizes), -1)


def _add_members(graph: Graph) -> None:
    """Add each parameter's and buffer's axes to their groups, and name each group's unit."""
    for (ref, _), axis in graph.record.axes.items():
        owners = graph.group_of[axis.ids]
        roles = [role for role in Role if role in axis.roles - {Role.CARRIES}] or [Role.CARRIES]
        for index in np.unique(owners[owners >= 0]):
            units = torch.from_numpy(np.where(owners == index, graph.unit_of[axis.ids], -1))
            graph.groups[index].members += [Member(ref, axis.axis, role, units) for role in roles]
    for ids, unit in graph.record.ids.named:
        if (index := graph.group_of[ids.flat[0]]) >= 0:
            graph.groups[index].unit = unit
    for ids, multiple in graph.record.ids.multiples:
        graph.groups[graph.group_of[ids.flat[0]]].multiple = multiple
    for ids, least in graph.record.ids.minimums:
        graph.groups[graph.group_of[ids.flat[0]]].least = least


def _add_pins(graph: Graph) -> None:
    """Copy the pins from identities to units, and also pin the units that no layer reads."""
    for reason, pinned in graph.record.ids.pins.items():
        ids = np.concatenate(pinned)
        owners = graph.group_of[ids]
        for index in np.unique(owners[owners >= 0]):
            graph.groups[index].pin(torch.from_numpy(graph.unit_of[ids[owners == index]]), reason)
    for group in graph.groups:
        unread = torch.ones(group.size + 1, dtype=torch.bool)
        for member in group.members:
            if member.role is Role.CONSUMES:
                unread[member.units] = False
        group.pin(unread[:-1].nonzero().flatten(), "no layer was seen to read them")


def _add_spans(graph: Graph) -> None:
    """Pin the hidden widths. That comes last, so that `Group.release` lifts no other pin."""
    for span in graph.record.spans:
        owners = graph.group_of[span.inputs]
        for index in np.unique(owners[owners >= 0]):
            group = graph.groups[index]
            units = torch.from_numpy(np.where(owners == index, graph.unit_of[span.inputs], -1))
            group.spans.append((span, units))
            if not span.norm.is_response_norm:
                group.pin(units[units >= 0], span.reason)
                group.norm_pins.append(span.reason)
