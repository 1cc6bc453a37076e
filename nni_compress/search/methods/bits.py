"""The method `quantize`. Every layer gets eight bits, and the search chooses which get four."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import numpy as np

from nni_compress.calibration.data import Split
from nni_compress.config.entries import Entry
from nni_compress.execution.batches import device_of
from nni_compress.execution.offloading import offloaded_tensors
from nni_compress.execution.tensors import TensorRef, index_tensors
from nni_compress.formats.coding import coded_size
from nni_compress.maskers.plan import Plan
from nni_compress.quantizers.by_block import quantize_by_block
from nni_compress.quantizers.folding import foldable
from nni_compress.quantizers.recipe import Recipe
from nni_compress.quantizers.rounding_errors import rounding_errors
from nni_compress.quantizers.targets import Target, find_targets
from nni_compress.rounders import NearestRounder, RefitRounder
from nni_compress.runtimes import find_runtime
from nni_compress.search.methods.base import (
    Advisor,
    Bundle,
    Counts,
    Curves,
    Cuts,
    ErrorCurve,
    Method,
    Remainder,
    SearchDimension,
    Stored,
    Subject,
    Work,
)
from nni_compress.search.methods.error_meter import ErrorMeter
from nni_compress.support.progress import progress
from nni_compress.surgery.probes import probe_of, with_noise

_FOUR_BITS: Entry = {"op_types": ["default"], "quant_bits": 4}
_ENTRY = 700  # at least what a quantised weight's further tensors add to a file's header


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
        self._runtime = runtime = find_runtime(subject.goal.runtime)
        is_counted = "bytes" in subject.goal.kinds
        targets = find_targets(subject.dense, [_FOUR_BITS], runtime=runtime) if is_counted else []
        self._targets = {target.layer.ref.name: target for target in targets}
        narrow = (target for target in targets if target.format.bits < BitsDimension.size)
        self._dimensions = {target.layer.ref.name: BitsDimension(target) for target in narrow}
        pairs = foldable(subject.dense, targets, probe_of(subject.dummy_input)) if targets else []
        norms = {norm for _, norm in pairs}
        self._folded = {  # a norm's bias goes on as its layer's
            name
            for name, ref in index_tensors(subject.dense).items()
            if ref.places[0].module in norms and ref.places[0].attribute != "bias"
        }

    def bundles(self) -> list[Bundle]:
        return [Bundle([dimension]) for dimension in self._dimensions.values()]

    def stored(self, name: str, left: Remainder, cuts: Cuts) -> Stored | None:
        """A layer may also get its smoothing."""
        if name in self._folded:
            return Stored(0, 0)
        if (target := self._targets.get(name)) is None:
            return None
        rows = target.layer.layout.outputs.size(left.shape)
        inputs, is_narrow = left.shape.numel() // rows, self._dimensions.get(name) in cuts
        format = target.format_for(inputs, 4 if is_narrow else 8)
        codes = rows * -(-inputs * format.bits // 8)
        coded = coded_size(codes, 1, left.density_of_pairs if format.bits == 4 else left.density)
        is_smoothed = len(left.shape) == 2 and self._runtime.takes_bytes(format)
        size = rows * format.row_bytes(inputs) - codes + coded
        return Stored(size, _ENTRY + 4 * inputs * is_smoothed)

    def measure(self, meter: ErrorMeter, advisor: Advisor) -> Curves:
        if not self._dimensions:
            return {}
        gradients, readers = (
            meter.gradients(self._targets),
            offloaded_tensors(self.subject.original),
        )
        curves: dict[SearchDimension, ErrorCurve] = {}
        for name, dimension in progress(self._dimensions.items(), "rounding", "layer"):
            target = dimension.target
            if (seen := gradients.of(name) if gradients else []) or not meter.makes_trials:
                read = readers.get(name, self.subject.original.get_parameter(name).detach)
                error = float(rounding_errors(target, read(), [target.format], seen))
            else:
                error = meter.error(Plan(values={target.layer.ref: target.nearest_values()}))
            curves[dimension] = ErrorCurve(np.array([0, 4]), np.array([0, error]))
        return curves

    def apply(self, work: Work, cuts: Cuts) -> bool:
        chosen = (
            each.target.layer.tensor_fqn for each in self._dimensions.values() if each in cuts
        )
        entries: list[Entry] = [{"op_types": ["default"]}]
        if names := list(filter(None, map(work.rename, chosen))):
            entries.append({"tensor_fqn": names, "quant_bits": 4})
        whole, runtime = self.subject.calibration, self._runtime
        first = whole.with_batches(list(whole.batches)[:1])
        rounder = RefitRounder() if work.calibration else NearestRounder()
        recipe = Recipe(runtime, runtime.find_formats(8), None, "auto", rounder, has_data=True)
        example, data = with_noise(self.subject.dummy_input), work.calibration or first
        if self.subject.on_disk is None:
            work.model, _ = recipe.apply(work.model.eval(), entries, example, data)
        else:
            split, folder = (
                Split(data, first, "a calibration batch"),
                work.folder and work.folder / self.name,
            )
            work.model, _, _ = quantize_by_block(
                work.model, entries, example, split, recipe, folder
            )
        return True
