"""The method `depth`, which drops whole blocks, or their attention or feed-forward half."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nni_compress.execution.batches import first_tensor
from nni_compress.execution.tensors import TensorRef, index_tensors
from nni_compress.execution.watching import hooked
from nni_compress.layers.blocks import is_inside
from nni_compress.maskers.plan import Plan
from nni_compress.profiling.gradients import Sample, effects_of, mean_square
from nni_compress.search.methods.base import (
    Advisor,
    Bundle,
    Counts,
    Curves,
    Cuts,
    ErrorCurve,
    Method,
    SearchDimension,
    Subject,
    Work,
)
from nni_compress.search.methods.compensation import compensating_plan
from nni_compress.search.methods.error_meter import ErrorMeter
from nni_compress.search.methods.space import weight_space
from nni_compress.support.progress import progress
from nni_compress.surgery.depth import Part, drop_edits, find_parts, skipping
from nni_compress.surgery.edits import Surgery

_MANY_TRIALS = 48  # the most, if no other method can meet the budgets
_DEARER = 2  # a rung that costs so many times what other methods do is the last
_NEAREST = 2  # layers that make up for a part while it is judged, as its readers do for a width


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

    @classmethod
    def is_wanted(cls, subject: Subject) -> bool:
        return super().is_wanted(subject) and subject.on_disk is None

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
        self._effects = defaultdict[tuple[PartDimension, Sample], list[Tensor]](list)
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

    def measure(self, meter: ErrorMeter, advisor: Advisor) -> Curves:
        totals = self._climb(meter, advisor)
        # A part that happened to cancel some error mustn't be taken without those below it.
        costs = [_cost(advisor, self._ladder[:height]) for height in range(len(totals))]
        saved = np.maximum(-np.diff(costs), 1e-12)
        rates = np.maximum.accumulate(np.maximum(np.diff(totals) / saved, 1e-30))
        errors = rates * saved * (1 + 1e-6 * np.arange(len(rates)))
        return {
            dimension: ErrorCurve(np.arange(2), np.array([0, error]))
            for dimension, error in zip(self._ladder, errors, strict=True)
        }

    def _climb(self, meter: ErrorMeter, advisor: Advisor) -> list[float]:
        """Build the ladder greedily, and return the error at each height from 0.

        Every part starts with an estimate. The most promising is tried on top of the ladder, until
        one stays in the lead, or the trials are used up. The ladder ends where it alone overshoots
        the budgets, or where it costs more than the other methods do.
        """
        self._ladder, budgets = [], self.subject.goal.budgets
        estimates = self._estimates(meter)
        known, tried = set[PartDimension](), set[PartDimension]()  # ever, and at this height
        added, totals, gain = dict(estimates), [0.0], 1.0
        misses: list[float] = []
        trials = meter.trials if advisor.has_alternative else _MANY_TRIALS
        whole = _cost(advisor, [])
        saved = {each: whole - _cost(advisor, [each]) for each in self._candidates}
        while left := [each for each in added if self._may_drop(each.part)]:
            best = min(left, key=lambda each: added[each] / max(saved[each], 1e-12))
            if best not in tried and len(misses) < trials:
                error = self._error(meter, _parts([*self._ladder, best]), Plan()) - totals[-1]
                misses.append(error / max(estimates[best], 1e-30))
                known.add(best)
                usual = max(float(np.median(misses)), 1.0)  # the others' estimates are low too
                added |= {d: usual * e for d, e in estimates.items() if d not in known}
                added[best] = error
                tried.add(best)
                continue
            if not self._ladder and len(self.subject.goal.methods) > 1:
                gain = self._left_by_refit(meter, best, added[best])
            self._ladder.append(best)
            totals.append(totals[-1] + added[best])
            tried.clear()
            for each in (d for d in left if d.part.block == best.part.block):
                saved[each] = _cost(advisor, self._ladder) - _cost(advisor, [*self._ladder, each])
            # A latency is predicted only roughly, so there the whole ladder may be needed.
            costs = advisor.predicted(dict.fromkeys(self._ladder[:-1], 1))
            is_enough = budgets and all(k != "latency" and costs[k] <= budgets[k] for k in budgets)
            last = _cost(advisor, self._ladder[:-1]) - _cost(advisor, self._ladder)
            if is_enough or gain * added[best] > _DEARER * advisor.price * last:
                break
        return [gain * total for total in totals]

    def before_measuring(self, meter: ErrorMeter) -> None:
        meter.watches.append(self._watch)

    def _watch(self, twin: nn.Module, sample: Sample, zero: Tensor) -> AbstractContextManager[None]:
        """Note the effect of each part's change to the stream, for each gradient that passes it."""

        def tap(dimension: PartDimension, args: Any, kwargs: Any, output: Any) -> Any:
            part, effects = dimension.part, self._effects[dimension, sample]
            y = output[0] if part.outputs else output
            change = (y - first_tensor(args, kwargs) if part.is_block else y).detach().float()
            y = y + zero
            y.register_hook(lambda g: effects.append(effects_of(change, [g], -1, sample.pooled)))
            return type(output)([y, *output[1:]]) if part.outputs else y

        return hooked({each: twin.get_submodule(each.name) for each in self._candidates}, after=tap)

    def _estimates(self, meter: ErrorMeter) -> dict[PartDimension, float]:
        """Return each part's error alone: from gradients, or without those from a trial of each."""
        if not self._candidates or meter.gradients(()) is None:
            parts = progress(self._candidates, "trying to drop", "part")
            return {each: self._error(meter, [each.part], Plan()) for each in parts}
        estimates = dict.fromkeys(self._candidates, 0.0)
        for (dimension, _), vectors in self._effects.items():
            estimates[dimension] += mean_square([torch.cat(vectors)] if vectors else [])
        return estimates

    def _left_by_refit(self, meter: ErrorMeter, dimension: PartDimension, error: float) -> float:
        """Return the share of a part's error that a refit leaves. Other methods' are after one."""
        parts = [dimension.part]
        plan = compensating_plan(self.subject.dense, parts, meter.remaining, _NEAREST)
        return min(1, self._error(meter, parts, plan) / max(error, 1e-30))

    def _error(self, meter: ErrorMeter, parts: Sequence[Part], plan: Plan) -> float:
        with skipping(self.subject.dense, parts):
            return meter.error(plan, [part.name for part in parts])

    @torch.no_grad()
    def apply(self, work: Work, cuts: Cuts) -> bool:
        if not (parts := _parts([each for each in self._ladder if cuts.get(each)])):
            return False
        if work.calibration is not None:
            for ref, value in compensating_plan(work.model, parts, work.calibration).values.items():
                ref.tensor.data = value.contiguous()  # its own memory may be the user's
        before = dict(work.model.named_modules())
        work.model = Surgery(drop_edits(work.model, parts)).apply(work.model)
        now = {module: name for name, module in work.model.named_modules()}
        work.rename = partial(_renamed, {name: now.get(each) for name, each in before.items()})
        return True


def _cost(advisor: Advisor, dropped: Sequence[PartDimension]) -> float:
    return sum(advisor.predicted(dict.fromkeys(dropped, 1)).values())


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
        weight_space(subject.dense, entries).free for entries in (None, subject.config_list)
    )
    free = {w.ref.name for each in chosen for w in each.wrappers if w.config["sparsity"] == 1}
    return [w.ref.name for each in every for w in each.wrappers if w.ref.name not in free]
