"""Planning cuts of single weights and of blocks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from nni_compress.maskers.patterns import Weights, units_of
from nni_compress.maskers.plan import Outcome, Plan, Score, checked_scores, without_nan
from nni_compress.maskers.selection import Candidates, Source, select, select_in_rows
from nni_compress.schedules import cut_count
from nni_compress.wrapper import Wrapper


@dataclass(eq=False)
class WeightScope:
    """One tensor, or under `global_sort` all those of a config entry.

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
        masks = self._masks(layers, sparsity)
        cuts = [units.count_cut(mask) for units, mask in zip(layers, masks, strict=True)]

        notes = ["ranked globally"] if len(layers) > 1 else []
        if sum(cuts) > cut_count(sum(units.size for units in layers), sparsity):
            notes.append("earlier cuts stay")
        if sparsity and not any(cuts):
            notes.append(f"that share of its {layers[0].unit} is less than one")
        plan = Plan()
        for wrapper, units, mask, cut in zip(self.wrappers, layers, masks, cuts, strict=True):
            plan.cut(wrapper.ref, wrapper.as_stored(mask))
            emptied = ["no weight is left"] if cut == units.size and not mask.any() else []
            plan.outcomes[wrapper] = Outcome(cut, units.size, units.unit, notes + emptied)
        return plan

    def _scores(self, wrapper: Wrapper) -> Tensor:
        return checked_scores(self.score, wrapper, wrapper.weight.shape, wrapper.kept)

    def _masks(self, layers: list[Weights], sparsity: float) -> list[Tensor]:
        if self.by_row and type(layers[0]) is Weights:
            return [_within_rows(units, sparsity) for units in layers]
        unranked = [mask for units in layers if (mask := units.unranked_mask(sparsity)) is not None]
        if unranked:
            return unranked
        wanted = cut_count(sum(units.size for units in layers), sparsity)
        already = sum(units.count_cut(units.kept) for units in layers)
        sources = list(map(self._source, self.wrappers, layers))
        survivors = select(sources, max(0, wanted - already))
        return [units.mask(survivors.pop(0)) for units in layers]

    def _source(self, wrapper: Wrapper, units: Weights) -> Source:
        if self.pointwise is None or type(units) is not Weights:
            return Source(units.size, units.candidates)
        return Source(units.size, partial(_lazy_candidates, wrapper, self.pointwise))


class _LazyScores:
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
    scores = units.score().reshape(rows, -1)
    kept = None if units.kept is None else units.kept.reshape(rows, -1)
    return select_in_rows(scores, cut_count(scores.shape[1], sparsity), kept).view(units.shape)
