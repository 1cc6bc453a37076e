"""Work out which of a model's tensors a `config_list` selects, and which entry applies to each."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from nni_compress.config.entries import SELECTORS, Entry
from nni_compress.errors import ConfigError, inside, listing, suggest
from nni_compress.execution.tensors import Place, TensorRef
from nni_compress.execution.torch_private import parameter_slots
from nni_compress.layers.adapter import adapter_for, kind_of, type_names, weights_of
from nni_compress.layers.experts import is_output_of_experts
from nni_compress.layers.layout import Kind, WeightLayout
from nni_compress.layers.obstacles import obstacle

_RANKS = {None: 0, "hidden": 1, "experts": 2}


class SelectionError(ConfigError):
    """The config is well formed, but doesn't fit this model."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """A tensor that an entry might select. A tied tensor has a candidate for each of its names."""

    place: Place
    layout: WeightLayout
    # The layers whose name or type can select it, as (name, module). The weight of `out_proj` is
    # also owned by its attention layer. A parameter that isn't a layer's weight, such as a bias,
    # has no owners, so only `tensor_fqn` can select it for pruning.
    owners: tuple[tuple[str, nn.Module], ...]


@dataclass(frozen=True)
class Selection:
    """The tensors that a `config_list` selects.

    Attributes:
        pruned: The tensors to prune, in the model's order, each with the entry that applies to it.
        excluded: The tensors whose last matching entry is an exclusion.
    """

    pruned: list[tuple[Candidate, Entry]]
    excluded: set[TensorRef]


def resolve(
    model: nn.Module,
    tensors: Mapping[str, TensorRef],
    entries: Sequence[Entry],
    default_kinds: Collection[Kind],
    base: Entry | None = None,
    hidden: Collection[TensorRef] | None = None,
) -> Selection:
    """Match the entries against the model. For each tensor, the last entry that matches wins.

    Args:
        default_kinds: The kinds of layer that `op_types: [default]` stands for.
        base: An entry of ours that comes before the user's. It may match nothing.
        hidden: The weights that write to a hidden width, if the model was traced.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    candidates = list(_candidates(modules))
    winners: dict[Candidate, int] = {}
    for index, entry in enumerate(entries):
        with inside("config_list", index):
            _check_names(entry, modules, candidates)
            matched = _matches(entry, candidates, default_kinds)
            if not entry.get("exclude"):
                _check_matched(entry, matched, modules)
            if "unit" in entry:
                matched = _makers(entry["unit"], matched, tensors, hidden)
        if not entry.get("exclude"):
            # A layer that stands for experts or a hidden width has no other filters to lose.
            rank = _rank(entry)
            matched = [c for c in matched if c not in winners or _rank(entries[winners[c]]) <= rank]
        winners.update(dict.fromkeys(matched, index))
    if base is not None:
        usable = (c for c in candidates if c.place.name in tensors)
        winners = dict.fromkeys(_matches(base, list(usable), default_kinds), -1) | winners
        entries = [*entries, base]

    by_tensor: dict[TensorRef, list[Candidate]] = {}
    for candidate in filter(winners.__contains__, candidates):
        place, index = candidate.place, winners[candidate]
        if not entries[index].get("exclude"):
            _check_usable(place, index)
        if place.name in tensors:
            by_tensor.setdefault(tensors[place.name], []).append(candidate)

    selection = Selection([], set())
    for ref, aliases in by_tensor.items():
        pruned = [alias for alias in aliases if not entries[winners[alias]].get("exclude")]
        if not pruned:
            selection.excluded.add(ref)
        elif len(pruned) == len(aliases):
            winner = max(pruned, key=winners.__getitem__)
            selection.pruned.append((winner, entries[winners[winner]]))
        else:
            raise _tie_error(pruned[0], next(a for a in aliases if a not in pruned), winners)
    return selection


def _rank(entry: Entry) -> int:
    return 0 if entry.get("exclude") else _RANKS[entry.get("unit")]


def _makers(
    unit: str,
    matched: Sequence[Candidate],
    tensors: Mapping[str, TensorRef],
    hidden: Collection[TensorRef] | None,
) -> list[Candidate]:
    """Return the candidates whose filters stand for whole experts, or for a hidden width."""
    if unit == "experts":
        found = [c for c in matched if is_output_of_experts(c.place.module, c.place.attribute)]
        lacking = "no experts as transformers stores them, with all of a layer's in one tensor"
    elif hidden is None:
        raise ConfigError("'unit': 'hidden' needs a pruner, on the whole model", path=("unit",))
    else:
        found = [c for c in matched if tensors.get(c.place.name) in hidden]
        lacking = "no layer whose outputs a LayerNorm or an RMSNorm spans"
    if not found:
        raise SelectionError(f"'unit' is {unit!r}, but the entry matches {lacking}", path=("unit",))
    return found


def _candidates(modules: Mapping[str, nn.Module]) -> Iterator[Candidate]:
    """Yield a candidate for each layer's weights, and for each of its other parameters."""
    for name, module in modules.items():
        owners = [(name, module)]
        parent = name.rpartition(".")[0]
        if name and adapter_for(modules[parent]).runs_children:
            owners.append((parent, modules[parent]))
        weights = {weight.attribute: weight for weight in weights_of(module)}
        for attribute, weight in weights.items():
            yield Candidate(Place(module, name, attribute), weight, tuple(owners))
        for attribute, parameter in parameter_slots(module).items():
            if parameter is not None and attribute not in weights:
                yield Candidate(Place(module, name, attribute), WeightLayout(attribute), ())


def _named(name: str, patterns: Iterable[str]) -> bool:
    """Return whether `name` equals one of the patterns, or matches it as a glob."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def _matches(
    entry: Entry, candidates: Sequence[Candidate], default_kinds: Collection[Kind]
) -> list[Candidate]:
    """Return the candidates that an entry selects.

    A candidate must pass every selector that the entry has, except that either of `op_names` and
    `op_partial_names` is enough.
    """
    excluding = entry.get("exclude", False)
    names = entry.get("op_names", [])
    # Excluding a container excludes what is in it.
    patterns = [*names, *(f"{name}.*" for name in names if excluding)]

    def has_type(module: nn.Module) -> bool:
        wanted = entry["op_types"]
        is_default = "default" in wanted and kind_of(module) in default_kinds
        return is_default or not set(wanted).isdisjoint(type_names(module))

    def has_name(name: str) -> bool:
        partial = entry.get("op_partial_names", [])
        return _named(name, patterns) or any(part in name for part in partial)

    def selects(candidate: Candidate) -> bool:
        owners = candidate.owners
        if "tensor_fqn" in entry:
            if not _named(candidate.place.name, entry["tensor_fqn"]):
                return False
            owners = owners or ((candidate.place.module_name, candidate.place.module),)
        elif excluding:
            owners = owners or ((candidate.place.module_name, candidate.place.module),)
        by_name = "op_names" in entry or "op_partial_names" in entry
        return (
            bool(owners)
            and ("op_types" not in entry or any(has_type(module) for _, module in owners))
            and (not by_name or any(has_name(name) for name, _ in owners))
        )

    matched = list(filter(selects, candidates))
    if excluding or "op_types" in entry or "tensor_fqn" in entry:
        return matched
    # The entry selects by name alone. A pattern such as "encoder.*" then leaves out the kinds of
    # layer that aren't usually pruned, such as norms, unless it matches nothing else. A layer that
    # is named exactly is always included.
    usual = {*default_kinds, Kind.RECURRENT} if Kind.FILTERS in default_kinds else default_kinds
    intended = [c for c in matched if c.layout.kind in usual or c.place.module_name in names]
    return intended or matched


def _check_names(
    entry: Entry, modules: Mapping[str, nn.Module], candidates: Sequence[Candidate]
) -> None:
    """Check that every name and type in the entry exists.

    Exclusions are checked too, since a typo in one would otherwise go unnoticed.
    """
    names = [name for name in modules if name]
    for pattern in entry.get("op_names", []):
        if any(candidate.place.name == pattern for candidate in candidates):
            raise SelectionError(
                f"'op_names' has the parameter {pattern!r}; put it in 'tensor_fqn'",
                path=("op_names",),
            )
        if not any(_named(name, [pattern]) for name in modules):
            raise _unknown("op_names", pattern, "layer", names)
    for part in entry.get("op_partial_names", []):
        if not any(part in name for name in names):
            pieces = [piece for name in names for piece in name.split(".")]
            raise _unknown("op_partial_names", part, "layer", [*pieces, *names])
    parameters = [candidate.place.name for candidate in candidates]
    for pattern in entry.get("tensor_fqn", []):
        if not any(_named(name, [pattern]) for name in parameters):
            raise _unknown("tensor_fqn", pattern, "parameter", parameters)
    if "op_types" in entry:
        # The model needn't contain a type from `torch.nn`, or transformers' Conv1D, so that one
        # config can serve several models.
        types = ["default", *(name for m in modules.values() for name in type_names(m))]
        for name in entry["op_types"]:
            if name not in types and name != "Conv1D" and not isinstance(vars(nn).get(name), type):
                raise _unknown("op_types", name, "type", [*types, *nn.modules.__all__])


def _unknown(key: str, name: str, noun: str, known: Iterable[str]) -> ConfigError:
    return SelectionError(
        f"{key!r} has {name!r}, but the model has no such {noun}; {suggest(name, known)}",
        path=(key,),
    )


def _check_matched(
    entry: Entry, matched: Sequence[Candidate], modules: Mapping[str, nn.Module]
) -> None:
    """Check that a pruning entry matches something, and names no layer that lacks a weight."""
    if "tensor_fqn" not in entry:
        for name in entry.get("op_names", []):
            if name in modules and not weights_of(modules[name]):
                is_container = next(modules[name].parameters(), None) is not None
                remedy = f"write '{name}.*' for the layers in it" if is_container else "remove it"
                raise SelectionError(
                    f"'op_names' has {name!r}, a {type(modules[name]).__name__}, which has no "
                    f"weight of its own; {remedy}",
                    path=("op_names",),
                )
    if not matched:
        selectors = {key: entry[key] for key in SELECTORS if key in entry}
        present = (type(m).__name__ for m in modules.values() if weights_of(m))
        raise SelectionError(
            f"{selectors} matches no weight; the model's layers with weights are of the types "
            f"{listing(present, limit=12) or '(none)'}"
        )


def _entry_name(index: int) -> str:
    return "the default" if index < 0 else f"config_list[{index}]"


def _check_usable(place: Place, index: int) -> None:
    if reason := obstacle(place.module, place.attribute):
        raise ConfigError(
            f"{_entry_name(index)} selects {place.name!r}, which {reason}, or exclude it",
            path=("config_list", index),
        )


def _tie_error(
    pruned: Candidate, excluded: Candidate, winners: Mapping[Candidate, int]
) -> ConfigError:
    """Return the error for a tied tensor that is pruned by one name and excluded by another."""
    return ConfigError(
        f"{_entry_name(winners[pruned])} selects {pruned.place.name!r} and "
        f"config_list[{winners[excluded]}] excludes {excluded.place.name!r}, but they are tied: "
        "one tensor under two names; select both or exclude both",
        path=("config_list", winners[excluded]),
    )


def select_modules(model: nn.Module, entry: Entry) -> list[str]:
    """Return the names of the modules that an entry selects, whether they have weights or not."""
    modules = dict(model.named_modules())
    candidates = [
        Candidate(Place(module, name, ""), WeightLayout(""), ((name, module),))
        for name, module in modules.items()
    ]
    _check_names(entry, dict(model.named_modules(remove_duplicate=False)), [])
    return [each.place.module_name for each in _matches(entry, candidates, {Kind.FILTERS})]
