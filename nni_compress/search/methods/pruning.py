"""The methods that a pruner applies: `width` removes channels, and `sparsity` zeroes weights."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import nn

from nni_compress.config.entries import Entry
from nni_compress.execution.models import clean_copy
from nni_compress.layers.adapter import kind_of
from nni_compress.layers.layout import Kind
from nni_compress.pruners.oneshot import OneshotPruner
from nni_compress.search.methods.base import (
    Bundle,
    Cuts,
    ErrorCurve,
    Method,
    Predict,
    SearchDimension,
    Subject,
    Work,
)
from nni_compress.search.methods.curves import measure_curves
from nni_compress.search.methods.dimensions import (
    FilterDimension,
    WeightDimension,
    find_search_space,
)
from nni_compress.search.methods.error_meter import ErrorMeter
from nni_compress.search.methods.uniform import uniform_bundles
from nni_compress.surgery.pretrained_config import unexpressed_parts
from nni_compress.surgery.shrink import Shrinker


class PruningMethod(Method):
    """A draft is pruned by magnitude, and the real model is refitted."""

    draft_algorithm: ClassVar[str]
    space_options: ClassVar[Mapping[str, bool]]  # what `find_search_space` is asked for

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self.space = find_search_space(
            subject.dense, subject.dummy_input, subject.config_list, **self.space_options
        )
        self.pins = self.space.pins
        self._bundles: list[Bundle] | None = None

    def bundles(self) -> list[Bundle]:
        if self._bundles is None:
            return [Bundle([dimension]) for dimension in self.space.free]
        free: set[SearchDimension] = set(self.space.free)  # the data may not have reached them all
        return [bundle for bundle in self._bundles if free.issuperset(bundle.dimensions)]

    def measure(self, meter: ErrorMeter, predict: Predict) -> Mapping[SearchDimension, ErrorCurve]:
        bundles = [bundle.dimensions for bundle in self._bundles or ()]
        curves = measure_curves(
            self.subject.dense, self.space, meter, bundles, self._reach(predict)
        )
        return dict(zip(self.space.free, curves, strict=True))

    def _reach(self, predict: Predict) -> float:
        """Return twice the share by which a cut of all dimensions alike would meet the budgets."""
        budgets = self.subject.goal.budgets
        for share in np.linspace(0.05, 0.5, 10) if budgets else ():
            costs = predict({each: round(share * each.most) for each in self.space.free})
            if all(costs[kind] <= budget for kind, budget in budgets.items()):
                return 2 * float(share)
        return 1

    def limits(self, largest: Sequence[nn.Module]) -> list[str]:
        what = "weights" if self.space_options["unstructured"] else "outputs"
        return [f"The {what} of {name!r} stay: {why}" for name, why in list(self.pins.items())[:3]]

    def config_list(self, cuts: Cuts) -> list[Entry]:
        """Return the entries with which a pruner makes these cuts in the dense model."""
        return self.space.config_list([cuts.get(dimension, 0) for dimension in self.space.free])

    def apply(self, work: Work, cuts: Cuts) -> bool:
        if is_cut := any(map(cuts.get, self.space.free)):
            self._prune(work, self.config_list(cuts))
        return is_cut

    def _prune(self, work: Work, entries: list[Entry]) -> None:
        data = work.calibration or self.subject.calibration
        pruner = OneshotPruner(
            work.model,
            list(filter(None, (_renamed(entry, work) for entry in entries))),
            self.space.algorithm if work.calibration else self.draft_algorithm,
            dummy_input=self.subject.dummy_input,
            process_group=False,
        )
        pruner.compress(data.batches, forward=data.forward)
        pruner.finalize()


def _renamed(entry: Entry, work: Work) -> Entry | None:
    key = "op_names" if "op_names" in entry else "tensor_fqn"
    names = [name for name in map(work.rename, entry[key]) if name is not None]
    return entry | {key: names} if names else None


class Sparsity(PruningMethod):
    """Zeroes single weights. A file then needs a bit for each, to say which those are."""

    name, draft_algorithm = "sparsity", "level"
    saves = ("nonzeros", "bytes")
    space_options: ClassVar = {"unstructured": True}

    @classmethod
    def is_wanted(cls, subject: Subject) -> bool:
        goal = subject.goal
        # It is slow to measure, and as long as four bits will do, they cost less error.
        is_outdone = "quantize" in goal.methods and goal.budgets.get("bytes", 0) >= 1 / 8
        return super().is_wanted(subject) and not is_outdone

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        if "bytes" in subject.goal.kinds:
            for dimension in self.space.free:
                assert isinstance(dimension, WeightDimension)
                bits = 8 * dimension.wrappers[0].ref.tensor.itemsize
                dimension.stored_bits = 4 if "quantize" in subject.goal.methods else bits

    def limits(self, largest: Sequence[nn.Module]) -> list[str]:
        return [*super().limits(largest), "Only linear layers and convolutions lose weights"]


class Width(PruningMethod):
    """Removes channels and attention heads."""

    name, draft_algorithm = "width", "l1"
    space_options: ClassVar = {"unstructured": False}
    rounds_widths = True

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._half_cut = self._pin_what_cannot_shrink()
        if subject.goal.uniform:
            self._bundles = uniform_bundles(subject.dense, self.space, self._reloads)

    def apply(self, work: Work, cuts: Cuts) -> bool:
        if is_cut := super().apply(work, cuts):
            # The half-cut draft has run on all batches, and has shown what other branches need.
            work.model = self._shrink(work.model, None).model
        return is_cut

    def half_cut(self) -> nn.Module:
        return clean_copy(self._half_cut)

    def limits(self, largest: Sequence[nn.Module]) -> list[str]:
        reasons = super().limits(largest)
        if any(kind_of(layer) is Kind.RECURRENT for layer in largest):
            reasons.append("Recurrent layers are cut only if config_list names them")
        return reasons

    def _shrink(self, masked: nn.Module, calibration: Any) -> Shrinker[nn.Module]:
        return Shrinker(masked, self.subject.dummy_input, exact=True, calibration=calibration)

    def _pin_what_cannot_shrink(self) -> nn.Module:
        """Shrink a draft, and withdraw the dimensions that stay whole for a stated reason."""
        choices = {dimension: dimension.choices(1, 1) for dimension in self.space.free}
        work = Work(clean_copy(self.subject.dense), None)
        with warnings.catch_warnings(action="ignore"):
            super().apply(work, {each: cuts[len(cuts) // 2] for each, cuts in choices.items()})
            result = self._shrink(work.model, self.subject.calibration)
        stayed = {index: g.note for index, g in enumerate(result.report) if g.after == g.before}
        for dimension in list(self.space.free):
            if isinstance(dimension, FilterDimension) and (reason := stayed.get(dimension.index)):
                self.space.pin(dimension, reason)
        return result.model

    def _reloads(self, bundle: Bundle) -> bool:
        work = Work(clean_copy(self.subject.dense), None)
        with warnings.catch_warnings(action="ignore"):
            self.apply(work, dict.fromkeys(bundle.dimensions, bundle.choices(1, 1)[1]))
        return not unexpressed_parts(work.model)
