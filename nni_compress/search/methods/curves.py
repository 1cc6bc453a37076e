"""Estimating the error at the model's outputs as a function of how much a dimension is pruned.

The layers that read the pruned units are refitted by least squares. Those regression problems give
the shape of the curve very cheaply, but not how sensitive the rest of the model is to the error. So
a few cuts are rehearsed, their errors at the output are estimated from gradients, and the shape is
scaled to pass through those points. Trials then correct the estimates that matter most.
"""

from __future__ import annotations

import warnings
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from statistics import fmean
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from nni_compress.calibration.problem import LayerProblem
from nni_compress.calibration.sequential import calibrate_in_order
from nni_compress.execution.batches import device_of
from nni_compress.execution.precision import full_precision
from nni_compress.execution.tensors import TensorRef
from nni_compress.layers.weight import LayerWeight
from nni_compress.maskers.plan import Plan
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.profiling.gradients import Gradients
from nni_compress.search.methods.base import Counts, Cuts, ErrorCurve, Floats
from nni_compress.search.methods.dimensions import Problems, PrunedDimension
from nni_compress.search.methods.error_meter import ErrorMeter
from nni_compress.search.methods.space import SearchSpace
from nni_compress.support.tensor_store import TensorStore

_Item = TypeVar("_Item")
_REHEARSED = (0.2, 0.5, 0.8, 1.0)  # as fractions of the largest cut
_SAMPLED = 3  # of many that are alike
_TINY = 1e-30
UNREACHED = "the calibration data never reaches it"


@dataclass
class _Rehearsal:
    """What is known of one dimension.

    Attributes:
        shape: The logarithm of the error at its readers, for each of the `cuts`.
        estimates, trials: The error at the output, by the index of a cut.
        masks: Those of the plans whose values are kept for a later trial.
    """

    cuts: Counts
    shape: Floats
    estimates: dict[int, float] = field(default_factory=dict)
    trials: dict[int, float] = field(default_factory=dict)
    masks: dict[int, dict[TensorRef, Tensor]] = field(default_factory=dict)

    def smooth(self, trust: float) -> None:
        """Move the estimates towards the shape, or the search would pick those that fell low."""
        local = {index: float(np.exp(self.shape[index])) for index in self.estimates}
        gain = sum(self.estimates[index] / each / len(local) for index, each in local.items())
        for index, each in local.items():
            self.estimates[index] += (1 - trust) * (gain * each - self.estimates[index])

    def misses(self) -> dict[int, float]:
        """Return the logarithm of each trial's error over its estimate."""
        both = sorted(self.trials.keys() & self.estimates.keys())
        return {
            i: float(np.log((self.trials[i] + _TINY) / (self.estimates[i] + _TINY))) for i in both
        }

    def curve(self, usual_miss: float) -> ErrorCurve:
        misses, points = self.misses() or {0: usual_miss}, sorted(self.estimates | self.trials)
        errors = np.log([(self.estimates | self.trials)[index] + _TINY for index in points])
        corrections = np.interp(points, [*misses], [*misses.values()])
        errors += np.where([index in self.trials for index in points], 0, corrections)
        gain = np.interp(self.shape, self.shape[points], errors - self.shape[points])
        errors = np.where(self.cuts > 0, np.exp(self.shape + gain), 0)
        return ErrorCurve(self.cuts, np.maximum.accumulate(errors))


class CurveMeter:
    """Measures the dimensions of one search space.

    Args:
        by_trials: Make a trial of every cut that is rehearsed, in place of an estimate.
    """

    def __init__(self, space: SearchSpace, meter: ErrorMeter, *, by_trials: bool = False) -> None:
        self._space, self._meter = space, meter
        watched = {layer.ref.name for each in space.free for layer in each.affected}
        self._gradients = (None if by_trials else meter.gradients(watched)) or Gradients()
        self._rehearsals: dict[PrunedDimension, _Rehearsal] = {}
        self._values = TensorStore[tuple[PrunedDimension, int, TensorRef]]()

    def curves(self) -> dict[PrunedDimension, ErrorCurve]:
        """Return those so far. Untried estimates are taken to miss as their neighbours do."""
        known = {
            each: self._rehearsals[each] for each in self._space.free if each in self._rehearsals
        }
        misses = (list(each.misses().values()) for each in known.values())
        tried = {place: fmean(own) for place, own in enumerate(misses) if own} or {0: 0.0}
        usual = np.interp(range(len(known)), [*tried], [*tried.values()])
        return {d: each.curve(miss) for (d, each), miss in zip(known.items(), usual, strict=True)}

    def measure(self, dimensions: Sequence[PrunedDimension]) -> None:
        """Rehearse them. One that the calibration data never reaches is pinned instead."""
        waiting = [each for each in dimensions if each not in self._rehearsals]
        readers = list(dict.fromkeys(reader for each in waiting for reader in each.readers))
        # To save memory, a problem is kept only until all that need it have been rehearsed.
        problems: dict[Wrapper, LayerProblem | None] = {}
        with full_precision(device_of(self._meter.model)), closing(self._stream(readers)) as layers:
            for layer in layers:
                with warnings.catch_warnings(action="ignore"):  # the final refit will warn
                    problems[layer] = self._space.digest(layer)
                for each in [d for d in waiting if d.readers and problems.keys() >= set(d.readers)]:
                    self._rehearse(each, problems)
                    waiting.remove(each)
                needed = {reader for dimension in waiting for reader in dimension.readers}
                problems = {reader: each for reader, each in problems.items() if reader in needed}
            for dimension in waiting:
                if dimension.readers and problems.keys().isdisjoint(dimension.readers):
                    self._space.pin(dimension, UNREACHED)
                else:
                    self._rehearse(dimension, problems)

    def check(self, cuts: Cuts, count: int) -> bool:
        """Try the cuts that are estimated to cost most, and tell whether any was still untried."""
        curves, offers = self.curves(), []
        for dimension, each in self._rehearsals.items():
            if (cut := cuts.get(dimension)) and self._meter.makes_trials:
                index = min(each.estimates | each.trials, key=lambda i: abs(each.cuts[i] - cut))
                if index not in each.trials:
                    offers.append((float(curves[dimension].at(cut)), dimension, index))
        for _, dimension, index in sorted(offers, key=lambda offer: -offer[0])[:count]:
            plan = Plan(self._rehearsals[dimension].masks[index])
            for key in [key for key in self._values if key[:2] == (dimension, index)]:
                plan.values[key[2]] = self._values.pop(key)
            self._rehearsals[dimension].trials[index] = dimension.trial(plan, self._meter)
        return bool(offers)

    def miss_without_refit(self, dimension: PrunedDimension) -> float:
        """Return a trial's error over its estimate, for the smallest cut with only its masks."""
        known = self._rehearsals[dimension]
        if not known.estimates:
            return 1
        plan = dimension.rehearse({}, int(known.cuts[min(known.estimates)]))
        estimate = self._gradients.error(_change(each, plan, {}) for each in dimension.affected)
        return dimension.trial(plan, self._meter) / (estimate + _TINY)

    def _stream(self, readers: Sequence[Wrapper]) -> Generator[Wrapper, None, None]:
        space, meter = self._space, self._meter
        if readers:
            yield from calibrate_in_order(
                meter.model,
                space.tensors,
                space.statistics,
                meter.remaining,
                readers,
                None,
                readers,
                known_weights=meter.token_weights,
            )

    def _rehearse(self, dimension: PrunedDimension, problems: Problems) -> None:
        cuts = dimension.choices(1, 1)
        known = _Rehearsal(cuts, np.log(dimension.local_errors(problems, cuts) + _TINY))
        is_seen = [bool(self._gradients.of(layer.ref.name)) for layer in dimension.affected]
        is_estimated = not self._meter.makes_trials or (any(is_seen) and all(is_seen))
        for index in np.unique(np.ceil(np.array(_REHEARSED) * (len(cuts) - 1)).astype(int)):
            plan = dimension.rehearse(problems, int(cuts[index]))
            if not is_estimated:
                known.trials[index] = dimension.trial(plan, self._meter)
                continue
            changes = (_change(layer, plan, problems) for layer in dimension.affected)
            known.estimates[index] = self._gradients.error(changes)
            if self._meter.makes_trials:
                for ref in [
                    ref
                    for ref, mask in plan.masks.items()
                    if mask.numel() == ref.tensor.numel() and ref.tensor.ndim > 1
                ]:
                    plan.values[ref] = plan.result(ref)  # so that it can spill
                    del plan.masks[ref]
                known.masks[index] = plan.masks
                self._values.update({(dimension, index, r): v for r, v in plan.values.items()})
        known.smooth(self._meter.trust)
        self._rehearsals[dimension] = known


@torch.no_grad()
def _change(
    layer: LayerWeight, plan: Plan, problems: Problems
) -> tuple[LayerWeight, Tensor, Tensor | None]:
    """Return what the plan adds to a layer's weight, and to its outputs."""
    problem, shift = problems.get(layer), None  # type: ignore[call-overload]
    if problem is not None and (intercept := problem.intercept) and intercept.ref in plan.values:
        shift = intercept.sign * (plan.values[intercept.ref] - intercept.ref.tensor)
    return layer, plan.result(layer.ref) - layer.stored, shift


def evenly_spread(alike: Sequence[_Item]) -> list[_Item]:
    """Return a few that can stand for the others."""
    places = (len(alike) * (2 * index + 1) // (2 * _SAMPLED) for index in range(_SAMPLED))
    return [alike[place] for place in dict.fromkeys(places)] if alike else []
