"""Measuring the finished model, and what each method did to it, for the report."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from torch import nn

from nni_compress.calibration.data import Calibration, hold_out
from nni_compress.config.entries import Entry
from nni_compress.errors import listing
from nni_compress.execution.models import unshare
from nni_compress.profiling.fidelity import AGREEMENT, ERROR, RISING, Fidelity, measure_fidelity
from nni_compress.quantizers.quantize import quantize
from nni_compress.search.budgeting.candidates import Candidate, CandidateBuilder
from nni_compress.search.goal import Shares
from nni_compress.search.methods.base import Cuts
from nni_compress.search.methods.bits import Bits
from nni_compress.search.methods.pruning import PruningMethod
from nni_compress.search.report import AutoReport, Choice, Contribution, Later, Neighbour
from nni_compress.surgery.report import describe_edits

_HELD_OUT = 4  # one calibration batch in this many measures a plain pruning's fidelity
_DOUBTFUL = 0.5  # no kind of model can bear a larger relative error
_NEIGHBOURS = (0.6, 0.7, 0.8, 0.9, 1.15, 1.3, 1.5, 2)  # as multiples of the result's cost

HeldOut = tuple[Calibration, str]  # some batches, and where they come from


def pruning_methods(builder: CandidateBuilder) -> list[PruningMethod]:
    """Return those that the first pruner applies. The result's `config_list` has their cuts."""
    found = [each for each in builder.methods.values() if isinstance(each, PruningMethod)]
    return [each for each in found if each.space.algorithm == found[0].space.algorithm]


def config_list_of(builder: CandidateBuilder, cuts: Cuts) -> list[Entry]:
    methods = pruning_methods(builder)
    used = [each for each in methods if any(map(cuts.get, each.space.free))] or methods[-1:]
    return [entry for method in used for entry in method.config_list(cuts)]


def build_report(
    builder: CandidateBuilder, best: Candidate, scores: Shares, held_out: HeldOut | None
) -> tuple[AutoReport, Fidelity | None]:
    """Return the report, and the result's fidelity unless it is clearly not badly damaged."""
    subject, pruning = builder.subject, pruning_methods(builder)
    goal, dense = subject.goal, subject.original
    has_baseline = Bits.name in builder.methods and subject.on_disk is None
    # What a pruner alone may cut is listed in full, and otherwise only what was cut.
    listed = [each for m in pruning for each in m.space.free] if goal.is_plain else best.cuts
    choices = tuple(
        Choice(
            each.name,
            each.unit,
            each.size,
            each.size - cut,
            builder.chooser.error({each: cut} if cut else {}),
        )
        for each in listed
        for cut in [best.cuts.get(each, 0)]
    )
    others = [] if "nonzeros" in goal.budgets else ["macs", "params"]
    kinds = list(dict.fromkeys([*goal.kinds, *others, *([] if goal.is_plain else ["bytes"])]))

    def costs(model: nn.Module, known: Shares) -> Shares:
        return {kind: known.get(kind) or builder.meter.share(model, kind) for kind in kinds}

    @cache
    def fidelity() -> Fidelity:
        if held_out is None:
            return _fidelity_of_twin(builder, best.cuts)
        return measure_fidelity(best.model, dense, *held_out)

    @cache
    def baseline() -> Contribution | None:
        if held_out is None or not has_baseline:
            return None
        model, its_fidelity = _plain_int8(builder, held_out)
        return Contribution(
            "plain int8", costs(model, builder.uncut if builder.is_timed else {}), its_fidelity
        )

    def contributions() -> tuple[Contribution, ...]:
        assert held_out is not None
        *earlier, last = best.stages.items()
        rows = (
            Contribution(n, costs(m, {}), measure_fidelity(m, dense, *held_out)) for n, m in earlier
        )
        return *rows, Contribution(last[0], reached, fidelity())

    def neighbours() -> tuple[Neighbour, ...]:
        return tuple(_neighbours(builder, best, fidelity(), baseline()))

    reached = costs(best.model, best.costs)
    is_measured = held_out is not None or _may_be_damaged(builder, best)
    notes = describe_edits(best.model, with_configs=Bits.name not in best.stages)
    if builder.skipped:
        notes.append(f"By a first estimate, {listing(builder.skipped)} would have cost more.")
    builder.meter.forget_timers()
    measured = fidelity() if is_measured else None  # before the copies below take their memory
    if subject.on_disk is None and not (goal.is_plain and is_measured):
        for model in (subject.dense, *list(best.stages.values())[:-1]):
            unshare(model)  # the user may change their own before the report is read
    report = AutoReport(
        choices,
        pruning[0].space.algorithm if pruning else "",
        goal.budgets,
        reached,
        scores,
        builder.pins,
        tuple(notes),
        measured or Later(fidelity),
        Later(contributions) if held_out is not None and best.stages else (),
        Later(baseline),
        Later(neighbours),
    )
    return report, measured


def _may_be_damaged(builder: CandidateBuilder, best: Candidate) -> bool:
    """Judge by a batch that it was fitted on, and by the estimates, which are from unseen ones."""
    data = builder.subject.calibration
    first = data.with_batches(list(data.batches)[:1])
    seen = measure_fidelity(best.model, builder.subject.dense, first, "")
    error = max(seen.error or 0, math.sqrt(builder.chooser.error(best.cuts)))
    return replace(seen, error=error).is_damaged or error > _DOUBTFUL


def _plain_int8(builder: CandidateBuilder, held_out: HeldOut) -> tuple[nn.Module, Fidelity]:
    subject, data = builder.subject, builder.subject.calibration
    with warnings.catch_warnings(action="ignore"):
        result = quantize(
            subject.dense,
            subject.dummy_input,
            data.batches,
            algorithm="nearest",
            forward=data.forward,
            runtime=subject.goal.runtime,
            validation=held_out[0].batches,
        )
    assert result.report.fidelity is not None
    return result.model, replace(result.report.fidelity, source=held_out[1])


def _fidelity_of_twin(builder: CandidateBuilder, cuts: Cuts) -> Fidelity:
    """Fit a twin with the same cuts on three quarters of the batches, and measure it on the rest.

    The result itself must stay fitted on all of them, so that its `config_list` rebuilds it.
    """
    dense, data = builder.subject.dense, builder.subject.calibration
    if len(batches := list(data.batches)) == 1:
        source = "the only calibration batch, which it was fitted on"
        fitted = held_out = data
    else:
        source = "held-out calibration batches"
        fitted, held_out = map(data.with_batches, hold_out(batches, _HELD_OUT))
    with warnings.catch_warnings(action="ignore"):  # the real refit has given its warnings
        twin = builder.refitted(cuts, fitted)
    return measure_fidelity(twin, dense, held_out, source)


def _neighbours(
    builder: CandidateBuilder, best: Candidate, fidelity: Fidelity, baseline: Contribution | None
) -> Iterator[Neighbour]:
    """Estimate the fidelity at other budgets, by scaling the result's with the predicted error."""
    if not (error := builder.chooser.error(best.cuts)):
        return
    kind, measure = builder.subject.goal.kinds[0], fidelity.measure
    # The distance from the dense model grows with the squared error, or with its root.
    power = 0.5 if measure in (AGREEMENT, ERROR) else 1

    def distance(value: float) -> float:
        if measure in RISING:
            return -math.log(max(value, 1e-9))
        return value if measure == ERROR else math.log(value)

    own = distance(fidelity.value)
    # The cuts cause what plain int8 doesn't. But a few samples may show no difference between the
    # two, and deeper cuts would then seem free. So the cuts get at least half of the distance, and
    # where samples are counted, half a sample.
    of_cuts = max(
        own - (distance(baseline.fidelity.value) if baseline else 0),
        abs(own) / 2,
        0.5 / max(fidelity.samples, 1) if measure == AGREEMENT else 0,
    )
    predicted = builder.chooser.predicted(best.cuts)[kind]
    for multiple in _NEIGHBOURS:
        cuts = builder.chooser.allocate({kind: multiple * predicted}, is_rough=True)
        if cuts and (ratio := builder.chooser.predicted(cuts)[kind] / predicted) <= multiple:
            far = own + of_cuts * ((builder.chooser.error(cuts) / error) ** power - 1)
            far = min(max(far, min(own, 0)), 700)
            sign = -1 if measure in RISING else 1
            yield Neighbour(
                kind, ratio * best.costs[kind], far if measure == ERROR else math.exp(sign * far)
            )
