"""Measuring the methods, and building the models that have some cuts."""

from __future__ import annotations

import hashlib
import logging
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import nn

from nni_compress.calibration.data import Calibration
from nni_compress.errors import ConfigError, listing
from nni_compress.execution.models import structural_copy, unshare
from nni_compress.search.budgeting.choosing import Chooser
from nni_compress.search.budgeting.meter import CostMeter
from nni_compress.search.budgeting.prediction import Predictor
from nni_compress.search.goal import Shares
from nni_compress.search.methods.base import Cuts, Method, Subject, Work
from nni_compress.search.methods.dimensions import HIDDEN_CHANNELS
from nni_compress.search.methods.error_meter import ErrorMeter
from nni_compress.search.methods.steps import LIKELIEST_FIRST, STEPS
from nni_compress.support.progress import Progress

_log = logging.getLogger(__name__)
TIMING_NOISE = 0.04  # the final model may be measured this fraction above a latency budget
_SAFELY_WITHIN = 0.5  # the smallest model needn't be timed if it is predicted this far under


@dataclass(frozen=True)
class Candidate:
    """A model that the search has built.

    Attributes:
        costs: The measured costs, as fractions of the dense model's.
        stages: If several methods may act, the model as each that did left it, by name.
        rename: As for `Work`.
    """

    model: nn.Module
    cuts: Cuts
    costs: Shares
    stages: Mapping[str, nn.Module]
    rename: Callable[[str], str | None] = lambda name: name


class CandidateBuilder:
    """Call `prepare`, and then `chooser.allocate`, `costs_of` and `build` as often as needed.

    Attributes:
        methods: Those that are wanted, by name.
        skipped: The names of those that weren't measured in full, since they couldn't pay.
    """

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.meter = CostMeter(subject.original, subject.dummy_input, subject.goal.runtime)
        wanted = {each.name: each for each in STEPS if each.is_wanted(subject)}
        self._steps = {name: step(subject) for name, step in wanted.items()}
        self.methods = {
            name: step for name, step in self._steps.items() if isinstance(step, Method)
        }
        self._predictor = Predictor(subject, list(self.methods.values()), self.meter)
        self.chooser = Chooser(subject, list(self.methods.values()), self._predictor)
        self.skipped: list[str] = []
        self._uncut_draft: nn.Module | None = None

    @property
    def pins(self) -> dict[str, str]:
        """One method may cut what another can't, as `hidden` does the layers that norms span."""
        free = {
            d.name
            for each in self.methods.values()
            for d in each.dimensions()
            if d.unit == HIDDEN_CHANNELS
        }
        pins = (pin for each in self.methods.values() for pin in each.pins.items())
        return {name: why for name, why in pins if name not in free}

    @property
    def acts_uncut(self) -> bool:
        return any(method.acts_uncut for method in self.methods.values())

    @property
    def is_timed(self) -> bool:
        """Whether costs come from drafts. Without a latency, they are all counted."""
        return "latency" in self.subject.goal.kinds

    @cached_property
    def uncut(self) -> Shares:
        """The costs with no cuts, and so with only what methods do even then."""
        if not self.acts_uncut:
            return dict.fromkeys(self.subject.goal.kinds, 1.0)
        if not self.is_timed:
            return self._predictor.counted({})
        draft = self.build({}, is_draft=True)
        self._uncut_draft = draft.model
        return draft.costs

    def costs_of(self, cuts: Cuts) -> Shares:
        if not self.is_timed:
            return self._predictor.counted(cuts)
        self.learn_from(draft := self.build(cuts, is_draft=True))
        return draft.costs

    def learn_from(self, built: Candidate) -> None:
        """Correct the layers' times, or else the counts."""
        if self.is_timed:
            latency = built.costs["latency"]
            self._predictor.learn_times(built.model, built.cuts, latency, built.rename)
        else:
            vars(self).pop("uncut", None)
            self._predictor.correct(built.cuts, built.costs)

    def prepare(self) -> None:
        """Fit the cost models and measure the error curves. Raise if no model is small enough."""
        subject, chooser = self.subject, self.chooser
        self._predictor.fit(self.uncut, self._uncut_draft)
        self._uncut_draft = None
        self._check_reachable(chooser.deepest(is_measured=False))
        with Progress("measuring what each cut costs") as work:
            meter = ErrorMeter(subject.dense, subject.calibration, subject.on_disk)
            for method in self.methods.values():
                method.before_measuring(meter)
            for name in filter(self.methods.__contains__, LIKELIEST_FIRST):
                work.describe(name)
                chooser.update_price()
                method = self.methods[name]
                chooser.curves |= (curves := method.measure(meter, chooser))
                if not curves and method.bundles():
                    self.skipped.append(name)
                _log.info("measured %d dimensions of %r", len(curves), name)
        if not chooser.has_alternative:
            self._check_reachable(chooser.deepest())

    def _check_reachable(self, deepest: Cuts) -> None:
        budgets, predicted = self.subject.goal.budgets, self.chooser.predicted(deepest)
        if all(predicted[kind] <= _SAFELY_WITHIN * budget for kind, budget in budgets.items()):
            return
        if not self.is_timed:
            least = self._predictor.counted(deepest, at_least=True)
            if all(least[kind] <= budget for kind, budget in budgets.items()):
                return
        on_disk = self.subject.on_disk is not None
        costs = self.costs_of(deepest) if on_disk else self.build(deepest, is_draft=True).costs
        for kind, budget in budgets.items():
            if costs[kind] > budget:
                raise self.unreachable(kind, budget, costs[kind], deepest)

    def unreachable(self, kind: str, budget: float, smallest: float, cuts: Cuts) -> ConfigError:
        """Return an error that explains why a budget can't be met."""
        subject, goal = self.subject, self.subject.goal
        model = subject.dense if subject.on_disk else self._apply(cuts, None)[0].model
        largest = self.meter.by_module(model, kind).most_common(3)
        layers = [model.get_submodule(name) for name, _ in largest]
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
            f"{kind}={np.ceil(smallest * 1e4) / 1e4:g}. Most of that is in "
            f"{listing(name or 'the model itself' for name, _ in largest)}. "
            + ". ".join([*dict.fromkeys(reasons), "Raise the budget, or let more be cut"]),
            path=(kind,),
        )

    def build(self, cuts: Cuts, *, is_draft: bool) -> Candidate:
        """Make the cuts in a copy of the dense model, and measure its costs."""
        work, stages = self._apply(cuts, None if is_draft else self.subject.calibration)
        goal, model = self.subject.goal, work.model
        # Building a real model again takes long, so its latency is first timed some more.
        limit = np.inf if is_draft else goal.budgets.get("latency", np.inf) * (1 + TIMING_NOISE)
        costs = {kind: self.meter.share(model, kind, limit) for kind in goal.kinds}
        summary = ", ".join(f"{kind} {share:.1%}" for kind, share in costs.items())
        _log.info("built a %s with %s", "draft" if is_draft else "refitted model", summary)
        return Candidate(model, cuts, costs, stages, work.rename)

    def refitted(self, cuts: Cuts, calibration: Calibration) -> nn.Module:
        """Return a model with these cuts that is fitted on other batches."""
        return self._apply(cuts, calibration)[0].model

    def _apply(self, cuts: Cuts, data: Calibration | None) -> tuple[Work, dict[str, nn.Module]]:
        subject, stages, is_draft = self.subject, {}, data is None
        work = Work(subject.on_disk or structural_copy(subject.dense), data)
        if subject.folder is not None:  # a second call resumes there, if it chooses the same cuts
            chosen = sorted((each.name, each.unit, cut) for each, cut in cuts.items())
            work.folder = subject.folder / hashlib.sha256(repr(chosen).encode()).hexdigest()[:8]
        _log.info("building a %s", "draft" if is_draft else "refitted model")
        with Progress("measuring a draft" if is_draft else "refitting"), warnings.catch_warnings():
            if is_draft:
                warnings.simplefilter("ignore")
            for name, step in self._steps.items():
                if step.apply(work, cuts):
                    title, work.pending, work.is_cut = " and ".join(work.pending) or name, {}, True
                    if not is_draft and not subject.goal.is_plain:
                        stages[title] = structural_copy(work.model)
        if stages:  # or the last would keep a second copy of the weights
            stages[next(reversed(stages))] = work.model
        if not is_draft and not subject.on_disk:
            unshare(work.model)
        _log.info("finished building")
        return work, stages
