"""Choosing cuts across all methods, from their errors and their predicted costs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from nni_compress.execution.batches import device_of
from nni_compress.search.budgeting.allocation import Options, allocate
from nni_compress.search.budgeting.prediction import Predictor
from nni_compress.search.goal import Shares
from nni_compress.search.methods.base import (
    Bundle,
    Curves,
    Cuts,
    ErrorCurve,
    Method,
    SearchDimension,
    Subject,
)

CLOSE_ENOUGH = 0.97  # a candidate that uses this fraction of a budget needs no more tuning
_WORTHWHILE = 0.03  # a method that can't take away this share of the error isn't measured


class Chooser:
    """Holds the curves that have been measured so far. It is the methods' `Advisor`.

    Attributes:
        price: What the last bit of the budgets costs in error, with those curves alone.
    """

    def __init__(self, subject: Subject, methods: Sequence[Method], predictor: Predictor) -> None:
        self._subject, self._methods, self._predictor = subject, methods, predictor
        self.curves: dict[SearchDimension, ErrorCurve] = {}
        self.price, self._error = math.inf, math.inf

    @property
    def has_alternative(self) -> bool:
        return self.price < math.inf

    def predicted(self, cuts: Cuts) -> Shares:
        return self._predictor.predicted(cuts)

    def error(self, cuts: Cuts) -> float:
        """Return the estimated error of some cuts."""
        return sum(float(self.curves[dimension].at(cut)) for dimension, cut in cuts.items())

    def update_price(self) -> None:
        if not (budgets := self._subject.goal.budgets) or not self.curves:
            return
        tighter = {kind: CLOSE_ENOUGH * budget for kind, budget in budgets.items()}
        near, far = (self._allocate(each, 1, 0, self.curves) for each in (budgets, tighter))
        if all(cost <= budgets[kind] for kind, cost in self.predicted(near).items()):
            saved = self._total(near) - self._total(far)
            self._error = self.error(near)
            self.price = (self.error(far) - self._error) / saved if saved > 0 else math.inf

    def may_pay(self, curves: Curves) -> bool:
        """Each cut would gain its saving at the present price, less its own error."""
        likely = self.likely_cuts({})
        total, gain = self._total(likely), 0.0
        for dimension, curve in curves.items():
            if len(cuts := curve.cuts) > 1:
                shares = dimension.shares(cuts)
                saved = total - self._total({**likely, dimension: cuts[-1]})
                gain += max(self.price * saved * shares / shares[-1] - curve.errors)
        return gain > _WORTHWHILE * self._error

    def likely_cuts(self, curves: Curves) -> Cuts:
        """For `max_drop`, which has no budget, those that halve the cost."""
        halves = {kind: model.scale / 2 for kind, model in self._predictor.models.items()}
        return self._allocate(self._subject.goal.budgets or halves, 1, 0, {**self.curves, **curves})

    def deepest(self, *, is_measured: bool = True) -> Cuts:
        """Return the largest number of units that can be removed from each dimension."""
        bundles = self._bundles(self.curves if is_measured else None)
        return _spread(bundles, [b.choices(self._subject.goal.round_to, 1)[-1] for b in bundles])

    def allocate(self, limits: Shares, *, is_rough: bool = False) -> Cuts:
        """Return the cuts with the least estimated error whose predicted costs meet the limits.

        Without `round_to`, widths are rounded to a hardware-friendly multiple, which is halved
        until the result uses nearly all of the budget. For integers it stays what their kernels
        like, unless the budget can't be met with that.

        Args:
            is_rough: Take the first multiple, however much of the budget that leaves unused.
        """
        multiple = _fast_multiple(self._subject.dense) if "latency" in limits else 8
        methods = self._methods
        is_fixed = bool(self._subject.goal.round_to) or not any(m.rounds_widths for m in methods)
        coarsest = max((method.fast_multiple for method in methods), default=1)
        multiple = max(multiple, coarsest)
        if is_rough:
            return self._allocate(limits, multiple, 0, self.curves)
        while True:
            is_finest = multiple == 1 or is_fixed
            wanted = CLOSE_ENOUGH if is_finest or multiple == coarsest else 0
            cuts = self._allocate(limits, multiple, wanted, self.curves)
            used = max(
                cost / max(limits[kind], 1e-9) for kind, cost in self.predicted(cuts).items()
            )
            least = 0.9 if "latency" in limits else (1 + CLOSE_ENOUGH) / 2
            if is_finest or (used <= 1 and (used >= least or multiple <= coarsest)):
                return cuts
            multiple //= 2

    def _total(self, cuts: Cuts) -> float:
        return sum(self.predicted(cuts).values())

    def _bundles(self, curves: Curves | None) -> list[Bundle]:
        bundles = (bundle for method in self._methods for bundle in method.bundles())
        return [b for b in bundles if curves is None or all(d in curves for d in b.dimensions)]

    def _allocate(self, limits: Shares, multiple: int, least: float, curves: Curves) -> Cuts:
        bundles, dimensions = self._bundles(curves), self._predictor.dimensions
        choices = [bundle.choices(self._subject.goal.round_to, multiple) for bundle in bundles]
        options = [
            Options(
                b.dimensions[0].shares(cuts), np.sum([curves[d].at(cuts) for d in b.dimensions], 0)
            )
            for cuts, b in zip(choices, bundles, strict=True)
        ]
        members, places = (
            np.zeros((len(bundles), len(dimensions))),
            {d: i for i, d in enumerate(dimensions)},
        )
        for row, bundle in zip(members, bundles, strict=True):
            row[[places[dimension] for dimension in bundle.dimensions]] = 1
        costs = [(self._predictor.models[kind].bundled(members), limits[kind]) for kind in limits]
        chosen = zip(choices, allocate(options, costs, least), strict=True)
        return _spread(bundles, [cuts[index] for cuts, index in chosen])


def _spread(bundles: Sequence[Bundle], cuts: Sequence[int]) -> Cuts:
    """Turn a cut for each bundle into one for each dimension that loses anything."""
    pairs = zip(bundles, cuts, strict=True)
    return {each: int(cut) for bundle, cut in pairs for each in bundle.dimensions if cut}


def _fast_multiple(model: nn.Module) -> int:
    """Return how many floats fit in a vector register. Kernels pad channels to such multiples."""
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return 16 if is_wide or device_of(model).type != "cpu" else 8
