"""Checking on held-out batches that what the calibration data taught helps the whole model.

Each layer's refit, smoothing and range has been judged by itself. But the errors of many layers may
add up, and a range that held on two halves of a few samples may clip the next one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import nn

from nni_compress.calibration.data import Split
from nni_compress.execution.models import structural_copy
from nni_compress.profiling.fidelity import Fidelity, distance_of, measure_fidelity
from nni_compress.quantized.points import stop_rounding
from nni_compress.quantized.swapping import places_of_weights
from nni_compress.quantizers.in_bytes.plan import MOST_ERROR
from nni_compress.quantizers.targets import Target

_TIE = 1.05  # an error within this factor of the plain method's may be larger by chance alone
_CLIPPED = 2  # static ranges are wider than dynamic ones, but only clipping costs this much
_BEYOND_PLAN = 1.5  # the weights add their error, and the noise was only estimated


@dataclass
class Outcome:
    """A quantised model, whose float tensors may still be the dense model's."""

    model: nn.Module
    targets: Sequence[Target]
    fidelity: Fidelity

    def is_no_worse_than(self, plain: Outcome) -> bool:
        return distance_of(self.fidelity) <= max(_TIE * distance_of(plain.fidelity), self.allowance)

    @property
    def allowance(self) -> float:
        """The error that was planned for. Without it, these convolutions would compute in float."""
        is_planned = any(t.runtime.keeps_bytes and t.mode.rounds_output for t in self.targets)
        return _BEYOND_PLAN * MOST_ERROR if is_planned else 0


def check_static_ranges(outcome: Outcome, plain: Outcome, dense: nn.Module, data: Split) -> None:
    """Make the static layers dynamic, if that is much better or if `plain` beats them."""
    by_name = {target.layer.tensor_fqn: target for target in outcome.targets}
    static = {
        weight: by_name[place.name]
        for weight, places in places_of_weights(outcome.model).items()
        for place in places
        if weight.mode.activations == "static" and place.name in by_name
    }
    if not static or distance_of(outcome.fidelity) <= outcome.allowance:
        return
    before = {weight: weight.mode for weight in places_of_weights(outcome.model)}
    for weight in before:
        activations = "dynamic" if weight in static else weight.mode.activations
        weight.mode = replace(
            weight.mode, activations=activations, outputs_uint8=False, rounds_output=False
        )
    stop_rounding(without_points := structural_copy(outcome.model))
    dynamic = measure_fidelity(without_points, dense, data.held_out, data.source)
    is_clipped = not distance_of(outcome.fidelity) <= _CLIPPED * distance_of(dynamic)
    if not is_clipped and outcome.is_no_worse_than(plain):
        for weight, mode in before.items():
            weight.mode = mode
        return
    outcome.fidelity = dynamic
    stop_rounding(outcome.model)
    for weight, target in static.items():
        weight.input_range = weight.output_range = weight.next_range = None
        target.mode = weight.mode
        target.reasons.append("static ranges did worse on held-out batches")
