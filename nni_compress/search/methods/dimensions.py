"""What a pruner can cut: groups of coupled channels or heads, or the weights of each layer."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nni_compress.calibration.problem import LayerProblem
from nni_compress.calibration.regression import has_room_for_hessian
from nni_compress.config import values
from nni_compress.config.entries import (
    ONESHOT_KEYS,
    PATTERN_KEYS,
    ConfigList,
    Entry,
    check_entries,
    with_sparsity,
)
from nni_compress.config.schedules import cut_count
from nni_compress.errors import ConfigError
from nni_compress.execution.batches import check_dummy_input
from nni_compress.execution.tensors import TensorRef
from nni_compress.graph.groups import Role
from nni_compress.layers.layout import Axis
from nni_compress.maskers.calibrated.readers import refit_reader
from nni_compress.maskers.calibrated.refit import refit_sparse
from nni_compress.maskers.calibrated.refit_filter import ReaderScope, RefitFilterPlanner
from nni_compress.maskers.plan import Plan
from nni_compress.maskers.registry import find_masker
from nni_compress.maskers.weight_scope import WeightScope
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.pruners.binding import Binding
from nni_compress.pruners.mask_set import MaskSet
from nni_compress.search.methods.base import Counts, Floats, SearchDimension

Problems = Mapping[Wrapper, LayerProblem]

_FINEST = 1000  # the largest number of sparsities to consider for one layer's weights
_MAX_WEIGHTS = 0.99  # the highest unstructured sparsity of any layer
BLOCK, _MAX_BLOCKS = [1, 4], 0.95
# A sparse int8 layer takes about this share of the dense one's time, plus the second times its
# density. The drafts correct that for the machine. A smaller saving could be lost in the noise.
_SPARSE_TIME, _LEAST_SAVING = (0.2, 1.2), 0.2


class PrunedDimension(SearchDimension):
    """A set of layers that are pruned together, to one sparsity.

    Attributes:
        wrappers: The layers that are pruned.
        readers: The layers that are refitted to make up for the pruning. Their inputs are used to
            estimate its error.
        most: The largest number of units that may be removed.
    """

    wrappers: list[Wrapper]
    readers: list[Wrapper]
    most: int

    @property
    def name(self) -> str:
        return self.wrappers[0].label

    def entry(self, cut: int) -> Entry:
        """Return the `config_list` entry that removes exactly this many units."""
        is_plain = all(wrapper.label == wrapper.name for wrapper in self.wrappers)
        names = [w.name if is_plain else w.tensor_fqn for w in self.wrappers]
        # Use the fewest decimal places that still give this count.
        roundings = (math.ceil(cut / self.size * 10**n) / 10**n for n in range(1, 13))
        share = next(s for s in roundings if cut_count(self.size, s) == cut)
        return {"op_names" if is_plain else "tensor_fqn": names, "sparsity": share}

    @abstractmethod
    def local_errors(self, problems: Problems, cuts: Counts) -> Floats:
        """Return the estimated error at the readers for each cut, on an arbitrary scale."""

    @abstractmethod
    def rehearse(self, problems: Problems, cut: int) -> Plan:
        """Return the plan that prunes and refits this dimension, with nothing else pruned.

        `local_errors` must have been called first.
        """


class FilterDimension(PrunedDimension):
    """A group of coupled channels or attention heads, for structured pruning."""

    def __init__(self, planner: RefitFilterPlanner, scope: ReaderScope, index: int) -> None:
        self.index = index  # of its group, among those that a trace of the model finds
        self._planner, self._scope, (self._selected,) = planner, scope, scope.groups
        self.wrappers, self.readers, self.group = scope.wrappers, scope.scored, self._selected.group
        self.unit, self.size = self.group.unit, int(self._selected.units().sum())
        self._eligible = self._selected.eligible(
            torch.zeros(self.group.size), self._selected.alive()
        )
        possible = len(self.group.parts) * int(self._eligible[self.group.parts].sum(1).min())
        self.most = min(possible, cut_count(self.size, _ceiling(self.wrappers)))

    def choices(self, round_to: int | None, preferred: int) -> Counts:
        while round_to is None and preferred > 1 and self._selected.step(preferred) * 4 > self.size:
            preferred //= 2  # a narrow group would have too few choices
        step, cuts = self._selected.step(round_to or preferred), np.arange(self.most + 1)
        is_allowed = (cuts == 0) | ((self.group.size - cuts) % step == 0)
        return cuts[is_allowed]  # type: ignore[no-any-return]

    def axes(self) -> Iterator[tuple[TensorRef, Axis | None, float]]:
        for member in self.group.members:
            channels = member.per_channel(self._eligible, elsewhere=False).double().mean()
            yield member.ref, member.axis, float(channels) * self.size / int(self._eligible.sum())

    def local_errors(self, problems: Problems, cuts: Counts) -> Floats:
        for reader in filter(problems.__contains__, self.readers):
            self._planner.add_costs(problems[reader], [self._scope])
        scores = self._selected.scores(self._planner.masker.score, normalize=False)
        return _running_sums(scores[self._selected.eligible(scores, self._selected.alive())], cuts)

    def rehearse(self, problems: Problems, cut: int) -> Plan:
        plan = self._scope.plan(cut / self.size)
        for reader in filter(problems.__contains__, self.readers):
            refit_reader(reader, problems[reader], plan, is_rough=True)
        return plan


class WeightDimension(PrunedDimension):
    """The individual weights of one layer, for unstructured pruning.

    Attributes:
        stored_bits: Those of each weight, if what counts is the size of the file.
    """

    unit = "weights"
    stored_bits: int | None = None

    def __init__(self, wrapper: Wrapper) -> None:
        self.wrappers = self.readers = [wrapper]
        self.size = wrapper.shape.numel()
        self.most = cut_count(self.size, min(_ceiling(self.wrappers), _MAX_WEIGHTS))

    def choices(self, round_to: int | None, preferred: int) -> Counts:
        cuts = np.unique(np.linspace(0, self.most, _FINEST).round().astype(np.int64))
        return cuts[(cuts == 0) | (self.shares(cuts) > 0)]  # type: ignore[no-any-return]

    def shares(self, cuts: Counts) -> Floats:
        zeros, bits = super().shares(cuts), self.stored_bits
        if bits is None:
            return zeros
        # Two 4-bit weights share a byte, which goes only if both are zero.
        return np.maximum(zeros ** max(1, 8 // bits) - 1 / max(8, bits), 0)

    def axes(self) -> Iterator[tuple[TensorRef, Axis | None, float]]:
        yield self.wrappers[0].ref, None, 1.0

    def local_errors(self, problems: Problems, cuts: Counts) -> Floats:
        problem = problems[self.wrappers[0]]
        return _running_sums((problem.prior * problem.importance[..., None]).square(), cuts)

    def rehearse(self, problems: Problems, cut: int) -> Plan:
        (wrapper,), share = self.wrappers, cut / self.size
        if not wrapper.ref.is_tied:
            return refit_sparse(wrapper, problems[wrapper], share)
        scores = problems[wrapper].prior.abs().reshape(wrapper.shape)
        return WeightScope([wrapper], lambda _: scores).plan(share)


class BlockDimension(WeightDimension):
    """One layer's blocks of 1x4 weights, which the sparse kernel for integers skips."""

    unit = "1x4 blocks"

    def __init__(self, wrapper: Wrapper) -> None:
        super().__init__(wrapper)
        self.size = wrapper.shape[0] * -(-wrapper.shape[1:].numel() // BLOCK[1])
        self.most = cut_count(self.size, min(_ceiling(self.wrappers), _MAX_BLOCKS))

    def entry(self, cut: int) -> Entry:
        return super().entry(cut) | {"block_shape": BLOCK}

    def shares(self, cuts: Counts) -> Floats:
        saved = 1 - _SPARSE_TIME[0] - _SPARSE_TIME[1] * (1 - cuts / self.size)
        return np.where(saved >= _LEAST_SAVING, saved, 0)

    def local_errors(self, problems: Problems, cuts: Counts) -> Floats:
        problem = problems[self.wrappers[0]]
        squares = (problem.prior * problem.importance[..., None]).square()
        return _running_sums(F.avg_pool1d(squares, BLOCK[1], ceil_mode=True), cuts)


def _ceiling(wrappers: Sequence[Wrapper]) -> float:
    return float(min(wrapper.config["sparsity"] for wrapper in wrappers))


def _running_sums(costs: Tensor, cuts: Counts) -> Floats:
    """Return the sum of the `n` smallest costs, for each `n` in `cuts`."""
    sums = np.concatenate([[0], np.cumsum(np.sort(costs.cpu().numpy(), None), dtype=np.float64)])
    return sums[np.minimum(cuts, len(sums) - 1)]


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
    tensors: Mapping[str, TensorRef]
    exclusions: list[Entry] = field(default_factory=list)
    pins: dict[str, str] = field(default_factory=dict)

    def config_list(self, cuts: Sequence[int]) -> list[Entry]:
        return [*map(PrunedDimension.entry, self.free, map(int, cuts)), *self.exclusions]

    def pin(self, dimension: PrunedDimension, reason: str) -> None:
        """Remove a dimension from the search, and record why."""
        self.free.remove(dimension)
        self.pins[dimension.name] = reason


def find_search_space(
    model: nn.Module,
    dummy_input: Any,
    config_list: ConfigList | None,
    *,
    unstructured: bool,
    in_blocks: bool = False,
) -> SearchSpace:
    """Return the search space that `config_list` selects. Its sparsities are upper bounds."""
    algorithm = "refit" if unstructured else "refit_filter"
    entries = check_entries(
        _with_ceilings(config_list), ONESHOT_KEYS, lambda entry: with_sparsity(entry, "sparsity")
    )
    if in_blocks:
        entries = [e if e.get("exclude") else e | {"block_shape": BLOCK} for e in entries]
    if not unstructured:
        check_dummy_input(dummy_input)
    masker = find_masker(algorithm)(model, _Settings())
    binding = Binding(model, masker, entries, dummy_input, MaskSet().mask_of)
    space = SearchSpace([], algorithm, binding.tensors)
    if isinstance(planner := masker.planner, RefitFilterPlanner):
        indices = {group: index for index, group in enumerate(binding.groups or ())}
        for group in (g for s in binding.scopes if isinstance(s, ReaderScope) for g in s.groups):
            # Keep only the layers that produce the channels. One that just passes them on, like a
            # depthwise convolution, may be in other groups too.
            group.selected = [(w, m) for w, m in group.selected if m.role is Role.PRODUCES]
            if group.selected:
                index = indices.get(group.group, -1)
                space.free.append(FilterDimension(planner, planner.filter_scope([group]), index))
        if excluded := [ref.name for ref in binding.tensors.values() if ref in binding.excluded]:
            space.exclusions = [{"tensor_fqn": list(dict.fromkeys(excluded)), "exclude": True}]
    else:
        space.free += map(BlockDimension if in_blocks else WeightDimension, binding.wrappers)
        for dimension in [d for d in space.free if not has_room_for_hessian(d.wrappers[0])]:
            space.pin(dimension, "it has too many inputs for each output to be refitted")
    for dimension in [each for each in space.free if not each.most]:
        pins = dimension.group.pins if isinstance(dimension, FilterDimension) else ()
        space.pin(dimension, "; ".join(pins) or "its ceiling, or its size, leaves nothing to cut")
    return space


@dataclass
class _Settings:
    """The default settings that a masker would otherwise read from its pruner."""

    seed: int = 0
    round_to: int = 1
    global_sort: bool = False


def _with_ceilings(config_list: Any) -> Any:
    """Return `config_list` with defaults: a sparsity of 1, and the default layers if none."""
    if config_list is None:
        return [{"op_types": ["default"], "sparsity": 1.0}]
    if not isinstance(config_list, list | tuple):
        return config_list  # `check_entries` refuses it
    entries = [values.check(e, values.MAPPING, "config_list", i) for i, e in enumerate(config_list)]
    for index, entry in enumerate(entries):
        if key := next((key for key in PATTERN_KEYS if key in entry), None):
            raise ConfigError(
                f"config_list[{index}] has {key!r}, but here it only says what may be cut, with "
                "'sparsity' as a ceiling; for a pattern, use OneshotPruner with 'refit'",
                path=("config_list", index, key),
            )
    if entries and all(entry.get("exclude") for entry in entries):
        entries = [{"op_types": ["default"]}, *entries]
    return [{"sparsity": 1.0, **entry} for entry in entries]
