"""Binding a masker and a config to a model: the wrappers, and what is ranked with what."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn

from nni_compress.config.resolve import Selection
from nni_compress.errors import ConfigError, listing, suggest
from nni_compress.execution.tensors import TensorRef, join
from nni_compress.graph.groups import Group
from nni_compress.graph.identities import components
from nni_compress.maskers.base import (
    PrunerView,
    StructuredWeightMasker,
    WeightMasker,
    makes_own_masks,
)
from nni_compress.maskers.custom_scope import CustomScope
from nni_compress.maskers.filter_scope import SelectedGroup
from nni_compress.maskers.plan import Scope
from nni_compress.maskers.registry import find_masker
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.pruners.coupling import select_groups

_Item = TypeVar("_Item")
_PRUNER_KEYWORDS = (
    "dummy_input",
    "global_sort",
    "round_to",
    "seed",
    "statistics_batch_num",
    "process_group",
)


def make_masker(
    algorithm: Any, model: nn.Module, pruner: PrunerView, arguments: Mapping[str, Any]
) -> WeightMasker:
    """Build a masker from the keywords that its pruner didn't know, which may be misspelt."""
    kind = find_masker(algorithm)
    parameters = inspect.signature(kind).parameters
    known = [*list(parameters)[2:], *kind.config_keys]
    is_open = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if kind.__init__ is WeightMasker.__init__ or not is_open:
        for key in arguments.keys() - known:
            raise ConfigError(
                f"neither the pruner nor {kind.__name__} takes {key!r}; "
                f"{suggest(key, [*known, *_PRUNER_KEYWORDS])}",
                path=(key,),
            )
    return kind(model, pruner, **arguments)


def make_wrappers(
    selection: Selection,
    tensors: Mapping[str, TensorRef],
    mask_of: Callable[[TensorRef], Tensor | None],
) -> list[Wrapper]:
    wrappers = []
    for candidate, entry in selection.pruned:
        place, bias = candidate.place, candidate.layout.bias
        bias_ref = tensors[join(place.module_name, bias)] if bias else None
        wrappers.append(
            Wrapper(place, candidate.layout, tensors[place.name], bias_ref, entry, mask_of)
        )
    return wrappers


def masker_defaults(masker: WeightMasker, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The value of each of the masker's config keys in an entry that doesn't set it."""
    parameters = inspect.signature(type(masker)).parameters.values()
    declared = {p.name: p.default for p in parameters if p.default is not p.empty}
    stored = {key: getattr(masker, key) for key in masker.config_keys if hasattr(masker, key)}
    known = declared | dict(arguments) | stored
    return {key: known[key] for key in masker.config_keys if key in known}


def make_scopes(
    masker: WeightMasker,
    wrappers: Sequence[Wrapper],
    tensors: Mapping[str, TensorRef],
    groups: Sequence[Group] | None,
    *,
    global_sort: bool,
) -> list[Scope]:
    """Divide the wrappers into the sets that are ranked together.

    Args:
        groups: The model's coupled channels, if it was traced.
    """
    if makes_own_masks(masker):
        return [
            CustomScope(wrapper, partial(ask_masker, masker, wrapper, index), tensors)
            for index, wrapper in enumerate(wrappers)
        ]
    if isinstance(masker, StructuredWeightMasker):
        selected = select_groups(masker, wrappers, groups)
        pools = _pools(selected, lambda group: [*group.wrappers, *_entries_of(group) * global_sort])
        return [masker._filter_scope(pool) for pool in pools]
    return [
        masker._weight_scope(pool)
        for pool in _pools(wrappers, lambda wrapper: [id(wrapper.config)] * global_sort)
    ]


def ask_masker(masker: WeightMasker, wrapper: Wrapper, index: int, sparsity: float) -> Any:
    """Call `calc_mask`, which a user may have written without `wrapper_idx`."""
    if len(inspect.signature(masker.calc_mask).parameters) == 2:
        return masker.calc_mask(sparsity, wrapper)
    return masker.calc_mask(sparsity, wrapper, wrapper_idx=index)


def _entries_of(group: SelectedGroup) -> list[frozenset[int]]:
    return [frozenset(id(wrapper.config) for wrapper in group.wrappers)]


def _pools(items: Sequence[_Item], keys: Callable[[_Item], Iterable[Any]]) -> list[list[_Item]]:
    """Put items together that have a key in common, directly or through others."""
    first: dict[Any, int] = {}
    pairs = [(i, first.setdefault(key, i)) for i, item in enumerate(items) for key in keys(item)]
    links = np.array(pairs, dtype=int).reshape(-1, 2)
    pools: dict[int, list[_Item]] = {}
    for item, root in zip(items, components(len(items), [(links[:, 0], links[:, 1])]), strict=True):
        pools.setdefault(root, []).append(item)
    return list(pools.values())


def find_wrapper(
    name: str, wrappers: Sequence[Wrapper], tensors: Mapping[str, TensorRef]
) -> Wrapper:
    ref = tensors.get(name) or tensors.get(f"{name}.weight")
    found = [w for w in wrappers if w.ref is ref] or [w for w in wrappers if w.name == name]
    if len(found) == 1:
        return found[0]
    if found:
        names = listing(wrapper.tensor_fqn for wrapper in found)
        raise ConfigError(f"{name!r} has several pruned tensors; ask for one of {names}")
    labels = [wrapper.label for wrapper in wrappers]
    raise ConfigError(f"this pruner doesn't prune {name!r}; {suggest(name, labels)}")
