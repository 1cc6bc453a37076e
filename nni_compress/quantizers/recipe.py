"""The steps that turn a float model, or one piece of it, into integers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from nni_compress.calibration.data import Calibration
from nni_compress.calibration.flow import Flow
from nni_compress.calibration.hook_stream import calibrate
from nni_compress.config.entries import Entry
from nni_compress.execution.batches import to_device
from nni_compress.execution.ranks import Ranks, portable
from nni_compress.number_formats.base import Format
from nni_compress.number_formats.int8 import Int8
from nni_compress.quantized.weight import QuantizedWeight
from nni_compress.quantizers.choice import choose_activations, is_convolutional
from nni_compress.quantizers.conversion import convert
from nni_compress.quantizers.folding import fold_norms
from nni_compress.quantizers.fused import check_fused
from nni_compress.quantizers.in_bytes.graph import is_plain_convolution
from nni_compress.quantizers.in_bytes.plan import Plan, Planner
from nni_compress.quantizers.ranges import STATISTICS
from nni_compress.quantizers.rounding import Heads, measure_heads, round_weights
from nni_compress.quantizers.smoothing import find_folds
from nni_compress.quantizers.targets import Target, check_finite, find_targets
from nni_compress.rounders.base import WeightRounder
from nni_compress.runtimes import Runtime
from nni_compress.support.progress import Progress
from nni_compress.surgery import probes


@dataclass(frozen=True)
class Recipe:
    """The arguments of `quantize` that hold for all layers.

    Attributes:
        formats: Each layer gets the first that fits it.
        has_data: Whether there is calibration data, and not just `dummy_input` in its place.
    """

    runtime: Runtime
    formats: Sequence[type[Format]]
    group_size: int | None
    activations: str | None
    rounder: WeightRounder
    has_data: bool
    is_symmetric: bool = False

    def targets(self, model: nn.Module, entries: list[Entry]) -> list[Target]:
        targets = find_targets(model, entries, self.formats, self.group_size, self.runtime)
        check_fused(model, targets)
        return targets

    def heads(self, dense: nn.Module, targets: Sequence[Target], data: Calibration) -> Heads:
        return measure_heads(dense, targets, data) if self.rounder.statistics else {}

    def apply(
        self,
        model: nn.Module,
        entries: list[Entry],
        example: Any,
        data: Calibration,
        *,
        may_copy: bool = True,
        heads: Heads | None = None,
    ) -> tuple[nn.Module, Sequence[Target]]:
        """Quantise a `structural_copy` in place, or a copy of it in which norms are folded.

        Args:
            heads: They must be given if the model is only a piece of one.
        """
        checks = [probes.probe_of(example), probes.probe_of_batch(data, next(iter(data.batches)))]
        check_finite(targets := self.targets(model, entries))
        if may_copy:
            model, _ = fold_norms(model, targets, checks)
        targets = self.targets(model, entries)
        heads = self.heads(model, self.targets(model, entries), data) if heads is None else heads
        flow = Flow(model, checks[0])
        usual = self.formats[0](self.group_size or self.formats[0].default_group_size)
        # If all other layers take floats, rounding only the head's input would save little time.
        is_grouped = self.activations == "auto" and not self.runtime.takes_bytes(usual)
        for target in targets:
            target.set_mode(is_symmetric=self.is_symmetric)
            if is_grouped and target.types is None and target.is_table:
                target.types = ["weight"]
        has_static = is_convolutional(targets, flow)
        convolutions = self._convolutions(targets, flow, has_static=has_static)
        folds = find_folds(targets, flow) if self.runtime.is_served else []
        costs, plan = self.runtime.costs, Plan()
        planner = Planner(model, flow, data, costs, self.activations, self.is_symmetric)
        with Progress("measuring the activations"):
            planned = convolutions if self.runtime.keeps_bytes else []
            if planned:
                plan = planner.plan(planned, checks[0])
            if layers := [target.layer for target in targets if self._needs_sample(target)]:
                calibrate(model, layers, STATISTICS, data.own_share(), data.ranks, must_reach=False)
            others = [target for target in targets if target not in planned]
            options = {"has_data": self.has_data, "has_static_convolutions": has_static}
            choose_activations(model, others, self.activations, flow, data, folds, **options)
            if static := [t for t in convolutions if t in others and "input_range" in t.ranges]:
                planner.add_output_ranges(static)
            _follow_first_rank(targets, data.ranks)

        def rounding() -> dict[str, QuantizedWeight]:
            with plan.simulated():
                fitted_on = data if self.has_data else None
                weights = round_weights(model, targets, self.rounder, fitted_on, heads)
            plan.add_points(model)
            by_tensor = {id(t.layer.ref.tensor): weights[t.layer.tensor_fqn] for t in targets}
            for fold in folds:
                fold.apply(by_tensor)
            return weights

        convert(model, targets, rounding, flow, checks)
        return model, targets

    def _convolutions(
        self, targets: Sequence[Target], flow: Flow, *, has_static: bool
    ) -> list[Target]:
        """Return those that an exported file may compute on bytes."""

        def is_wanted(target: Target) -> bool:
            if target.types is not None and set(target.types) != {"weight", "input"}:
                return False
            return self.activations == "static" or (self.activations == "auto" and has_static)

        return [
            target
            for target in targets
            if self.has_data and is_wanted(target) and target.format == Int8()
            if is_plain_convolution(target, flow)
        ]

    def settings(self) -> dict[str, Any]:
        """Return what a folder of blocks records. Version 1 knew only the bits."""
        own = {
            key: getattr(self, key) for key in ("group_size", "activations", "rounder", "has_data")
        }
        format = self.formats[0]
        is_usual = self.runtime.name == "torch" and format in self.runtime.own_formats()
        others = {} if is_usual else {"runtime": self.runtime.name, "format": format.name}
        return (
            {"bits": format.bits}
            | own
            | others
            | ({"symmetric": True} if self.is_symmetric else {})
        )

    def _needs_sample(self, target: Target) -> bool:
        """Tell whether a layer has activations to round, or a bias to correct."""
        if target.types is not None:
            rounds = len(target.types) > 1
        else:
            is_auto = self.activations == "auto"
            rounds = self.runtime.takes_bytes(target.format) if is_auto else bool(self.activations)
        return target.layer.is_matrix and (rounds or target.layer.bias_ref is not None)


def _follow_first_rank(targets: Sequence[Target], ranks: Ranks) -> None:
    """Gradients on a GPU vary from run to run, and the ranks must agree on which layers to join."""
    if ranks.size > 1:
        first = ranks.first([(t.mode, portable([t.smoothing, t.ranges])) for t in targets])
        for target, (mode, tensors) in zip(targets, first, strict=True):
            target.mode = mode
            target.smoothing, target.ranges = to_device(tensors, target.layer.ref.tensor.device)
