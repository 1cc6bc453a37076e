"""Binding a masker and a config to a model: what is pruned, and what is ranked together."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial
from typing import Any

from torch import nn

from nni_compress.config.entries import Entry
from nni_compress.config.resolve import resolve
from nni_compress.errors import ConfigError, listing, suggest
from nni_compress.execution.tensors import TensorRef, index_tensors
from nni_compress.graph.analysis import analyse
from nni_compress.graph.groups import EXPERTS, HIDDEN, OWN_OUTPUTS, Group, Role
from nni_compress.layers.routers import find_mixtures
from nni_compress.maskers.base import StructuredWeightMasker, WeightMasker, makes_own_masks
from nni_compress.maskers.custom_scope import CustomScope
from nni_compress.maskers.plan import Scope
from nni_compress.maskers.planner import RankingSettings
from nni_compress.maskers.registry import find_masker
from nni_compress.maskers.wrapper import MaskLookup, Wrapper
from nni_compress.pruners import checks

_PRUNER_KEYWORDS = (
    "dummy_input",
    "global_sort",
    "round_to",
    "seed",
    "statistics_batch_num",
    "process_group",
)


class Binding:
    """A masker and validated config entries, resolved against a model. It changes nothing.

    Attributes:
        tensors: The index of the model's parameters and buffers.
        wrappers: One for each selected tensor, in the model's order.
        excluded: The tensors that an entry excludes.
        groups: The model's coupled channels. It is None unless a filter masker had an example.
        routers: Those of the mixtures that lose whole experts.
        scopes: The sets of wrappers that are ranked together.
    """

    def __init__(
        self,
        model: nn.Module,
        masker: WeightMasker,
        entries: Sequence[Entry],
        dummy_input: Any,
        mask_of: MaskLookup,
    ) -> None:
        self.model, self.masker, self.tensors = model, masker, index_tensors(model)
        scores_filters = isinstance(masker, StructuredWeightMasker) and not makes_own_masks(masker)
        is_traced = scores_filters and dummy_input is not None
        trace = cache(lambda: analyse(model, dummy_input, self.tensors).groups)
        hidden = None
        if is_traced and any(entry.get("unit") == HIDDEN for entry in entries):
            members = (member for group in trace() if group.is_hidden for member in group.members)
            hidden = {member.ref for member in members if member.role is Role.PRODUCES}
        kinds = masker.planner.default_kinds
        selection = resolve(model, self.tensors, entries, kinds, hidden=hidden)
        checks.warn_of_adapters(model, selection)
        self.excluded = selection.excluded
        self.wrappers = [
            Wrapper.of(candidate.place, candidate.layout, self.tensors, entry, mask_of)
            for candidate, entry in selection.pruned
        ]
        checks.check_layers(masker, self.wrappers)
        self.groups: list[Group] | None = trace() if is_traced else None
        _release_hidden(self.groups or (), self.wrappers)
        _pin_excluded(self.groups or (), self.excluded)
        dropping = {wrapper.module for wrapper in self.wrappers if wrapper.unit == EXPERTS}
        self.routers = [each.router for each in find_mixtures(model) if each.experts in dropping]
        self.scopes = self.scopes_of(self.wrappers)

    def scopes_of(self, wrappers: Sequence[Wrapper]) -> list[Scope]:
        if not makes_own_masks(self.masker):
            return self.masker.planner.scopes(wrappers, self.groups, self.tensors)
        return [CustomScope(w, partial(self.ask_masker, w), self.tensors) for w in wrappers]

    def ask_masker(self, wrapper: Wrapper, sparsity: float) -> Any:
        """Call the masker's `calc_mask`, which a user may have written without `wrapper_idx`."""
        if len(inspect.signature(self.masker.calc_mask).parameters) == 2:
            return self.masker.calc_mask(sparsity, wrapper)
        return self.masker.calc_mask(sparsity, wrapper, wrapper_idx=self.wrappers.index(wrapper))

    def find_wrapper(self, name: str) -> Wrapper:
        """Return the wrapper for the name of a module or of a tensor."""
        ref = self.tensors.get(name) or self.tensors.get(f"{name}.weight")
        found = [wrapper for wrapper in self.wrappers if wrapper.ref is ref]
        found = found or [wrapper for wrapper in self.wrappers if wrapper.name == name]
        if len(found) == 1:
            return found[0]
        if found:
            names = listing(wrapper.tensor_fqn for wrapper in found)
            raise ConfigError(f"{name!r} has several pruned tensors; ask for one of {names}")
        labels = [wrapper.label for wrapper in self.wrappers]
        raise ConfigError(f"this pruner doesn't prune {name!r}; {suggest(name, labels)}")


def _release_hidden(groups: Sequence[Group], wrappers: Sequence[Wrapper]) -> None:
    asked = {wrapper.ref for wrapper in wrappers if wrapper.unit == HIDDEN}
    for group in groups:
        if any(each.ref in asked and each.role is Role.PRODUCES for each in group.members):
            group.release()


def _pin_excluded(groups: Sequence[Group], excluded: Collection[TensorRef]) -> None:
    """Keep the outputs of excluded layers from being cut along with the layers coupled to them."""
    for group in groups:
        for member in group.members:
            if member.ref in excluded and member.role in OWN_OUTPUTS:
                name = member.ref.places[0].module_name
                group.pin(member.units[member.units >= 0], f"coupled to the excluded {name!r}")


def make_masker(
    algorithm: Any, model: nn.Module, pruner: RankingSettings, arguments: Mapping[str, Any]
) -> WeightMasker:
    """Build a masker from the keywords that its pruner didn't know, which may be misspelt."""
    kind = find_masker(algorithm)
    parameters = inspect.signature(kind).parameters
    known = [*list(parameters)[2:], *kind.config_keys]
    is_open = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    unknown = [key for key in arguments if key not in known]
    if unknown and (kind.__init__ is WeightMasker.__init__ or not is_open):
        raise ConfigError(
            f"neither the pruner nor {kind.__name__} takes {unknown[0]!r}; "
            f"{suggest(unknown[0], [*known, *_PRUNER_KEYWORDS])}",
            path=(unknown[0],),
        )
    return kind(model, pruner, **arguments)


def masker_defaults(masker: WeightMasker, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the value of each of the masker's config keys, for entries that don't set it."""
    parameters = inspect.signature(type(masker)).parameters.values()
    declared = {p.name: p.default for p in parameters if p.default is not p.empty}
    stored = {key: getattr(masker, key) for key in masker.config_keys if hasattr(masker, key)}
    known = declared | dict(arguments) | stored
    return {key: known[key] for key in masker.config_keys if key in known}
