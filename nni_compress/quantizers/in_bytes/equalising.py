"""Bringing the channels of an activation to similar sizes, where that changes nothing else.

One range serves all channels, so a small one gets few steps. Its filter can be scaled up, and the
weights that read it down (Nagel et al., 2019), if all that lies between commutes with that: a ReLU,
a pool, a sum, or the product with a gate. ReLU6, hard swish and SiLU don't.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

import networkx
import torch
from torch import Tensor, nn

from nni_compress.calibration.data import Calibration
from nni_compress.execution.models import structural_copy
from nni_compress.execution.modes import evaluating
from nni_compress.layers.weight import LayerWeight
from nni_compress.quantizers.in_bytes.graph import Activation, Graph, Step
from nni_compress.quantizers.in_bytes.histograms import at_sites
from nni_compress.surgery import check
from nni_compress.surgery.probes import Probe

_STRENGTH = 0.5  # the rest of the difference stays, as the readers' weights would take it on
_MOST_RATIO = 64  # a channel that is this quiet may only have been so in these samples
_GATES = ("sigmoid", "hardsigmoid")


@torch.no_grad()
def equalise(model: nn.Module, graph: Graph, data: Calibration, probe: Probe) -> None:
    """Rescale the model's convolutions in place, unless a run shows that it changes the outputs."""
    streams = list(_streams(graph))
    peaks: dict[int, Tensor] = {}

    def note(index: int, activation: Activation, x: Tensor) -> Tensor:
        channels = len(_makers(streams[index])[0].weight)
        if x.ndim > 2 and x.shape[1] == channels:
            over = [0, *range(2, x.ndim)]
            peak = x.amax(over).maximum(-x.amin(over).clamp(min=activation.clamp[0])).float()
            peaks[index] = peak.maximum(peaks.get(index, peak))
        return x

    notes = {
        site: partial(note, index, activation)
        for index, stream in enumerate(streams)
        for activation in stream
        for site in activation.sites
    }
    with evaluating(model), at_sites(notes):
        for batch in data.batches if streams else ():
            data.run(model, batch)
    original, before = structural_copy(model), {each: each.data for each in model.parameters()}
    for index, peak in peaks.items():  # a channel that never passed its ReLU has a peak of -0.0
        _rescale(streams[index], (peak.max() / peak.abs()).nan_to_num(1).clamp(max=_MOST_RATIO))
    if peaks and not check.agrees(model, original, probe):
        for parameter, values in before.items():
            parameter.data = values


def _linked(step: Step) -> list[Activation]:
    """Return a step's activations that can be scaled, as long as all of them are."""
    if step.kind == "mul":
        others = [each for each in step.inputs if not (each.maker and each.maker.kind in _GATES)]
        return [*others, *step.outputs] if len(others) == 1 else []
    return step.activations if step.kind in ("add", "pool") else []


def _streams(graph: Graph) -> Iterator[list[Activation]]:
    """Yield the sets of activations that only convolutions make and read."""
    links: networkx.Graph[Activation] = networkx.Graph()
    links.add_nodes_from(graph.activations)
    for step in graph.steps:
        networkx.add_path(links, _linked(step))
    for members in networkx.connected_components(links):
        stream = [each for each in graph.activations if each in members]
        if all(map(_is_scalable, stream)):
            widths = {len(layer.weight) for layer in _makers(stream)}
            if len(widths | {layer.shape[1] * layer.groups for layer in _readers(stream)}) == 1:
                yield stream


def _is_scalable(activation: Activation) -> bool:
    has_fixed_size = any(0 < abs(limit) < math.inf for limit in activation.clamp)
    is_enclosed = all(step.target or activation in _linked(step) for step in activation.steps)
    return activation.maker is not None and is_enclosed and not has_fixed_size


def _makers(stream: Sequence[Activation]) -> list[LayerWeight]:
    return [each.maker.target.layer for each in stream if each.maker and each.maker.target]


def _readers(stream: Sequence[Activation]) -> list[LayerWeight]:
    return [step.target.layer for each in stream for step in each.readers if step.target]


def _rescale(stream: Sequence[Activation], ratios: Tensor) -> None:
    gains = ratios**_STRENGTH
    for layer in _makers(stream):
        for ref in filter(None, (layer.ref, layer.bias_ref)):
            _multiply(ref.tensor, gains)
    for layer in _readers(stream):
        rows = (1 / gains).view(layer.groups, -1)
        _multiply(layer.ref.tensor, rows.repeat_interleave(layer.shape[0] // layer.groups, 0))


def _multiply(parameter: Tensor, factors: Tensor) -> None:
    """Give it new memory, since its old one may be the user's model's."""
    spread = factors.view(*factors.shape, *[1] * (parameter.ndim - factors.ndim))
    parameter.data = (parameter.data * spread).to(parameter.dtype)
