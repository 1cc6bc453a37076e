"""Planning cuts of single weights and of blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from nni_compress.config.schedules import cut_count
from nni_compress.execution.sharding import is_sharded
from nni_compress.maskers.patterns import SemiStructured, Weights, units_of
from nni_compress.maskers.plan import Outcome, Plan, Score, checked_scores, without_nan
from nni_compress.maskers.selection import Candidates, Source, select, select_in_rows
from nni_compress.maskers.wrapper import Wrapper


@dataclass(eq=False)
class WeightScope:
    """A `Scope` of weights: one tensor, or with `global_sort` all those of a config entry.

    Attributes:
        pointwise: The score as a function of each weight alone, if it is one. Then only a piece
            of a tensor's scores is in memory at a time.
    """

    wrappers: list[Wrapper]
    score: Score
    by_row: bool = False
    pointwise: Callable[[Tensor], Tensor] | None = None

    @property
    def scored(self) -> list[Wrapper]:
        return self.wrappers

    def plan(self, sparsity: float) -> Plan:
        layers = [units_of(wrapper, partial(self._scores, wrapper)) for wrapper in self.wrappers]
        plan, cuts, emptied = Plan(), {}, set()
        for units, mask in zip(layers, self._masks(layers, sparsity), strict=True):
            plan.cut(units.wrapper.ref, units.wrapper.as_stored(mask))
            cuts[units] = units.count_cut(mask)
            if cuts[units] == units.size and not mask.any():
                emptied.add(units)

        notes = ["ranked globally"] if len(layers) > 1 else []
        if sum(cuts.values()) > cut_count(sum(units.size for units in layers), sparsity):
            notes.append("earlier cuts stay")
        if sparsity and not any(cuts.values()):
            notes.append(f"that share of its {layers[0].unit} is less than one")
        for units, cut in cuts.items():
            own = ["no weight is left"] if units in emptied else []
            plan.outcomes[units.wrapper] = Outcome(cut, units.size, units.unit, notes + own)
        return plan

    def _scores(self, wrapper: Wrapper) -> Tensor:
        return checked_scores(self.score, wrapper, wrapper.shape, wrapper.kept)

    def _masks(self, layers: list[Weights], sparsity: float) -> Iterator[Tensor]:
        """Return the layers' masks lazily, so that a rank needs to keep only its shard of each."""
        if self.by_row and type(layers[0]) is Weights:
            return (_within_rows(units, sparsity) for units in layers)
        if isinstance(layers[0], SemiStructured) and layers[0].is_complete_at(sparsity):
            return (u.full_mask(u.score()) for u in layers if isinstance(u, SemiStructured))
        wanted = cut_count(sum(units.size for units in layers), sparsity)
        already = sum(units.count_cut(units.wrapper.kept) for units in layers)
        sources = list(map(self._source, self.wrappers, layers))
        low_memory = len(layers) > 1 and is_sharded(self.wrappers[0].ref.tensor)
        survivors = select(sources, max(0, wanted - already), low_memory=low_memory)
        return (units.mask(next(survivors)) for units in layers)

    def _source(self, wrapper: Wrapper, units: Weights) -> Source:
        if self.pointwise is None or type(units) is not Weights:
            return Source(units.size, units.candidates)
        return Source(units.size, partial(_lazy_candidates, wrapper, self.pointwise))


class _LazyScores:
    """A layer's flat scores, computed from the weights only for the part that is indexed."""

    def __init__(self, wrapper: Wrapper, function: Callable[[Tensor], Tensor]) -> None:
        self._wrapper, self._function = wrapper, function
        self._weights = wrapper.weight.flatten()
        self.device = self._weights.device

    def __len__(self) -> int:
        return len(self._weights)

    def __getitem__(self, index: slice | Tensor) -> Tensor:
        return without_nan(self._function(self._weights[index]), self._wrapper, None)


def _lazy_candidates(wrapper: Wrapper, function: Callable[[Tensor], Tensor]) -> Candidates:
    kept = wrapper.kept
    return Candidates(_LazyScores(wrapper, function), None if kept is None else kept.flatten())


def _within_rows(units: Weights, sparsity: float) -> Tensor:
    rows = units.shape[0] if len(units.shape) > 1 else 1
    scores, kept = units.score().reshape(rows, -1), units.wrapper.kept
    kept = None if kept is None else kept.reshape(rows, -1)
    return select_in_rows(scores, cut_count(scores.shape[1], sparsity), kept).view(units.shape)
