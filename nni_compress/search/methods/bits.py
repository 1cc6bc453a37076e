"""The method `quantize`. Every layer gets eight bits, and the search chooses which get four."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from nni_compress.config.entries import Entry
from nni_compress.execution.batches import device_of
from nni_compress.execution.tensors import TensorRef
from nni_compress.maskers.plan import Plan
from nni_compress.quantizers.recipe import Recipe
from nni_compress.quantizers.targets import Target, find_targets
from nni_compress.rounders import NearestRounder, RefitRounder
from nni_compress.runtimes import find_runtime
from nni_compress.search.methods.base import (
    Bundle,
    Counts,
    Cuts,
    ErrorCurve,
    Method,
    Predict,
    SearchDimension,
    Subject,
    Work,
)
from nni_compress.search.methods.error_meter import ErrorMeter
from nni_compress.support.progress import progress
from nni_compress.surgery.probes import with_noise

_FOUR_BITS: Entry = {"op_types": ["default"], "quant_bits": 4}
_REFIT_GAIN = 0.25  # about what `refit` leaves of the error of rounding to the nearest


class BitsDimension(SearchDimension):
    """The bits of one weight, which may lose four of its eight."""

    unit, size = "bits", 8

    def __init__(self, target: Target) -> None:
        self.target = target

    @property
    def name(self) -> str:
        return self.target.layer.label

    def choices(self, round_to: int | None, preferred: int) -> Counts:
        return np.array([0, 4])

    def axes(self) -> Iterator[tuple[TensorRef, Hashable, float]]:
        target, inputs = self.target, self.target.layer.shape[1:].numel()
        wide = target.runtime.formats[self.size][0]().row_bytes(inputs)
        # A cut of four is half of the units.
        yield target.layer.ref, self.unit, 2 * (1 - target.format.row_bytes(inputs) / wide)


class Bits(Method):
    """Four bits save only bytes. They take float inputs, and so are slower than eight."""

    name = "quantize"
    saves = ("bytes",)
    acts_uncut = True
    fast_multiple = 16  # outputs in a vector of the integer kernels, and the smallest group

    @classmethod
    def offer(cls, kind: str) -> list[str]:
        return ['methods="all" would also quantise'] if kind in ("bytes", "latency") else []

    @classmethod
    def is_wanted(cls, subject: Subject) -> bool:
        """Without the kernel, integers are slower than floats, and more would have to be cut."""
        goal = subject.goal
        is_for_speed = "latency" in goal.kinds and "bytes" not in goal.kinds
        is_slower = not find_runtime(goal.runtime).gains_from_integers(device_of(subject.dense))
        return cls.name in goal.methods and not (is_for_speed and is_slower)

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        targets = find_targets(subject.dense, [_FOUR_BITS]) if "bytes" in subject.goal.kinds else []
        self._dimensions = list(map(BitsDimension, targets))

    def bundles(self) -> list[Bundle]:
        return [Bundle([dimension]) for dimension in self._dimensions]

    def measure(self, meter: ErrorMeter, predict: Predict) -> Mapping[SearchDimension, ErrorCurve]:
        curves: dict[SearchDimension, ErrorCurve] = {}
        for dimension in progress(self._dimensions, "rounding", "layer"):
            target, plan = dimension.target, Plan()
            plan.values[target.layer.ref] = target.nearest_values()
            gain = _REFIT_GAIN if target.is_solvable else 1
            curves[dimension] = ErrorCurve(
                np.array([0, 4]), np.array([0, gain * meter.error(plan)])
            )
        return curves

    def apply(self, work: Work, cuts: Cuts) -> bool:
        chosen = (each.target.layer.tensor_fqn for each in self._dimensions if cuts.get(each))
        entries: list[Entry] = [{"op_types": ["default"]}]
        if names := list(filter(None, map(work.rename, chosen))):
            entries.append({"tensor_fqn": names, "quant_bits": 4})
        data = self.subject.calibration
        data = work.calibration or data.with_batches(list(data.batches)[:1])
        rounder = RefitRounder() if work.calibration else NearestRounder()
        runtime = find_runtime(self.subject.goal.runtime)
        recipe = Recipe(runtime, runtime.find_formats(8), None, "auto", rounder, has_data=True)
        example = with_noise(self.subject.dummy_input)
        work.model, _ = recipe.apply(work.model.eval(), entries, example, data)
        return True
