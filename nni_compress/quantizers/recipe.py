"""The steps that turn a float model, or one piece of it, into integers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from nni_compress.calibration.data import Calibration
from nni_compress.calibration.hook_stream import calibrate
from nni_compress.config.entries import Entry
from nni_compress.kernels.integer.swapping import make_quantized
from nni_compress.quantizers.choice import chain_convolutions, choose_activations
from nni_compress.quantizers.flow import Flow
from nni_compress.quantizers.folding import fold_norms
from nni_compress.quantizers.memory_format import settle_memory_format
from nni_compress.quantizers.ranges import STATISTICS
from nni_compress.quantizers.rounding import round_weights
from nni_compress.quantizers.targets import Target, check_finite, find_targets
from nni_compress.rounders.base import WeightRounder
from nni_compress.support.progress import Progress
from nni_compress.surgery import probes


@dataclass(frozen=True)
class Recipe:
    """The arguments of `quantize` that hold for all layers.

    Attributes:
        has_data: Whether there is calibration data, and not just `dummy_input` in its place.
        is_for_onnx: Whether its time in onnxruntime counts, and not that in torch.
    """

    bits: int
    group_size: int | None
    activations: str | None
    rounder: WeightRounder
    has_data: bool
    is_for_onnx: bool = False

    def apply(
        self,
        model: nn.Module,
        entries: list[Entry],
        example: Any,
        data: Calibration,
        *,
        may_copy: bool = True,
    ) -> tuple[nn.Module, Sequence[Target]]:
        """Quantise a `structural_copy` in place, or a copy of it in which norms are folded."""
        checks = [probes.probe_of(example), probes.probe_of_batch(data, next(iter(data.batches)))]
        check_finite(targets := find_targets(model, entries))
        if may_copy:
            foldable = [each.layer for each in targets if "output" not in (each.types or ())]
            model, _ = fold_norms(model, foldable, example, checks)
        targets, flow = (
            find_targets(model, entries, self.bits, self.group_size),
            Flow(model, example),
        )
        # Beside groups of weights, which take floats, a head alone would gain little from bytes.
        is_grouped = self.activations == "auto" and (self.bits == 4 or self.group_size is not None)
        for target in targets:
            if is_grouped and target.types is None and target.is_table:
                target.types = ["weight"]
        with Progress("measuring the activations"):
            if layers := [target.layer for target in targets if self._needs_sample(target)]:
                calibrate(model, layers, STATISTICS, data, must_reach=False)
            options = {"has_data": self.has_data, "is_for_onnx": self.is_for_onnx}
            choose_activations(model, targets, self.activations, flow, data, **options)
            chain_convolutions(targets, flow)
        del flow
        weights = round_weights(model, targets, self.rounder, data if self.has_data else None)
        settle_memory_format(make_quantized(model, weights), checks)
        return model, targets

    def _needs_sample(self, target: Target) -> bool:
        """Tell whether a layer has activations to round, or a bias to correct."""
        if target.types is not None:
            rounds = len(target.types) > 1
        else:
            rounds = (
                target.group_size is None if self.activations == "auto" else bool(self.activations)
            )
        return target.layer.is_matrix and (rounds or target.layer.bias_ref is not None)
