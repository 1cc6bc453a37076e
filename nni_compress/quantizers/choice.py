"""Choosing how each layer treats its activations, by their measured error and speed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nni_compress.calibration.statistic import finite_statistic
from nni_compress.kernels.integer import operators
from nni_compress.kernels.integer.activations import range_of
from nni_compress.kernels.integer.matrix import has_integer_kernel
from nni_compress.layers.layout import Kind
from nni_compress.profiling.timing import median_seconds
from nni_compress.quantizers.flow import Flow, Operation
from nni_compress.quantizers.ranges import Extremes, Inputs, InputSample
from nni_compress.quantizers.targets import Target

STATISTICS = {"inputs": InputSample, "outputs": Extremes}

_NEGLIGIBLE = 4e-4  # noise, as a share of the signal, that isn't worth any effort
_NEARLY_EXACT = 1.5e-3
_TOLERABLE = 4e-3  # beyond this, a layer keeps float activations
_STRENGTHS = (0.25, 0.5, 0.75)
_CLEARLY_SLOWER = 1.2


def choose_activations(
    targets: Sequence[Target], asked: str | None, flow: Flow, *, has_data: bool
) -> None:
    """Set each target's mode, ranges and factors, from the `STATISTICS` of its layer.

    Args:
        has_data: Whether those come from calibration data, and not just from `dummy_input`.
    """
    timings: dict[Any, bool] = {}
    for target in targets:
        products = flow.products_of(target.layer.ref.tensor)
        if target.layer.layout.kind is Kind.TABLE and not products:
            target.reasons.append("a table")
            continue
        may_be_float = asked == "auto" and target.types is None
        if target.group_size is not None and may_be_float:
            target.reasons.append("groups of weights take float inputs")
        elif flow.uses[id(target.layer.ref.tensor)] and not (products or target.is_stacked):
            target.reasons.append("its layer applies the weight in a way of its own")
        elif asked if target.types is None else "input" in target.types:
            _choose(target, asked or "auto", may_be_float=may_be_float, has_data=has_data)
        if may_be_float and target.mode.activations and products:
            _check_speed(target, products[0], timings)
        _keep_output_range(target)


def _choose(target: Target, asked: str, *, may_be_float: bool, has_data: bool) -> None:
    layer = target.layer
    if not (layer.statistics.get("inputs") and layer.statistics["inputs"].sums):
        target.set_mode(activations="dynamic")
        target.reasons.append("the data never reached it")
        return
    inputs = Inputs(layer, finite_statistic(layer, "inputs"), is_stacked=target.is_stacked)
    may_be_static = has_data and asked != "dynamic" and not layer.ref.is_tied
    is_plain = not (target.is_convolution or target.is_stacked)
    may_balance = is_plain and has_data and target.bits == 8
    factors, static_range, error = _best_rounding(inputs, may_be_static, may_balance)
    # A static range saves a convolution a pass over its input. In our kernel a token's own range
    # costs nothing, so there it serves only an ONNX file, and only if it is nearly as good.
    is_static = static_range is not None and (asked == "static" or target.is_convolution)
    if not is_static and error > _NEARLY_EXACT:
        static_range = None
    target.error = error if is_static else inputs.error(factors, None)
    if may_be_float and target.error > _TOLERABLE:
        target.reasons.append("rounding its input would add too much noise")
        return
    target.set_mode(activations="static" if is_static else "dynamic")
    if static_range is not None:
        target.ranges["input_range"] = static_range
    if factors is not None:
        target.factors = factors
        target.reasons.append("outliers moved into the weights")


def _best_rounding(
    inputs: Inputs, is_static: bool, may_balance: bool
) -> tuple[Tensor | None, Tensor | None, float]:
    """Return the factors, the static range and the error of the best way to round some inputs."""

    def attempt(factors: Tensor | None) -> tuple[Tensor | None, Tensor | None, float]:
        static_range = inputs.static_range(factors) if is_static else None
        return factors, static_range, inputs.error(factors, static_range)

    options = [attempt(None)]
    if may_balance and options[0][2] > _NEGLIGIBLE:
        options += [attempt(inputs.balancing_factors(strength)) for strength in _STRENGTHS]
    # Factors cost an ONNX file another pass, so they must at least halve the noise.
    return (
        min(
            options,
            key=lambda each: (
                (each[2] + inputs.weight_error(each[0])) * (1 if each[0] is None else 2)
            ),
        )
        if len(options) > 1
        else options[0]
    )


def _keep_output_range(target: Target) -> None:
    """onnxruntime runs a convolution on integers only if its output is rounded too."""
    is_asked = "output" in (target.types or ())
    is_useful = target.is_convolution and target.mode.activations == "static"
    seen = target.layer.statistics.get("outputs")
    if (is_asked or is_useful) and seen and seen.sums:
        target.ranges["output_range"] = range_of(seen["low"], seen["high"])
        target.set_mode(rounds_output=is_asked)


def _check_speed(target: Target, product: Operation, timings: dict[Any, bool]) -> None:
    """Let a layer compute in float if its integer form is slower, on its input in `dummy_input`."""
    call = product.call
    assert call is not None
    if not operators.runs_on(call.weight.device):
        reason = "no integer kernel for this device"
    elif not has_integer_kernel(call, target.group_size):
        reason = "no integer kernel for this kind of layer"
    else:
        key = call.weight.shape, call.input.tensor.shape, str(call.input.window)
        if key not in timings:
            timings[key] = _is_slower(target, product)
        if not timings[key]:
            return
        reason = "float is faster"
    target.set_mode(is_slower=True)
    target.reasons.append(reason)


def _is_slower(target: Target, product: Operation) -> bool:
    if product.repeat is None:
        return False
    integers, scales = torch.ones_like(target.matrix()), torch.ones(target.layer.shape[0], 1)
    weights = [target.quantized(integers, scales) for _ in range(2)]
    weights[1].mode = replace(target.mode, is_slower=True)
    with torch.no_grad():
        calls = [partial(product.repeat, weight) for weight in weights]
        with_integers, with_floats = median_seconds(calls, 0.005, scales.device)
    return with_integers > _CLEARLY_SLOWER * with_floats


def chain_convolutions(targets: Sequence[Target], flow: Flow) -> None:
    """Let a convolution hand on bytes where only a ReLU lies between it and the next one."""

    def runs_on_bytes(target: Target, product: Operation | None) -> bool:
        return (
            product is not None
            and product.name == "conv2d"
            and product.call is not None
            and has_integer_kernel(product.call, target.group_size)
            and target.mode.in_torch is not None
        )

    products = {target: flow.only_product(target.layer.ref.tensor) for target in targets}
    convolutions = {
        each: target for target, each in products.items() if runs_on_bytes(target, each)
    }
    for product, target in convolutions.items():
        relu = product and product.only_reader
        if relu is None or relu.name not in ("relu", "relu_") or target.mode.rounds_output:
            continue
        reader = convolutions.get(relu.only_reader)
        wanted = None if reader is None else reader.ranges.get("input_range")
        if wanted is not None and wanted[1] == 0:
            target.ranges["output_range"] = wanted
            target.set_mode(hands_on_bytes=True)
