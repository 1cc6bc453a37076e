"""Choosing cuts across all methods, and building the models that have them."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import nn

from nni_compress.calibration.data import Calibration
from nni_compress.errors import ConfigError, listing
from nni_compress.execution.batches import device_of
from nni_compress.execution.models import clean_copy
from nni_compress.search.budgeting.allocation import Options, allocate
from nni_compress.search.budgeting.costs import CostModel, cost_model
from nni_compress.search.budgeting.meter import CostMeter
from nni_compress.search.goal import Shares
from nni_compress.search.methods.base import (
    Bundle,
    Cuts,
    ErrorCurve,
    Method,
    SearchDimension,
    Subject,
    Work,
)
from nni_compress.search.methods.error_meter import ErrorMeter
from nni_compress.search.methods.steps import STEPS
from nni_compress.support.progress import Progress

_log = logging.getLogger(__name__)

CLOSE_ENOUGH = 0.97  # a candidate that uses this fraction of a budget needs no more tuning


@dataclass(frozen=True)
class Candidate:
    """A model that the search has built.

    Attributes:
        costs: The measured costs, as fractions of the dense model's.
        stages: If several methods may act, the model as each that did left it, by name.
    """

    model: nn.Module
    cuts: Cuts
    costs: Shares
    stages: Mapping[str, nn.Module]


class CandidateBuilder:
    """Chooses how much to cut from each search dimension, and builds the models.

    Call `check_reachable`, then `prepare`, and then `allocate` and `build` as often as needed.

    Attributes:
        methods: Those that are wanted, by name.
    """

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.meter = CostMeter(subject.dense, subject.dummy_input, subject.goal.runtime)
        wanted = {each.name: each for each in STEPS if each.is_wanted(subject)}
        self._steps = {name: step(subject) for name, step in wanted.items()}
        self.methods = {
            name: step for name, step in self._steps.items() if isinstance(step, Method)
        }
        self.curves: dict[SearchDimension, ErrorCurve] = {}

    @property
    def pins(self) -> dict[str, str]:
        return {name: why for each in self.methods.values() for name, why in each.pins.items()}

    @cached_property
    def uncut(self) -> Candidate:
        """A draft with no cuts, which has only what methods do even then."""
        if any(method.acts_uncut for method in self.methods.values()):
            return self.build({}, is_draft=True)
        return Candidate(self.subject.dense, {}, dict.fromkeys(self.subject.goal.kinds, 1.0), {})

    def _bundles(self) -> list[Bundle]:
        return [bundle for method in self.methods.values() for bundle in method.bundles()]

    def deepest(self) -> Cuts:
        """Return the largest number of units that can be removed from each dimension."""
        bundles, round_to = self._bundles(), self.subject.goal.round_to
        return _spread(bundles, [bundle.choices(round_to, 1)[-1] for bundle in bundles])

    def check_reachable(self, budgets: Shares) -> None:
        """Raise a `ConfigError` if even the smallest possible model exceeds a budget."""
        smallest = self.build(self.deepest(), is_draft=True)
        for kind, budget in budgets.items():
            if smallest.costs[kind] > budget:
                raise self.unreachable(kind, budget, smallest)

    def unreachable(self, kind: str, budget: float, smallest: Candidate) -> ConfigError:
        """Return an error that explains why a budget can't be met."""
        goal, largest = self.subject.goal, self.meter.by_module(smallest.model, kind).most_common(3)
        layers = [smallest.model.get_submodule(name) for name, _ in largest]
        reasons = []
        if goal.uniform and "nonzeros" not in goal.kinds:
            reasons.append("With uniform=True, only what the config can express is cut")
        if idle := [name for name in goal.methods if name not in self.methods]:
            reasons.append(f"{listing(idle)} can't reduce {kind}")
        reasons += [reason for each in self.methods.values() for reason in each.limits(layers)]
        for other in STEPS:
            if issubclass(other, Method) and other.name not in goal.methods:
                reasons += other.offer(kind)
        return ConfigError(
            f"{kind}={budget:g} can't be met: the smallest that can be reached is "
            f"{kind}={np.ceil(smallest.costs[kind] * 1e4) / 1e4:g}. Most of that is in "
            f"{listing(name or 'the model itself' for name, _ in largest)}. "
            + ". ".join([*reasons, "Raise the budget, or let more be cut"]),
            path=(kind,),
        )

    def prepare(self) -> None:
        """Fit the cost models and measure the error curves, which `allocate` needs."""
        subject, models = self.subject, [self.uncut.model] * 2
        if not {"macs", "latency"}.isdisjoint(subject.goal.kinds):
            for method in self.methods.values():
                if (draft := method.half_cut()) is not None:
                    models[1] = self._apply(Work(draft, None), {})[0]
        owners = {
            dimension: method
            for method in self.methods.values()
            for dimension in method.dimensions()
        }
        self._dimensions = list(owners)
        self._cost_models: dict[str, CostModel] = {}
        for kind, scale in self.uncut.costs.items():
            axes = [list(d.axes()) if kind in owners[d].saves else [] for d in self._dimensions]
            fitted = cost_model(kind, axes, models, subject.dummy_input)
            self._cost_models[kind] = replace(fitted, scale=scale)
        with Progress("measuring what each cut costs"):
            meter = ErrorMeter(subject.dense, subject.calibration)
            for method in self.methods.values():
                self.curves |= method.measure(meter, self.predicted)

    def predicted(self, cuts: Cuts) -> Shares:
        """Return the costs that the cost models predict for these cuts."""
        shares = np.array([each.shares(np.array(cuts.get(each, 0))) for each in self._dimensions])
        return {kind: model.share(shares) for kind, model in self._cost_models.items()}

    def error(self, cuts: Cuts) -> float:
        """Return the estimated error of some cuts."""
        return sum(float(self.curves[dimension].at(cut)) for dimension, cut in cuts.items())

    def allocate(self, limits: Shares, *, is_rough: bool = False) -> Cuts:
        """Return the cuts with the least estimated error whose predicted costs meet the limits.

        Without `round_to`, widths are rounded to a hardware-friendly multiple, which is halved
        until the result uses nearly all of the budget. For integers it stays what their kernels
        like, unless the budget can't be met with that.

        Args:
            is_rough: Take the first multiple, however much of the budget that leaves unused.
        """
        multiple = _fast_multiple(self.subject.dense) if "latency" in limits else 8
        methods = self.methods.values()
        is_fixed = bool(self.subject.goal.round_to) or not any(m.rounds_widths for m in methods)
        coarsest = max((method.fast_multiple for method in methods), default=1)
        multiple = max(multiple, coarsest)
        if is_rough:
            return self._allocate(limits, multiple, 0)
        while True:
            is_finest = multiple == 1 or is_fixed
            cuts = self._allocate(
                limits, multiple, CLOSE_ENOUGH if is_finest or multiple == coarsest else 0
            )
            used = max(
                cost / max(limits[kind], 1e-9) for kind, cost in self.predicted(cuts).items()
            )
            least = 0.9 if "latency" in limits else (1 + CLOSE_ENOUGH) / 2
            if is_finest or (used <= 1 and (used >= least or multiple <= coarsest)):
                return cuts
            multiple //= 2

    def _allocate(self, limits: Shares, multiple: int, least: float) -> Cuts:
        bundles = self._bundles()
        choices = [bundle.choices(self.subject.goal.round_to, multiple) for bundle in bundles]
        options = [
            Options(
                b.dimensions[0].shares(cuts),
                np.sum([self.curves[d].at(cuts) for d in b.dimensions], 0),
            )
            for cuts, b in zip(choices, bundles, strict=True)
        ]
        members = np.array([[d in b.dimensions for d in self._dimensions] for b in bundles], float)
        members = members.reshape(len(bundles), len(self._dimensions))
        costs = [(self._cost_models[kind].bundled(members), limits[kind]) for kind in limits]
        chosen = zip(choices, allocate(options, costs, least), strict=True)
        return _spread(bundles, [cuts[index] for cuts, index in chosen])

    def build(self, cuts: Cuts, *, is_draft: bool) -> Candidate:
        """Make the cuts in a copy of the dense model, and measure its costs."""
        calibration = None if is_draft else self.subject.calibration
        model, stages = self._apply(Work(clean_copy(self.subject.dense), calibration), cuts)
        goal = self.subject.goal
        limits = {} if is_draft else goal.budgets  # building a real model again takes long
        costs = {k: self.meter.share(model, k, limits.get(k, np.inf)) for k in goal.kinds}
        summary = ", ".join(f"{kind} {share:.1%}" for kind, share in costs.items())
        _log.info("built a %s with %s", "draft" if is_draft else "refitted model", summary)
        return Candidate(model, cuts, costs, stages)

    def refitted(self, cuts: Cuts, calibration: Calibration) -> nn.Module:
        """Return a model with these cuts that is fitted on other batches."""
        return self._apply(Work(clean_copy(self.subject.dense), calibration), cuts)[0]

    def _apply(self, work: Work, cuts: Cuts) -> tuple[nn.Module, dict[str, nn.Module]]:
        stages, is_draft = {}, work.calibration is None
        with Progress("measuring a draft" if is_draft else "refitting"), warnings.catch_warnings():
            if is_draft:
                warnings.simplefilter("ignore")
            for name, step in self._steps.items():
                if step.apply(work, cuts):
                    work.is_cut = True
                    if not is_draft and len(self._steps) > 1:
                        stages[name] = clean_copy(work.model)
        return work.model, stages


def _spread(bundles: Sequence[Bundle], cuts: Sequence[int]) -> Cuts:
    """Turn a cut for each bundle into one for each dimension that loses anything."""
    pairs = zip(bundles, cuts, strict=True)
    return {each: int(cut) for bundle, cut in pairs for each in bundle.dimensions if cut}


def _fast_multiple(model: nn.Module) -> int:
    """Return how many floats fit in a vector register. Kernels pad channels to such multiples."""
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return 16 if is_wide or device_of(model).type != "cpu" else 8
