"""Finding the dimensions that a `config_list` lets a pruner cut."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from nni_compress.calibration.problem import CAREFUL_STATISTICS, LayerProblem, build_problem
from nni_compress.calibration.regression import has_room_for_hessian
from nni_compress.calibration.statistic import StatisticKinds
from nni_compress.config import values
from nni_compress.config.entries import (
    ONESHOT_KEYS,
    PATTERN_KEYS,
    ConfigList,
    Entry,
    check_entries,
    with_sparsity,
)
from nni_compress.config.resolve import SelectionError
from nni_compress.errors import ConfigError
from nni_compress.execution.batches import check_dummy_input
from nni_compress.execution.tensors import TensorRef
from nni_compress.graph.groups import EXPERTS, Role
from nni_compress.maskers.base import WeightMasker
from nni_compress.maskers.calibrated.refit_filter import ReaderScope, RefitFilterPlanner
from nni_compress.maskers.registry import find_masker
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.pruners.binding import Binding
from nni_compress.pruners.mask_set import MaskSet
from nni_compress.search.methods.dimensions import (
    BLOCK,
    BlockDimension,
    FilterDimension,
    PrunedDimension,
    WeightDimension,
)

_FOR_PATTERNS = "for a pattern, use OneshotPruner with 'refit'"


@dataclass
class SearchSpace:
    """The parts of a model that may be pruned.

    Attributes:
        free: The dimensions for which the search chooses a sparsity.
        algorithm: The name of the masker that does the pruning.
        exclusions: `config_list` entries that protect the same channels as the user's own `exclude`
            entries do.
        pins: The reason why each layer that was selected but can't be pruned is left as it is.
    """

    free: list[PrunedDimension]
    algorithm: str
    masker: WeightMasker
    tensors: Mapping[str, TensorRef]
    exclusions: list[Entry] = field(default_factory=list)
    pins: dict[str, str] = field(default_factory=dict)

    @property
    def statistics(self) -> StatisticKinds:
        return self.masker.statistics if self.algorithm == "refit_filter" else CAREFUL_STATISTICS

    def digest(self, layer: Wrapper) -> LayerProblem | None:
        """Take in a layer's statistics. Whole experts need only their scores from those."""
        if isinstance(planner := self.masker.planner, RefitFilterPlanner) and layer.unit == EXPERTS:
            planner.add_use(layer)
            return None
        return build_problem(layer)

    def config_list(self, cuts: Sequence[int]) -> list[Entry]:
        entries = (each.entry(int(cut)) for each, cut in zip(self.free, cuts, strict=True))
        return [*entries, *self.exclusions]

    def pin(self, dimension: PrunedDimension, reason: str) -> None:
        """Remove a dimension from the search, and record why."""
        self.free.remove(dimension)
        self.pins[dimension.name] = reason


def weight_space(
    model: nn.Module, config_list: ConfigList | None, *, in_blocks: bool = False
) -> SearchSpace:
    """Return the layers whose single weights, or 1x4 blocks, may be cut."""
    entries = _with_ceilings(config_list)
    if in_blocks:
        entries = [e if e.get("exclude") else e | {"block_shape": BLOCK} for e in entries]
    binding = _bind(model, "refit", entries, None)
    space = SearchSpace([], "refit", binding.masker, binding.tensors)
    space.free += map(BlockDimension if in_blocks else WeightDimension, binding.wrappers)
    for dimension in [d for d in space.free if not has_room_for_hessian(d.wrappers[0])]:
        space.pin(dimension, "it has too many inputs for each output to be refitted")
    return _without_empty(space)


def filter_space(
    model: nn.Module, dummy_input: Any, config_list: ConfigList | None, unit: str | None = None
) -> SearchSpace:
    """Return the groups of channels and heads that may be cut, or else those of another `unit`."""
    entries = _with_ceilings(config_list)
    check_dummy_input(dummy_input)
    binding = _bind(model, "refit_filter", entries, None if unit else dummy_input)
    excluded = [
        ref.name for ref in dict.fromkeys(binding.tensors.values()) if ref in binding.excluded
    ]
    exclusions = [{"tensor_fqn": excluded, "exclude": True}] if excluded else []
    if unit is not None:
        ceilings = {each.tensor_fqn: each.config["sparsity"] for each in binding.wrappers}
        entry = {"tensor_fqn": list(ceilings), "unit": unit, "sparsity": 1.0}
        try:
            binding = _bind(model, "refit_filter", [entry, *exclusions], dummy_input)
        except SelectionError:  # none of the selected layers makes such units
            return SearchSpace([], "refit_filter", binding.masker, binding.tensors)
        for wrapper in binding.wrappers:
            wrapper.config = entry | {"sparsity": ceilings[wrapper.tensor_fqn]}

    space = SearchSpace([], "refit_filter", binding.masker, binding.tensors, exclusions)
    planner = binding.masker.planner
    assert isinstance(planner, RefitFilterPlanner)
    indices = {group: index for index, group in enumerate(binding.groups or ())}
    for group in (g for s in binding.scopes if isinstance(s, ReaderScope) for g in s.groups):
        # Keep only the layers that produce the channels. One that just passes them on, like a
        # depthwise convolution, may be in other groups too.
        group.selected = [(w, m) for w, m in group.selected if m.role is Role.PRODUCES]
        if group.selected:
            index = indices.get(group.group, -1)
            space.free.append(FilterDimension(planner, planner.filter_scope([group]), index))
    return _without_empty(space)


def _bind(model: nn.Module, algorithm: str, entries: list[Entry], dummy_input: Any) -> Binding:
    masker = find_masker(algorithm)(model, _Settings())
    return Binding(model, masker, entries, dummy_input, MaskSet().mask_of)


def _without_empty(space: SearchSpace) -> SearchSpace:
    for dimension in [each for each in space.free if len(each.choices(1, 1)) < 2]:
        pins = dimension.group.pins if isinstance(dimension, FilterDimension) else ()
        space.pin(dimension, "; ".join(pins) or "its ceiling, or its size, leaves nothing to cut")
    return space


@dataclass
class _Settings:
    """The default settings that a masker would otherwise read from its pruner."""

    seed: int = 0
    round_to: int = 1
    global_sort: bool = False


def _with_ceilings(config_list: Any) -> list[Entry]:
    """Return checked entries with defaults: a sparsity of 1, and the default layers if none."""
    if config_list is None:
        return [{"op_types": ["default"], "sparsity": 1.0}]
    if isinstance(config_list, list | tuple):  # `check_entries` refuses anything else
        given = enumerate(config_list)
        entries = [values.check(entry, values.MAPPING, "config_list", i) for i, entry in given]
        for index, entry in enumerate(entries):
            if key := next((key for key in (*PATTERN_KEYS, "unit") if key in entry), None):
                remedy = "put it in methods" if key == "unit" else _FOR_PATTERNS
                raise ConfigError(
                    f"config_list[{index}] has {key!r}, but here it only says what may be cut, "
                    f"with 'sparsity' as a ceiling; {remedy}",
                    path=("config_list", index, key),
                )
        if entries and all(entry.get("exclude") for entry in entries):
            entries = [{"op_types": ["default"]}, *entries]
        config_list = [{"sparsity": 1.0, **entry} for entry in entries]
    return check_entries(config_list, ONESHOT_KEYS, lambda entry: with_sparsity(entry, "sparsity"))
