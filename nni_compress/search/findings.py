"""Measuring the finished model, and what each method did to it, for the report."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from nni_compress.calibration.data import Calibration, hold_out
from nni_compress.profiling.fidelity import AGREEMENT, ERROR, RISING, Fidelity, measure_fidelity
from nni_compress.quantizers.quantize import quantize
from nni_compress.search.budgeting.candidates import Candidate, CandidateBuilder
from nni_compress.search.goal import Shares
from nni_compress.search.methods.bits import Bits
from nni_compress.search.methods.pruning import PruningMethod
from nni_compress.search.report import AutoReport, Choice, Contribution, Neighbour
from nni_compress.surgery.report import describe_edits

_HELD_OUT = 4  # one calibration batch in this many measures a plain pruning's fidelity
_NEIGHBOURS = (0.6, 0.7, 0.8, 0.9, 1.15, 1.3, 1.5, 2)  # as multiples of the result's cost

HeldOut = tuple[Calibration, str]  # some batches, and where they come from


def first_pruning(builder: CandidateBuilder) -> PruningMethod | None:
    """Return the first method that a pruner applies. The result's `config_list` has its cuts."""
    return next((m for m in builder.methods.values() if isinstance(m, PruningMethod)), None)


def build_report(
    builder: CandidateBuilder, best: Candidate, scores: Shares, held_out: HeldOut | None
) -> AutoReport:
    subject, pruning = builder.subject, first_pruning(builder)
    goal = subject.goal
    # What a pruner alone may cut is listed in full, and otherwise only what was cut.
    listed = pruning.space.free if pruning and goal.is_plain else best.cuts
    choices = tuple(
        Choice(
            each.name,
            each.unit,
            each.size,
            each.size - cut,
            builder.error({each: cut} if cut else {}),
        )
        for each in listed
        for cut in [best.cuts.get(each, 0)]
    )
    others = [] if "nonzeros" in goal.budgets else ["macs", "params"]
    kinds = list(dict.fromkeys([*goal.kinds, *others, *([] if goal.is_plain else ["bytes"])]))

    def costs(model: nn.Module, known: Shares) -> Shares:
        return {kind: known.get(kind) or builder.meter.share(model, kind) for kind in kinds}

    reached, rows, baseline = costs(best.model, best.costs), [], None
    if held_out is None:
        fidelity = _fidelity_of_twin(builder, best)
    else:
        fidelity = measure_fidelity(best.model, subject.dense, *held_out)
        for name, model in list(best.stages.items())[:-1]:
            rows.append(
                Contribution(
                    name, costs(model, {}), measure_fidelity(model, subject.dense, *held_out)
                )
            )
        rows += [Contribution(name, reached, fidelity) for name in list(best.stages)[-1:]]
        if Bits.name in builder.methods:
            model, its_fidelity = _plain_int8(builder, held_out)
            baseline = Contribution("plain int8", costs(model, builder.uncut.costs), its_fidelity)
    return AutoReport(
        choices,
        pruning.space.algorithm if pruning else "",
        goal.budgets,
        reached,
        scores,
        builder.pins,
        tuple(describe_edits(best.model, with_configs=Bits.name not in best.stages)),
        fidelity,
        tuple(rows),
        baseline,
        tuple(_neighbours(builder, best, fidelity, baseline)),
    )


def _plain_int8(builder: CandidateBuilder, held_out: HeldOut) -> tuple[nn.Module, Fidelity]:
    subject, data = builder.subject, builder.subject.calibration
    with warnings.catch_warnings(action="ignore"):
        result = quantize(
            subject.dense,
            subject.dummy_input,
            data.batches,
            algorithm="nearest",
            forward=data.forward,
            validation=held_out[0].batches,
        )
    assert result.report.fidelity is not None
    return result.model, replace(result.report.fidelity, source=held_out[1])


def _fidelity_of_twin(builder: CandidateBuilder, candidate: Candidate) -> Fidelity:
    """Fit a twin with the same cuts on three quarters of the batches, and measure it on the rest.

    The candidate itself must stay fitted on all of them, so that its `config_list` rebuilds it.
    """
    dense, data = builder.subject.dense, builder.subject.calibration
    if len(batches := list(data.batches)) == 1:
        source = "the only calibration batch, which it was fitted on"
        return measure_fidelity(candidate.model, dense, data, source)
    fitted, held_out = map(data.with_batches, hold_out(batches, _HELD_OUT))
    with warnings.catch_warnings(action="ignore"):  # the real refit has given its warnings
        twin = builder.refitted(candidate.cuts, fitted)
    return measure_fidelity(twin, dense, held_out, "held-out calibration batches")


def _neighbours(
    builder: CandidateBuilder, best: Candidate, fidelity: Fidelity, baseline: Contribution | None
) -> Iterator[Neighbour]:
    """Estimate the fidelity at other budgets, by scaling the result's with the predicted error."""
    if not (error := builder.error(best.cuts)):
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
    predicted = builder.predicted(best.cuts)[kind]
    for multiple in _NEIGHBOURS:
        cuts = builder.allocate({kind: multiple * predicted}, is_rough=True)
        if cuts and (ratio := builder.predicted(cuts)[kind] / predicted) <= multiple:
            far = own + of_cuts * ((builder.error(cuts) / error) ** power - 1)
            far = min(max(far, min(own, 0)), 700)
            sign = -1 if measure in RISING else 1
            yield Neighbour(
                kind, ratio * best.costs[kind], far if measure == ERROR else math.exp(sign * far)
            )
