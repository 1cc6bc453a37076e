"""The methods that remove filters: `width`, `experts` and `hidden`. One pruner applies them all."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import ClassVar

from torch import nn

from nni_compress.calibration.data import Calibration
from nni_compress.execution.models import structural_copy
from nni_compress.graph.groups import EXPERTS, HIDDEN
from nni_compress.layers.adapter import adapter_for, kind_of
from nni_compress.layers.layout import Kind
from nni_compress.layers.norms import SpanningNormAdapter
from nni_compress.layers.routers import find_mixtures
from nni_compress.number_formats.int4 import Int4
from nni_compress.pruners.rotation import NotRotatableError, rotated
from nni_compress.search.methods.base import (
    Advisor,
    Bundle,
    Curves,
    Cuts,
    ErrorCurve,
    Step,
    Subject,
    Work,
)
from nni_compress.search.methods.bits import Bits
from nni_compress.search.methods.curves import CurveMeter, evenly_spread
from nni_compress.search.methods.dimensions import FilterDimension, PrunedDimension
from nni_compress.search.methods.error_meter import ErrorMeter
from nni_compress.search.methods.pruning import PruningMethod, prune
from nni_compress.search.methods.space import SearchSpace, filter_space
from nni_compress.search.methods.uniform import uniform_bundles
from nni_compress.surgery.pretrained_config import unexpressed_parts
from nni_compress.surgery.report import ShrinkReport
from nni_compress.surgery.shrink import Shrinker


class FilterMethod(PruningMethod):
    """It only notes its entries in the work, for `Shrinking`.

    Attributes:
        unit: That of its entries.
    """

    unit: ClassVar[str | None] = None
    rounds_widths = True

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject, self._space_of(subject.dense, subject))
        if subject.goal.uniform:
            self._bundles = uniform_bundles(subject.dense, self.space, self._reloads)

    def _space_of(self, model: nn.Module, subject: Subject) -> SearchSpace:
        return filter_space(model, subject.dummy_input, subject.config_list, self.unit)

    def apply(self, work: Work, cuts: Cuts) -> bool:
        if any(map(cuts.get, self.space.free)):
            work.pending[self.name] = self.config_list(cuts)
        return False

    def limits(self, largest: Sequence[nn.Module]) -> list[str]:
        return [f"The outputs of {name!r} stay: {why}" for name, why in [*self.pins.items()][:3]]

    def _draft(self, cuts: Cuts, calibration: Calibration | None) -> tuple[nn.Module, ShrinkReport]:
        work = Work(
            structural_copy(self.subject.dense), None, pending={self.name: self.config_list(cuts)}
        )
        with warnings.catch_warnings(action="ignore"):
            shrinker = _shrunk(self.subject, work, calibration)
        return shrinker.model, shrinker.report

    def _confirm(self) -> None:
        """Cut most of everything and run all batches, to see what the model's code won't let go."""
        if self.subject.on_disk is not None or not self.space.free:
            return
        choices = {dimension: dimension.choices(1, 1) for dimension in self.space.free}
        deep: Cuts = {each: cuts[3 * len(cuts) // 4] for each, cuts in choices.items()}
        report = self._draft(deep, self.subject.calibration)[1]
        stayed = {index: g.note for index, g in enumerate(report) if g.after == g.before}
        for dimension in list(self.space.free):
            if isinstance(dimension, FilterDimension) and (reason := stayed.get(dimension.index)):
                self.space.pin(dimension, reason)

    def _reloads(self, bundle: Bundle) -> bool:
        if self.subject.on_disk is not None:
            return True
        cuts = dict.fromkeys(bundle.dimensions, bundle.choices(1, 1)[1])
        return not unexpressed_parts(self._draft(cuts, None)[0])


class Width(FilterMethod):
    """Removes channels and attention heads."""

    name = "width"

    def limits(self, largest: Sequence[nn.Module]) -> list[str]:
        reasons = super().limits(largest)
        if any(kind_of(layer) is Kind.RECURRENT for layer in largest):
            reasons.append("Recurrent layers are cut only if config_list names them")
        return reasons


class Experts(FilterMethod):
    """Removes whole experts. Each token still visits as many, so that saves no time."""

    name = unit = EXPERTS
    saves = ("params", "nonzeros", "bytes")
    rounds_widths = False

    @classmethod
    def is_wanted(cls, subject: Subject) -> bool:
        return super().is_wanted(subject) and bool(find_mixtures(subject.dense))


class Hidden(FilterMethod):
    """Narrows the residual stream, which is first turned to its principal axes if it can be."""

    name = unit = HIDDEN

    @classmethod
    def is_wanted(cls, subject: Subject) -> bool:
        adapters = map(adapter_for, subject.dense.modules())
        has_norms = any(isinstance(each, SpanningNormAdapter) for each in adapters)
        return super().is_wanted(subject) and has_norms and subject.on_disk is None

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        if "bytes" in subject.goal.kinds and Bits.is_wanted(subject):
            # At any other width, nearly all four-bit weights would need smaller groups.
            for dimension in self.space.free:
                assert isinstance(dimension, FilterDimension)
                dimension.multiple = Int4.default_group_size

    @cached_property
    def _rotated(self) -> nn.Module | None:
        data = self.subject.calibration
        with suppress(NotRotatableError):
            return rotated(self.subject.dense, data.with_batches(evenly_spread([*data.batches])))
        return None

    def before_measuring(self, meter: ErrorMeter) -> None:
        few = (reader for each in self.space.free for reader in evenly_spread(each.readers))
        meter.wanted |= {reader.ref.name for reader in few}

    def measure(self, meter: ErrorMeter, advisor: Advisor) -> Curves:
        """A cut changes the norms' statistics, which no layer's gradient shows, so it is tried."""
        if not self.space.free:
            return {}
        if self._rotated is not None:
            meter = ErrorMeter(self._rotated, self.subject.calibration)
        if advisor.has_alternative and not self._may_pay(meter, advisor):
            del self._rotated  # a whole copy of the model
            return {}
        self._confirm()
        space = self._twin_space(meter)
        (curves := CurveMeter(space, meter, by_trials=True)).measure(space.free)
        return self._as_ours(curves.curves())

    def _may_pay(self, meter: ErrorMeter, advisor: Advisor) -> bool:
        """Try a cut without any refit, and take a refit to gain what it does in a few readers."""
        space = self._twin_space(meter)
        wholes = [each for each in space.free if isinstance(each, FilterDimension)]
        space.free = [each.with_readers(evenly_spread(each.readers)) for each in wholes]
        (curves := CurveMeter(space, meter)).measure(space.free)
        if not advisor.may_pay(self._as_ours(estimates := curves.curves())):
            return False  # even without the other readers' errors
        tried = {
            each: ErrorCurve(curve.cuts, curve.errors * curves.miss_without_refit(each))
            for each, curve in estimates.items()
        }
        return advisor.may_pay(self._as_ours(tried))

    def _twin_space(self, meter: ErrorMeter) -> SearchSpace:
        """Return its dimensions afresh, in the model that the meter has."""
        space, names = self._space_of(meter.model, self.subject), {d.name for d in self.space.free}
        space.free = [each for each in space.free if each.name in names]
        return space

    def _as_ours(self, curves: Mapping[PrunedDimension, ErrorCurve]) -> Curves:
        ours = {each.name: each for each in self.space.free}
        return {ours[each.name]: curve for each, curve in curves.items()}

    def apply(self, work: Work, cuts: Cuts) -> bool:
        if any(map(cuts.get, self.space.free)) and work.calibration and self._rotated is not None:
            work.model = structural_copy(self._rotated)
        return super().apply(work, cuts)


class Shrinking(Step):
    """Makes the cuts that the methods before it have noted, with one refit for all."""

    name = "shrinking"

    @classmethod
    def is_wanted(cls, subject: Subject) -> bool:
        return any(method.is_wanted(subject) for method in (Width, Experts, Hidden))

    def apply(self, work: Work, cuts: Cuts) -> bool:
        if not work.pending:
            return False
        if self.subject.on_disk is None:
            # Each method has run a draft on all batches, which has shown what other branches need.
            work.model = _shrunk(self.subject, work, None).model
        else:
            prune(self.subject, work, work.entries(), "refit_filter")
        return True


def _shrunk(subject: Subject, work: Work, calibration: Calibration | None) -> Shrinker[nn.Module]:
    prune(subject, work, work.entries(), "refit_filter")
    is_exact = HIDDEN not in work.pending
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The cut isn't exact")  # the refit was for this model
        return Shrinker(work.model, subject.dummy_input, exact=is_exact, calibration=calibration)
