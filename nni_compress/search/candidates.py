"""Choosing cuts across all methods, and building the models that have them."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from nni_compress.calibration.data import Calibration
from nni_compress.errors import ConfigError, listing
from nni_compress.execution.batches import device_of
from nni_compress.execution.models import clean_copy
from nni_compress.layers.adapter import kind_of
from nni_compress.layers.layout import Kind
from nni_compress.search.allocation import Options, allocate
from nni_compress.search.costs import CostMeter, cost_model
from nni_compress.search.depth import Depth
from nni_compress.search.goal import Shares
from nni_compress.search.method import (
    Bundle,
    Cuts,
    ErrorCurve,
    Method,
    SearchDimension,
    Subject,
    Work,
)
from nni_compress.search.probe import Probe
from nni_compress.search.pruning import Sparsity, Width
from nni_compress.support.progress import Progress

_log = logging.getLogger(__name__)

CLOSE_ENOUGH = 0.97  # a candidate that uses this fraction of a budget needs no more tuning
_METHODS: dict[str, type[Method]] = {"width": Width, "depth": Depth, "sparsity": Sparsity}


@dataclass(frozen=True)
class Candidate:
    """A model that the search has built.

    Attributes:
        costs: The measured costs, as fractions of the dense model's.
    """

    model: nn.Module
    cuts: Cuts
    costs: Shares


class CandidateBuilder:
    """Chooses how much to cut from each search dimension, and builds the models.

    Call `check_reachable`, then `prepare`, and then `allocate` and `build` as often as needed.

    Attributes:
        methods: Those of the goal's methods that save any of its costs, by name.
    """

    def __init__(self, subject: Subject) -> None:
        self.subject, self.meter = subject, CostMeter(subject.dense, subject.dummy_input)
        kinds = set(subject.goal.kinds)
        self.methods = {
            name: _METHODS[name](subject)
            for name in subject.goal.methods
            if kinds.intersection(_METHODS[name].saves)
        }
        self.curves: dict[SearchDimension, ErrorCurve] = {}

    @property
    def pins(self) -> dict[str, str]:
        return {name: why for each in self.methods.values() for name, why in each.pins.items()}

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
        goal, is_sparse = self.subject.goal, "sparsity" in self.methods
        largest = self.meter.by_module(smallest.model, kind).most_common(3)
        reasons = [
            f"The {'weights' if is_sparse else 'outputs'} of {name!r} stay: {why}"
            for name, why in list(self.pins.items())[:3]
        ]
        if is_sparse:
            reasons.append("Only linear layers and convolutions lose weights")
        elif any(kind_of(smallest.model.get_submodule(n)) is Kind.RECURRENT for n, _ in largest):
            reasons.append("Recurrent layers are cut only if config_list names them")
        if idle := [name for name in goal.methods if kind not in _METHODS[name].saves]:
            reasons.insert(0, f"{listing(idle)} can't reduce {kind}")
        if goal.uniform and not is_sparse:
            reasons.insert(0, "With uniform=True, only what the config can express is cut")
        return ConfigError(
            f"{kind}={budget:g} can't be met: the smallest that can be reached is "
            f"{kind}={np.ceil(smallest.costs[kind] * 1e4) / 1e4:g}. Most of that is in "
            f"{listing(name or 'the model itself' for name, _ in largest)}. "
            + ". ".join([*reasons, "Raise the budget, or let more be cut"]),
            path=(kind,),
        )

    def prepare(self) -> None:
        """Fit the cost models and measure the error curves, which `allocate` needs."""
        subject, width = self.subject, self.methods.get("width")
        half = width.half_pruned if isinstance(width, Width) else subject.dense
        owners = {
            dimension: method
            for method in self.methods.values()
            for dimension in method.dimensions()
        }
        self._dimensions = list(owners)
        self._cost_models = {
            kind: cost_model(
                kind,
                [list(d.axes()) if kind in owners[d].saves else [] for d in self._dimensions],
                [subject.dense, half],
                subject.dummy_input,
            )
            for kind in subject.goal.kinds
        }
        with Progress("measuring what each cut costs"):
            probe = Probe(subject.dense, subject.calibration)
            for method in self.methods.values():
                self.curves |= method.measure(probe, self.predicted)

    def predicted(self, cuts: Cuts) -> Shares:
        """Return the costs that the cost models predict for these cuts."""
        shares = np.array([cuts.get(each, 0) / each.size for each in self._dimensions])
        return {kind: model.share(shares) for kind, model in self._cost_models.items()}

    def allocate(self, limits: Shares) -> Cuts:
        """Return the cuts with the least estimated error whose predicted costs meet the limits.

        Without `round_to`, widths are rounded to a hardware-friendly multiple, which is halved
        until the result uses nearly all of the budget.
        """
        multiple = _fast_multiple(self.subject.dense) if "latency" in limits else 8
        is_fixed = bool(self.subject.goal.round_to) or "width" not in self.methods
        while True:
            is_finest = multiple == 1 or is_fixed
            cuts = self._allocate(limits, multiple, CLOSE_ENOUGH if is_finest else 0)
            used = max(
                cost / max(limits[kind], 1e-9) for kind, cost in self.predicted(cuts).items()
            )
            least = 0.9 if "latency" in limits else (1 + CLOSE_ENOUGH) / 2
            if least <= used <= 1 or is_finest:
                return cuts
            multiple //= 2

    def _allocate(self, limits: Shares, multiple: int, least: float) -> Cuts:
        bundles = self._bundles()
        choices = [bundle.choices(self.subject.goal.round_to, multiple) for bundle in bundles]
        options = [
            Options(
                cuts / b.dimensions[0].size,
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
        model = self.model(cuts, None if is_draft else self.subject.calibration)
        costs = {kind: self.meter.share(model, kind) for kind in self.subject.goal.kinds}
        summary = ", ".join(f"{kind} {share:.1%}" for kind, share in costs.items())
        _log.info("built a %s with %s", "draft" if is_draft else "refitted model", summary)
        return Candidate(model, cuts, costs)

    def model(self, cuts: Cuts, calibration: Calibration | None) -> nn.Module:
        """Return a model with these cuts. Without batches to fit it on, it is a draft."""
        work, title = Work(clean_copy(self.subject.dense), calibration), "refitting"
        with Progress(title if calibration else "measuring a draft"), warnings.catch_warnings():
            if calibration is None:
                warnings.simplefilter("ignore")
            for method in self.methods.values():
                method.apply(work, cuts)
        return work.model


def _spread(bundles: Sequence[Bundle], cuts: Sequence[int]) -> Cuts:
    """Turn a cut for each bundle into one for each dimension that loses anything."""
    pairs = zip(bundles, cuts, strict=True)
    return {each: int(cut) for bundle, cut in pairs for each in bundle.dimensions if cut}


def _fast_multiple(model: nn.Module) -> int:
    """Return how many floats fit in a vector register. Kernels pad channels to such multiples."""
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return 16 if is_wide or device_of(model).type != "cpu" else 8
