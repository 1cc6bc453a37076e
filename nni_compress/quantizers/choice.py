"""Choosing how each layer treats its activations, by their measured error."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from nni_compress.calibration.data import Calibration
from nni_compress.calibration.flow import Flow, Operation
from nni_compress.errors import ConfigError
from nni_compress.kernels.backends import has_integer_kernel
from nni_compress.layers.calls import LayerInput
from nni_compress.layers.layout import Kind
from nni_compress.number_formats.fp8 import Fp8
from nni_compress.number_formats.int8 import Int8
from nni_compress.quantized.activations import range_of, rounded
from nni_compress.quantized.operations import clamp_of
from nni_compress.quantizers.fused import fused_sets
from nni_compress.quantizers.noise import noise_at_outputs
from nni_compress.quantizers.ranges import Inputs, halves_of
from nni_compress.quantizers.smoothing import Fold
from nni_compress.quantizers.targets import Target

# Noise at a layer's own output, as a share of the signal.
_NEGLIGIBLE = 4e-4  # this much isn't worth any effort
_NEARLY_EXACT = 1.5e-3
_TOLERABLE = 4e-3  # beyond this, a layer keeps float activations
# The relative error of the model's outputs that rounding all its activations may cause.
_TOTAL_ERROR = 0.05
_STRENGTHS = (0.25, 0.5, 0.75)
_ROOMS = (2.0, 1.4)  # a static range is made so much wider, if its noise stays negligible
_LITTLE_WORK = 0.1  # of a model's multiply-adds


def choose_activations(
    model: nn.Module,
    targets: Sequence[Target],
    asked: str | None,
    flow: Flow,
    data: Calibration,
    folds: Sequence[Fold],
    *,
    has_data: bool,
    has_static_convolutions: bool,
) -> None:
    """Set each target's mode, ranges and smoothing, from the `STATISTICS` of its layer.

    Args:
        folds: For a runtime that `is_served`, the only inputs that may be smoothed.
        has_data: Whether those come from calibration data, and not just from `dummy_input`.
    """
    products = {target: flow.products_of(target.layer.ref.tensor) for target in targets}
    tops = {
        value: clamp[1]
        for each in flow.operations
        if (clamp := clamp_of(each.name, each.args, each.kwargs))
        for value in each.results
    }
    readers = {target: fold.readers for fold in folds for target in fold.readers}
    free: list[Target] = []  # those whose activations are ours to choose
    for target in targets:
        if target.layer.layout.kind is Kind.TABLE and not products[target]:
            target.reasons.append("a table")
            continue
        if not target.runtime.activations:  # it leaves no choice
            target.set_mode(activations="dynamic", shares_format=True)
            continue
        is_free = asked == "auto" and target.types is None
        is_used_otherwise = flow.uses[id(target.layer.ref.tensor)] and not products[target]
        if is_free and not target.runtime.takes_bytes(target.format):
            kind = "groups of" if target.format.group_size else target.format.name
            target.reasons.append(f"{kind} weights take float inputs")
        elif is_used_otherwise and not target.is_stacked:
            target.reasons.append("its layer applies the weight in a way of its own")
        elif asked if target.types is None else "input" in target.types:
            saves_time = target.runtime.static_is_faster
            if target.is_convolution:  # on a pooled image, it has only a linear layer's work
                is_pooled = all(_positions(target, each) == 1 for each in products[target])
                saves_time = has_static_convolutions and not is_pooled
            taken = [tops.get(x, math.inf) for each in products[target] for x in each.operands]
            target.most_input = max(taken, default=math.inf)
            options = {"saves_time": saves_time, "has_data": has_data}
            _choose(target, asked or "auto", readers.get(target, ()), **options)
            # The noise of fp8 is the same share of any input, and no more than its weights add.
            if is_free and not isinstance(target.format, Fp8):
                free.append(target)
    for fused in fused_sets(free):
        if any((target.error or 0) > _TOLERABLE for target in fused):
            _keep_floats(fused, "rounding its input would add too much noise")
    free = [target for target in free if target.mode.activations]
    _limit_total_error(model, {target: _macs(target, flow) for target in free}, data)
    for fold in folds:
        fold.settle()
    for target in (each for each in free if not each.mode.shares_format):
        target.set_mode(is_optional=target.mode.activations is not None)
        call = products[target][0].call if products[target] else None
        if target.mode.is_optional and call and not has_integer_kernel(call, target.format):
            target.is_float_in_torch = True
            target.reasons.append("no integer kernel for this kind of layer")
    for target in targets:
        _keep_output_range(target)


def is_convolutional(targets: Sequence[Target], flow: Flow) -> bool:
    """Tell whether convolutions are worth static ranges, as the stem of a transformer isn't.

    One saves torch two passes over the input, and without one other runtimes compute in float.
    """
    in_convolutions = sum(_macs(each, flow) for each in targets if each.is_convolution)
    return in_convolutions > _LITTLE_WORK * sum(_macs(each, flow) for each in targets)


def _macs(target: Target, flow: Flow) -> int:
    outputs = (y for product in flow.products_of(target.layer.ref.tensor) for y in product.results)
    return target.layer.shape[1:].numel() * sum(output.shape.numel() for output in outputs)


def _positions(target: Target, product: Operation) -> int:
    """Return how many positions each image of a convolution's output has."""
    return math.prod(
        n for output in product.results for n in output.shape[2 - len(target.layer.shape) :]
    )


def _choose(
    target: Target, asked: str, readers: Sequence[Target], *, saves_time: bool, has_data: bool
) -> None:
    """Choose between a static range and dynamic ones, and whether to smooth."""
    layer = target.layer
    is_served = target.mode.is_served
    if is_served and target.format.group_size:
        raise ConfigError(
            f"in {target.runtime.name}, groups of weights take float inputs, as {layer.label!r} "
            "would have to; leave out activations and quant_types, or use eight bits"
        )
    is_by_row = target.format.group_size is None
    shares_format = is_served or (is_by_row and isinstance(target.format, Fp8))
    target.set_mode(activations="dynamic", shares_format=shares_format)
    if not (samples := halves_of(layer)):
        target.reasons.append("the data never reached it")
        return
    subsets = samples, *([each] for each in samples)
    inputs, *halves = (Inputs(target, some, readers) for some in subsets)
    can_judge = has_data and len(halves) == 2
    wants_range = asked == "static" or (asked == "auto" and saves_time and can_judge)
    is_static = wants_range and not layer.ref.is_tied
    may_smooth = bool(readers) if is_served else not (target.is_convolution or target.is_stacked)
    if can_judge and may_smooth and isinstance(target.format, Int8):
        target.smoothing = _smoothing(inputs, halves, is_static=is_static, is_folded=is_served)
    target.error = inputs.error(target.smoothing, None)
    if is_static:
        needed, target.room = _room(inputs, halves, target.smoothing)
        static_range = inputs.static_range(target.smoothing, target.room)
        target.spare_room = float(
            static_range[0] / inputs.static_range(target.smoothing, needed)[0]
        )
        error = inputs.error(target.smoothing, static_range)
        if asked == "static" or error <= (_TOLERABLE if target.is_convolution else _NEARLY_EXACT):
            target.error, target.ranges["input_range"] = error, static_range
            target.set_mode(activations="static")


def _smoothing(
    inputs: Inputs, halves: Sequence[Inputs], *, is_static: bool, is_folded: bool
) -> Tensor | None:
    """Return the best smoothing, if that from each half of the samples helps the other half."""

    fit = Inputs.token_smoothing if is_folded else Inputs.smoothing

    def noise(strength: float | None) -> float:
        total = 0.0
        for fitted, judged in (halves, halves[::-1]):
            smoothing = None if strength is None else fit(fitted, strength)
            static_range = judged.static_range(smoothing) if is_static else None
            total += judged.error(smoothing, static_range) + judged.weight_error(smoothing)
        return total

    plain = inputs.error(None, inputs.static_range(None) if is_static else None)
    if plain <= _NEGLIGIBLE and not is_folded:
        return None
    least, strength = min((noise(each), each) for each in _STRENGTHS)
    # Unless it is folded, it costs an ONNX file another pass, and so must halve the noise.
    return fit(inputs, strength) if (1 if is_folded else 2) * least < noise(None) else None


def _room(
    inputs: Inputs, halves: Sequence[Inputs], smoothing: Tensor | None
) -> tuple[float, float]:
    """Return by how much a static range must exceed what was seen, and by how much it can.

    New samples may exceed all of it as far as one half exceeded the other. More is given where it
    costs next to nothing.
    """
    steps = [float(each.static_range(smoothing)[0]) for each in halves]
    needed = min(max(steps) / min(steps), _ROOMS[0])
    for room in _ROOMS:
        if (
            room > needed
            and inputs.error(smoothing, inputs.static_range(smoothing, room)) <= _NEGLIGIBLE
        ):
            return needed, room
    return needed, needed


def _keep_floats(fused: Sequence[Target], reason: str) -> None:
    for target in fused:
        target.smoothing, target.ranges = None, {}
        target.set_mode(activations=None)
        target.reasons.append(reason)


def _limit_total_error(model: nn.Module, work: dict[Target, int], data: Calibration) -> None:
    """Round fewer inputs, or round them better, until the outputs' error is within its limit.

    Spare room in static ranges goes first. Then each step is the one that removes the most error
    for the time that it costs.
    """
    by_key = {id(target.layer.ref.tensor): target for target in work}
    roundings = {key: partial(_roundings, target) for key, target in by_key.items()}
    found = noise_at_outputs(model, roundings, data) if work else {}
    noise = {(by_key[key], way): error for (key, way), error in found.items()}

    def error(target: Target) -> float:
        return noise.get((target, target.mode.activations or ""), 0)

    def gain(fused: Sequence[Target]) -> float:
        return sum(map(error, fused)) / (sum(work[each] for each in fused) + least_work)

    sets = fused_sets(work)
    # The first and last layers of a network have little work, but each has a fixed cost too.
    least_work = sum(work.values()) / max(1, len(work)) / 10 + 1
    while sum(map(error, work)) > _TOTAL_ERROR**2:
        if roomy := [each for each in work if each.spare_room > 1 and (each, "static") in noise]:
            target = max(roomy, key=error)
            noise[target, "static"] /= target.spare_room**2
            target.ranges["input_range"][0] /= target.spare_room
            target.room, target.spare_room = target.room / target.spare_room, 1
            continue
        target = (fused := max(sets, key=gain))[0]
        if target.mode.activations == "static" and 2 * noise[target, "dynamic"] < error(target):
            target.ranges = {}
            target.set_mode(activations="dynamic")
        else:
            _keep_floats(fused, "the model's outputs are too sensitive to rounding its input")


def _roundings(target: Target, received: LayerInput) -> dict[str, Tensor]:
    smoothing = 1 if target.smoothing is None else target.smoothing
    x = received.tensor * smoothing
    if not x.numel():
        return {}
    ways = {"dynamic": target.dynamically_rounded(x, -received.channel_dim)}
    if target.mode.activations == "static":
        ways["static"] = rounded(x, target.ranges["input_range"])
    return {way: values / smoothing for way, values in ways.items()}


def _keep_output_range(target: Target) -> None:
    seen = target.layer.statistics.get("outputs")
    if "output" in (target.types or ()) and seen and seen.sums:
        low, high = (target.room * seen[side] for side in ("low", "high"))
        target.ranges["output_range"] = range_of(low, high, is_symmetric=target.mode.is_symmetric)
        target.set_mode(rounds_output=True)
