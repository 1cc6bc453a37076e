"""Turning a residual stream to its principal axes, so that few channels hold most of it.

Without its weight, an RMSNorm gives the same vector in any orthogonal basis, and so does a
LayerNorm if the basis leaves the vector of ones alone (Ashkboos et al., 2024). So each norm's
weight goes into the layers that read it, and then every tensor along the stream is turned.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from nni_compress.calibration.data import Calibration
from nni_compress.errors import ConfigError
from nni_compress.execution.batches import Forward, device_of
from nni_compress.execution.models import structural_copy, unshare, unwrap
from nni_compress.execution.modes import entry_point, evaluating
from nni_compress.execution.tensors import TensorRef, index_tensors
from nni_compress.execution.watching import hooked
from nni_compress.graph.analysis import analyse
from nni_compress.graph.groups import Group, Span
from nni_compress.graph.record import Reading, Record
from nni_compress.layers.layout import Axis
from nni_compress.layers.obstacles import refuse_quantized
from nni_compress.surgery import check, probes
from nni_compress.surgery.edits import ResizeTensor, Surgery

_Model = TypeVar("_Model", bound=nn.Module)


class NotRotatableError(ConfigError):
    """No rotation of the stream can be folded into the model's weights."""


@entry_point("rotating")
def rotate_hidden(
    model: _Model, dummy_input: Any, calibration: Iterable[Any], *, forward: Forward | None = None
) -> _Model:
    """Return a copy with the same outputs, whose hidden width lies along its principal axes.

    Such a copy loses less with `"unit": "hidden"`. It needs norms that come before each branch, and
    a head that isn't tied to the embedding. Otherwise it raises, and says why.

    Args:
        calibration: Batches, as for `Pruner.compress`.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.RMSNorm(8), nn.Linear(8, 2))
        >>> x = torch.randn(64, 4)
        >>> torch.allclose(nc.rotate_hidden(model, x, [x])(x), model(x), atol=1e-5)
        True
    """
    refuse_quantized(dense := unwrap(model), "the rotation")
    twin = rotated(dense, Calibration(calibration, forward, dummy_input=dummy_input))
    unshare(twin)
    return twin  # type: ignore[return-value]


@torch.no_grad()
def rotated(model: nn.Module, data: Calibration) -> nn.Module:
    """Do the work of `rotate_hidden`. The result shares the tensors that it doesn't change."""
    example = probes.with_noise(data.dummy_input)
    graph = analyse(model, example, index_tensors(model))
    streams = [_Stream(group, graph.record) for group in graph.groups if group.is_hidden]
    obstacles = {stream: stream.obstacle() for stream in streams}

    def turned(axes: dict[_Stream, Tensor]) -> nn.Module:
        values: dict[TensorRef, Tensor] = {}
        for stream, basis in axes.items():
            stream.turn(basis, values)
        edits = [ResizeTensor(ref.name, value) for ref, value in values.items()]
        return Surgery(edits).apply(structural_copy(model))

    for stream in [each for each in streams if not obstacles[each]]:
        mixed = torch.arange(stream.group.size**2).sin().view(stream.group.size, -1)
        trial = turned({stream: stream.axes(mixed.T @ mixed)})
        if not check.agrees(trial, model, probes.probe_of(example), floor=1e-3):
            obstacles[stream] = "more than linear layers works on it, as when a norm follows a sum"
    if not (free := [stream for stream in streams if not obstacles[stream]]):
        why = next(iter(obstacles.values()), "no LayerNorm or RMSNorm spans any")
        raise NotRotatableError(f"the hidden width can't be rotated: {why}")

    spans = {span.norm.module: (each, span) for each in free for span, _ in each.group.spans}
    noting = hooked(list(spans), lambda norm, args, _: spans[norm][0].note(spans[norm][1], args[0]))
    with evaluating(model), noting:
        for batch in data.batches_on(device_of(model)):
            data.run(model, batch)
    return turned({stream: stream.axes(stream.moments) for stream in free})


class _Stream:
    """One hidden width.

    Attributes:
        moments: The second moments of the tokens that its norms receive, each scaled to length 1.
    """

    def __init__(self, group: Group, record: Record) -> None:
        self.group, self._record = group, record
        self.moments = torch.zeros(group.size, group.size, dtype=torch.float64)
        self._norms = {span.norm.module: span for span, _ in group.spans}
        self._is_centred = any(span.behaviour.is_centred for span in self._norms.values())

    def obstacle(self) -> str | None:
        group = self.group
        group.release()
        if group.pins:
            return f"its channels are fixed, since {next(iter(group.pins))}"
        if tied := next((each.ref for each in group.members if each.ref.is_tied), None):
            return f"{tied.name!r} is tied, so it can't take in the weight of the norm before it"
        units = [each.units for each in group.members]
        is_in_order = all(u.equal(torch.arange(len(u)) % group.size) for u in units)
        is_whole = all(len(each) % group.size == 0 for each in units)
        return None if is_in_order and is_whole else "its layers hold other channels too"

    def note(self, span: Span, x: Tensor) -> None:
        rows = x.movedim(span.dim, -1).flatten(0, -2).float()
        rows = nn.functional.normalize(rows - self._is_centred * rows.mean(1, keepdim=True))
        self.moments += (rows.T @ rows).cpu()

    def axes(self, moments: Tensor) -> Tensor:
        """Return the principal axes as columns. Under LayerNorm, they leave the ones alone."""
        size, moments = self.group.size, moments.double()
        if not self._is_centred:
            return torch.linalg.eigh(moments)[1].flip(1)  # type: ignore[no-any-return]
        # This reflection swaps the first channel with the direction of the ones.
        normal = torch.full((size,), size**-0.5).double() - torch.eye(size)[0]
        mirror = torch.eye(size) - 2 * torch.outer(normal, normal) / normal.square().sum()
        others = torch.linalg.eigh((mirror @ moments @ mirror)[1:, 1:])[1].flip(1)
        return mirror @ torch.block_diag(torch.ones(1, 1).double(), others) @ mirror  # type: ignore[no-any-return]

    def turn(self, axes: Tensor, values: dict[TensorRef, Tensor]) -> None:
        """Add the new values of its tensors. A layer between two streams may have some already."""
        scales = {self._record.refs[id(span.norm.weight)] for span in self._norms.values()}
        for span in self._norms.values():
            self._fold(span, values)
        for ref, axis in dict.fromkeys((each.ref, each.axis) for each in self.group.members):
            if ref not in scales:
                rows = axis.first(_value(ref, values))
                blocks = rows.reshape(len(rows) // len(axes), len(axes), -1).float()
                rows = (axes.T.to(blocks) @ blocks).reshape(rows.shape)
                values[ref] = axis.restore(rows).to(ref.tensor.dtype).contiguous()

    def _fold(self, span: Span, values: dict[TensorRef, Tensor]) -> None:
        """Move a norm's weight into its readers, and its bias too if they all have one."""
        readers = self._readers(span)
        weight = self._record.refs[id(span.norm.weight)]
        bias = self._record.refs.get(id(getattr(span.norm.module, "bias", None)))
        gain = weight.tensor.flatten().float() + span.behaviour.offset
        takes_bias = bias is not None and all(reading.bias for reading in readers)
        for reading in readers:
            matrix = _value(reading.weight, values)
            if bias is not None and reading.bias is not None and takes_bias:
                effects = matrix.float() * _spread(bias.tensor, reading.inputs, matrix)
                shift = reading.outputs.first(effects).flatten(1).sum(1)
                values[reading.bias] = (_value(reading.bias, values) + shift).to(matrix.dtype)
            values[reading.weight] = (matrix * _spread(gain, reading.inputs, matrix)).to(matrix)
        values[weight] = torch.full_like(weight.tensor, 1 - span.behaviour.offset)
        if bias is not None:
            kept = bias.tensor.flatten() / gain * (not takes_bias)
            values[bias] = kept.nan_to_num(0, 0, 0).view_as(bias.tensor).to(bias.tensor)

    def _readers(self, span: Span) -> list[Reading]:
        starts = [s.outputs[0] for s, _ in self.group.spans if s.norm.module is span.norm.module]
        readings = (each for each in self._record.readings if each.received is not None)
        reading_it = (each for each in readings if np.isin(each.received, starts).any())  # type: ignore[arg-type]
        return list({each.weight: each for each in reading_it}.values())


def _value(ref: TensorRef, values: dict[TensorRef, Tensor]) -> Tensor:
    return values.get(ref, ref.tensor.detach())


def _spread(vector: Tensor, axis: Axis, like: Tensor) -> Tensor:
    """All experts read the same channels, so for those the vector is repeated."""
    return axis.spread(vector.flatten().repeat(axis.size(like.shape) // vector.numel()), like.shape)
