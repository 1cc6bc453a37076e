"""Building pruned candidates from a dense model.

A draft is pruned by magnitude, which is fast and good enough to measure costs. A final candidate is
also refitted on the calibration data, so that it stays accurate.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from nni_compress.calibration.data import Calibration
from nni_compress.errors import ConfigError, listing
from nni_compress.execution.batches import device_of
from nni_compress.execution.models import clean_copy
from nni_compress.layers.adapter import kind_of
from nni_compress.layers.layout import Kind
from nni_compress.profiling.fidelity import Fidelity, measure_fidelity
from nni_compress.pruners.oneshot import OneshotPruner
from nni_compress.search.allocation import Options, allocate
from nni_compress.search.costs import CostMeter, CostModel, cost_model
from nni_compress.search.curves import ErrorCurve, measure_curves
from nni_compress.search.dimensions import FilterDimension, SearchSpace
from nni_compress.search.uniform import Bundle, uniform_bundles
from nni_compress.support.progress import Progress
from nni_compress.surgery.pretrained_config import unexpressed_parts
from nni_compress.surgery.shrink import Shrinker

_log = logging.getLogger(__name__)

CLOSE_ENOUGH = 0.97  # a candidate that uses this fraction of a budget needs no more tuning
_HELD_OUT = 4  # one calibration batch in this many measures the fidelity

# For each kind of cost, such as "macs", a fraction of the dense model's cost.
Shares = Mapping[str, float]


@dataclass(frozen=True)
class Candidate:
    """A pruned model that the search has built.

    Attributes:
        cuts: The number of units removed from each search dimension.
        costs: The measured costs, as fractions of the dense model's.
    """

    model: nn.Module
    cuts: Sequence[int]
    costs: Shares


class CandidateBuilder:
    """Chooses how much to prune from each search dimension, and builds the pruned models.

    Call `check_reachable`, then `prepare`, and then `allocate` and `build` as often as needed.

    Args:
        dense: A private copy of the user's model.
        space: The search space that was found in `dense`.
        kinds: The kinds of cost that have a budget.
        uniform: Whether to build only models whose config can express their shapes.
    """

    def __init__(
        self,
        dense: nn.Module,
        dummy_input: Any,
        calibration: Calibration,
        space: SearchSpace,
        kinds: Sequence[str],
        round_to: int | None,
        *,
        uniform: bool = False,
    ) -> None:
        self.dense, self.space, self.meter = dense, space, CostMeter(dense, dummy_input)
        self._input, self._calibration = dummy_input, calibration
        self._kinds, self._round_to = kinds, round_to
        self._shrinks = space.algorithm == "refit_filter"
        self._half_pruned = self._pin_what_cannot_shrink() if self._shrinks else dense
        self._bundles = uniform_bundles(dense, space, self._reloads) if uniform else None
        self.curves: list[ErrorCurve] = []
        self._cost_models: dict[str, CostModel] = {}

    def _pin_what_cannot_shrink(self) -> nn.Module:
        """Shrink a draft with about half of each dimension pruned, and return it.

        Dimensions that `shrink` leaves unchanged for a stated reason are removed from the search.
        """
        choices = [dimension.choices(1, 1) for dimension in self.space.free]
        masked = self._masked([cuts[len(cuts) // 2] for cuts in choices], is_draft=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = self._shrink(masked, is_draft=False)
        stayed = {index: g.note for index, g in enumerate(result.report) if g.after == g.before}
        for dimension in list(self.space.free):
            if isinstance(dimension, FilterDimension) and (reason := stayed.get(dimension.index)):
                self.space.pin(dimension, reason)
        return result.model

    def _reloads(self, bundle: Bundle) -> bool:
        cuts = self._spread([bundle], [bundle.choices(1, 1)[1]])
        return not unexpressed_parts(self._model(cuts, is_draft=True))

    def _free_bundles(self) -> list[Bundle]:
        """Return the sets of dimensions for which the search makes one choice."""
        if self._bundles is None:
            return [Bundle([dimension]) for dimension in self.space.free]
        free = set(self.space.free)  # the calibration data may not have reached them all
        return [bundle for bundle in self._bundles if free.issuperset(bundle.dimensions)]

    def _spread(self, bundles: Sequence[Bundle], cuts: Sequence[int]) -> list[int]:
        """Turn a cut for each of some bundles into one for each dimension."""
        pairs = zip(bundles, cuts, strict=True)
        by_dimension = {each: int(cut) for bundle, cut in pairs for each in bundle.dimensions}
        return [by_dimension.get(dimension, 0) for dimension in self.space.free]

    def deepest(self) -> list[int]:
        """Return the largest number of units that can be removed from each dimension."""
        bundles = self._free_bundles()
        return self._spread(bundles, [bundle.choices(self._round_to, 1)[-1] for bundle in bundles])

    def check_reachable(self, budgets: Shares) -> None:
        """Raise a `ConfigError` if even the smallest possible model exceeds a budget."""
        smallest = self.build(self.deepest(), is_draft=True)
        for kind, budget in budgets.items():
            if smallest.costs[kind] > budget:
                raise self.unreachable(kind, budget, smallest)

    def unreachable(self, kind: str, budget: float, smallest: Candidate) -> ConfigError:
        """Return an error that explains why a budget can't be met."""
        largest = self.meter.by_module(smallest.model, kind).most_common(3)
        pins = list(self.space.pins.items())[:3]
        reasons = [
            f"The {'outputs' if self._shrinks else 'weights'} of {n!r} stay: {why}"
            for n, why in pins
        ]
        limit = "Recurrent layers are cut only if config_list names them"
        if not self._shrinks:
            limit = "Only linear layers and convolutions lose weights"
        kinds = {kind_of(smallest.model.get_submodule(name)) for name, _ in largest}
        if Kind.RECURRENT in kinds or not self._shrinks:
            reasons.append(limit)
        if self._bundles is not None:
            reasons.insert(0, "With uniform=True, only what the config can express is cut")
        return ConfigError(
            f"{kind}={budget:g} can't be met: the smallest that can be reached is "
            f"{kind}={np.ceil(smallest.costs[kind] * 1e4) / 1e4:g}. Most of that is in "
            f"{listing(name or 'the model itself' for name, _ in largest)}. "
            + ". ".join([*reasons, "Raise the budget, or let more be cut"]),
            path=(kind,),
        )

    def prepare(self) -> None:
        """Measure the error curves and fit the cost models, which `allocate` needs."""
        with Progress("measuring what each cut costs"):
            bundles = [bundle.dimensions for bundle in self._bundles or ()]
            self.curves = measure_curves(self.dense, self.space, self._calibration, bundles)
        for kind in self._kinds:
            self._cost_models[kind] = cost_model(
                kind, self.space, self.dense, self._half_pruned, self._input
            )

    def predicted(self, cuts: Sequence[int]) -> Shares:
        """Return the costs that the cost models predict for these cuts."""
        shares = np.array(
            [cut / dimension.size for cut, dimension in zip(cuts, self.space.free, strict=True)]
        )
        return {kind: model.share(shares) for kind, model in self._cost_models.items()}

    def allocate(self, limits: Shares) -> list[int]:
        """Return the cuts with the least estimated error whose predicted costs meet the limits.

        Without `round_to`, widths are rounded to a hardware-friendly multiple, which is halved
        until the result uses nearly all of the budget.
        """
        multiple = _fast_multiple(self.dense) if "latency" in limits else 8
        while True:
            is_finest = multiple == 1 or bool(self._round_to) or not self._shrinks
            cuts = self._allocate(limits, multiple, CLOSE_ENOUGH if is_finest else 0)
            used = max(
                cost / max(limits[kind], 1e-9) for kind, cost in self.predicted(cuts).items()
            )
            least = 0.9 if "latency" in limits else (1 + CLOSE_ENOUGH) / 2
            if least <= used <= 1 or is_finest:
                return cuts
            multiple //= 2

    def _allocate(self, limits: Shares, multiple: int, least: float) -> list[int]:
        bundles, curves = self._free_bundles(), dict(zip(self.space.free, self.curves, strict=True))
        choices = [bundle.choices(self._round_to, multiple) for bundle in bundles]
        options = [
            Options(
                cuts / b.dimensions[0].size, np.sum([curves[d].at(cuts) for d in b.dimensions], 0)
            )
            for cuts, b in zip(choices, bundles, strict=True)
        ]
        members = np.array([self._spread([bundle], [1]) for bundle in bundles])
        members = members.reshape(len(bundles), len(curves))
        costs = [(self._cost_models[kind].bundled(members), limits[kind]) for kind in limits]
        chosen = zip(choices, allocate(options, costs, least), strict=True)
        return self._spread(bundles, [cuts[index] for cuts, index in chosen])

    def build(self, cuts: Sequence[int], *, is_draft: bool) -> Candidate:
        """Prune a copy of the dense model, and measure its costs.

        A draft has the right sizes, but is pruned by magnitude and isn't refitted.
        """
        model = self._model(cuts, is_draft=is_draft)
        costs = {kind: self.meter.share(model, kind) for kind in self._kinds}
        summary = ", ".join(f"{kind} {share:.1%}" for kind, share in costs.items())
        _log.info("built a %s with %s", "draft" if is_draft else "refitted model", summary)
        return Candidate(model, cuts, costs)

    def fidelity(self, candidate: Candidate, validation: Calibration | None) -> Fidelity:
        """Measure how close a candidate is to the dense model, on samples that it hasn't seen.

        Without `validation`, a twin with the same cuts is fitted on three quarters of the batches,
        and measured on the rest. The candidate itself must stay fitted on all of them, so that its
        `config_list` rebuilds it.
        """
        if validation is not None:
            return measure_fidelity(candidate.model, self.dense, validation, "the validation data")
        batches, subset = list(self._calibration.batches), self._calibration.with_batches
        if len(batches) == 1:
            source = "the only calibration batch, which it was fitted on"
            return measure_fidelity(candidate.model, self.dense, self._calibration, source)
        fitted = subset([batch for index, batch in enumerate(batches) if index % _HELD_OUT != 1])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the real refit has given its warnings
            twin = self._masked(candidate.cuts, is_draft=False, calibration=fitted)
        held_out = subset(batches[1::_HELD_OUT])
        return measure_fidelity(twin, self.dense, held_out, "held-out calibration batches")

    def _model(self, cuts: Sequence[int], *, is_draft: bool) -> nn.Module:
        with Progress("measuring a draft" if is_draft else "refitting"), warnings.catch_warnings():
            if is_draft:
                warnings.simplefilter("ignore")
            model = self._masked(cuts, is_draft=is_draft)
            return (
                self._shrink(model, is_draft=is_draft).model
                if self._shrinks and any(cuts)
                else model
            )

    def _shrink(self, masked: nn.Module, *, is_draft: bool) -> Shrinker[nn.Module]:
        """Shrink a model. Unless it is a draft, check it on all the calibration data too."""
        calibration = None if is_draft else self._calibration
        return Shrinker(masked, self._input, exact=True, calibration=calibration)

    def _masked(
        self, cuts: Sequence[int], *, is_draft: bool, calibration: Calibration | None = None
    ) -> nn.Module:
        model = clean_copy(self.dense)
        if not any(cuts):
            return model
        algorithm = ("l1" if self._shrinks else "level") if is_draft else self.space.algorithm
        config_list = self.space.config_list(cuts)
        pruner = OneshotPruner(
            model, config_list, algorithm, dummy_input=self._input, process_group=False
        )
        calibration = calibration or self._calibration
        pruner.compress(calibration.batches, forward=calibration.forward)
        return pruner.finalize()


def _fast_multiple(model: nn.Module) -> int:
    """Return how many floats fit in a vector register. Kernels pad channels to such multiples."""
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return 16 if is_wide or device_of(model).type != "cpu" else 8
