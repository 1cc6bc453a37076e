"""The method `depth`, which drops whole blocks, or their attention or feed-forward half."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch

from nni_compress.execution.tensors import TensorRef, index_tensors
from nni_compress.layers.blocks import is_inside
from nni_compress.maskers.plan import Plan
from nni_compress.search.methods.base import (
    Bundle,
    Counts,
    Cuts,
    ErrorCurve,
    Method,
    Predict,
    SearchDimension,
    Subject,
    Work,
)
from nni_compress.search.methods.compensation import compensating_plan
from nni_compress.search.methods.dimensions import find_search_space
from nni_compress.search.methods.error_meter import ErrorMeter
from nni_compress.support.progress import progress
from nni_compress.surgery.depth import Part, drop_edits, find_parts, skipping
from nni_compress.surgery.edits import Surgery

# A width's error is measured with only its readers refitted. In the real model all later layers
# make up for it too, which leaves about two thirds. A part's error has had that help already.
_AGAINST_WIDTH = 1.5


class PartDimension(SearchDimension):
    """A block or a branch, which stays or goes."""

    size = 1

    def __init__(self, part: Part, tensors: Mapping[str, TensorRef]) -> None:
        self.part, self.unit = part, "block" if part.is_block else "branch"
        self.refs = [ref for name, ref in tensors.items() if is_inside(name, [part.name])]

    @property
    def name(self) -> str:
        return self.part.name

    def choices(self, round_to: int | None, preferred: int) -> Counts:
        return np.arange(2)

    def axes(self) -> Iterator[tuple[TensorRef, Hashable, float]]:
        return ((ref, self.unit, 1.0) for ref in self.refs)


class Depth(Method):
    """Drops parts in the order of their measured damage, and refits the projections after them.

    The errors of two parts don't add up, least of all those of neighbours. So the parts are put on
    a *ladder*, and each gets the error that it adds to those below it.
    """

    name = "depth"

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        model, tensors = subject.dense, index_tensors(subject.dense)
        fixed = _not_selected(subject)
        self._candidates = [
            PartDimension(part, tensors)
            for part in find_parts(model, subject.dummy_input)
            if (part.is_block or not subject.goal.uniform)
            and not any(is_inside(name, [part.name]) for name in fixed)
        ]
        self._ladder: list[PartDimension] = []
        for dimension in sorted(self._candidates, key=lambda each: each.part.is_block)[::-1]:
            if self._may_drop(dimension.part):  # until `measure`, this is as deep as any ladder
                self._ladder.append(dimension)
        if not self._ladder:
            self.pins[type(model).__name__] = "it has no stack of blocks that could lose one"

    def bundles(self) -> list[Bundle]:
        return [Bundle([dimension]) for dimension in self._ladder]

    def dimensions(self) -> list[SearchDimension]:
        return list(self._candidates)

    def _may_drop(self, part: Part) -> bool:
        """A stack keeps one block. The second branch of a block goes with the block itself."""
        gone = [dimension.part for dimension in self._ladder]
        if not part.is_block:
            return all(each.block != part.block for each in gone)
        count = len(list(self.subject.dense.get_submodule(part.stack).children()))
        lost = sum(each.is_block and each.stack == part.stack for each in gone)
        return part not in gone and count - lost > 1

    def measure(self, meter: ErrorMeter, predict: Predict) -> Mapping[SearchDimension, ErrorCurve]:
        totals = self._climb(meter, predict)
        gain = 1.0
        if self._ladder and len(self.subject.goal.methods) > 1:  # the others' are after a refit
            middle = (len(self._ladder) + 1) // 2
            parts = _parts(self._ladder[:middle])
            plan = compensating_plan(self.subject.dense, parts, meter.remaining)
            gain = min(1, self._error(meter, parts, plan) / max(totals[middle], 1e-30))
        if "width" in self.subject.goal.methods:
            gain *= _AGAINST_WIDTH
        # A part that happened to cancel some error mustn't be taken without those below it.
        costs = [
            sum(predict(dict.fromkeys(self._ladder[:n], 1)).values()) for n in range(len(totals))
        ]
        saved = np.maximum(-np.diff(costs), 1e-12)
        rates = np.maximum.accumulate(np.maximum(np.diff(totals) / saved, 1e-30))
        errors = gain * rates * saved * (1 + 1e-6 * np.arange(len(rates)))
        return {
            dimension: ErrorCurve(np.arange(2), np.array([0, error]))
            for dimension, error in zip(self._ladder, errors, strict=True)
        }

    def _climb(self, meter: ErrorMeter, predict: Predict) -> list[float]:
        """Build the ladder greedily, and return the error at each height from 0.

        Every part is measured alone at first. After that only the most promising is measured
        again, until one stays in the lead. The ladder ends where it alone overshoots the budgets.
        """
        self._ladder, totals, budgets = [], [0.0], self.subject.goal.budgets
        errors: dict[PartDimension, float] = {}
        rates: dict[PartDimension, float] = {}

        def attempt(dimension: PartDimension) -> None:
            below, above = self._ladder, [*self._ladder, dimension]
            errors[dimension] = self._error(meter, _parts(above), Plan())
            before, after = (sum(predict(dict.fromkeys(e, 1)).values()) for e in (below, above))
            rates[dimension] = (errors[dimension] - totals[-1]) / max(before - after, 1e-12)

        for dimension in progress(self._candidates, "trying to drop", "part"):
            attempt(dimension)
        while left := [each for each in rates if self._may_drop(each.part)]:
            if (best := min(left, key=rates.__getitem__)) not in errors:
                attempt(best)
                continue
            self._ladder.append(best)
            totals.append(errors[best])
            errors.clear()
            # A latency is predicted only roughly, so there the whole ladder may be needed.
            costs = predict(dict.fromkeys(self._ladder[:-1], 1))
            if budgets and all(k != "latency" and costs[k] <= budgets[k] for k in budgets):
                break
        return totals

    def _error(self, meter: ErrorMeter, parts: Sequence[Part], plan: Plan) -> float:
        with skipping(self.subject.dense, parts):
            return meter.error(plan, [part.name for part in parts])

    @torch.no_grad()
    def apply(self, work: Work, cuts: Cuts) -> bool:
        if not (parts := _parts([each for each in self._ladder if cuts.get(each)])):
            return False
        if work.calibration is not None:
            for ref, value in compensating_plan(work.model, parts, work.calibration).values.items():
                ref.tensor.copy_(value)
        before = dict(work.model.named_modules())
        work.model = Surgery(drop_edits(work.model, parts)).apply(work.model)
        now = {module: name for name, module in work.model.named_modules()}
        work.rename = partial(_renamed, {name: now.get(each) for name, each in before.items()})
        return True


def _parts(dimensions: Sequence[PartDimension]) -> list[Part]:
    """Return their parts, without the branches of blocks that go as a whole."""
    names = {dimension.name for dimension in dimensions}
    return [each.part for each in dimensions if each.part.is_block or each.part.block not in names]


def _renamed(modules: Mapping[str, str | None], name: str) -> str | None:
    if name in modules:
        return modules[name]
    path, _, attribute = name.rpartition(".")
    return modules[path] and f"{modules[path]}.{attribute}" if path else name


def _not_selected(subject: Subject) -> list[str]:
    """Return the weights that `config_list` protects, by leaving them out or by a ceiling."""
    if subject.config_list is None:
        return []
    every, chosen = (
        find_search_space(subject.dense, None, entries, unstructured=True).free
        for entries in (None, subject.config_list)
    )
    free = {w.ref.name for each in chosen for w in each.wrappers if w.config["sparsity"] == 1}
    return [w.ref.name for each in every for w in each.wrappers if w.ref.name not in free]
