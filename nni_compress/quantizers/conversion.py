"""Putting integers into a model, for `quantize` and after training with simulated rounding."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torch import nn

from nni_compress.calibration.flow import Flow, Operation
from nni_compress.errors import ConfigError
from nni_compress.execution.modes import evaluating
from nni_compress.execution.watching import hooked
from nni_compress.kernels.backends import has_integer_kernel
from nni_compress.quantized.operations import fusable
from nni_compress.quantized.swapping import make_quantized, places_of_weights
from nni_compress.quantized.weight import QuantizedWeight
from nni_compress.quantizers.targets import Target
from nni_compress.surgery.check import blame
from nni_compress.surgery.probes import Probe


def convert(
    model: nn.Module,
    targets: Sequence[Target],
    round_weights: Callable[[], Mapping[str, QuantizedWeight]],
    flow: Flow | None,
    probes: Sequence[Probe],
) -> None:
    """Give the targets their quantised weights, once their activations have been decided.

    Args:
        flow: It is None without an example. The model then gets nothing that must be tried first.
    """
    if flow is None:
        for target in targets:
            target.set_mode(channels_last=False)
    else:
        _chain_convolutions(targets, flow)
    _settle_memory_format(make_quantized(model, round_weights()), probes)


def _chain_convolutions(targets: Sequence[Target], flow: Flow) -> None:
    """Let a convolution output bytes where only an activation lies between it and the next one."""
    convolutions: dict[Operation | None, Target] = {
        product: target
        for target in targets
        if (product := flow.only_product(target.layer.ref.tensor)) and product.name == "conv2d"
        if target.mode.activations
        and product.call
        and has_integer_kernel(product.call, target.format)
    }
    for product, target in convolutions.items():
        between = product and product.only_reader
        fused = between and fusable(between.name, between.args, between.kwargs)
        if between is None or not fused or target.mode.rounds_output:
            continue
        reader = convolutions.get(between.only_reader)
        if reader is not None and (wanted := reader.ranges.get("input_range")) is not None:
            if fused.startswith("relu") and not target.mode.is_optional:  # so a file has bytes too
                target.ranges.setdefault("output_range", wanted)
            if target.ranges.get("output_range") is not wanted:
                target.ranges["next_range"] = wanted
            target.set_mode(outputs_uint8=True, fused=fused)


def _settle_memory_format(model: nn.Module, probes: Sequence[Probe]) -> None:
    """Make sure that the quantised model runs.

    Its convolutions return their channels last, on which code such as `x.view(-1, 800)` fails.
    After each failure, the last of them that ran goes back to the default format.
    """
    ran: list[QuantizedWeight] = []
    layers = {
        (weight, place): place.module
        for weight, places in places_of_weights(model).items()
        for place in places
        if weight.ndim > 2
    }
    with evaluating(model), hooked(layers, after=lambda key, *_: ran.append(key[0])):
        while probes:
            try:
                probes[0](model)
                probes = probes[1:]
            except ConfigError as error:
                weight = next((each for each in reversed(ran) if each.mode.channels_last), None)
                if weight is None:
                    raise ConfigError(
                        f"once quantised, {blame(error, model)}; exclude that layer in config_list"
                    ) from error
                weight.mode = replace(weight.mode, channels_last=False, outputs_uint8=False)
