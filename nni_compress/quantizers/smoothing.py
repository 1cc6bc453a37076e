"""Taking a layer's smoothing into the norm or the layer before it, so that it costs nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nni_compress.calibration.flow import Flow, Operation, Value
from nni_compress.layers.adapter import adapter_for
from nni_compress.layers.norms import SpanningNormAdapter
from nni_compress.number_formats.int8 import Int8
from nni_compress.quantized.weight import QuantizedWeight
from nni_compress.quantizers.targets import Target

_SCALING_COMMUTES = ("mul", "__mul__", "relu")


class Source(NamedTuple):
    """What makes an activation: its channels are proportional to these rows of its tensors.

    Attributes:
        offset: What is added to the weight before it is applied, as in Gemma's norms.
    """

    weight: Tensor
    bias: Tensor | None
    rows: slice = slice(None)
    offset: float = 0


@dataclass(frozen=True)
class Fold:
    """All the layers that read one activation, and so must have the same smoothing."""

    source: Source
    readers: Sequence[Target]

    def settle(self) -> None:
        """Give all readers the smoothing, if any of them has kept it."""
        kept = next((each.smoothing for each in self.readers if each.smoothing is not None), None)
        for reader in self.readers:
            reader.smoothing = kept

    def apply(self, weights: Mapping[int, QuantizedWeight]) -> None:
        """Move it out of the readers. `weights` are by the `id` of the tensors that they replace.

        The factors are powers of two, so no product here is rounded, except with an offset.
        """
        if (factors := self.readers[0].smoothing) is None:
            return
        for reader in self.readers:
            weights[id(reader.layer.ref.tensor)].factors = None
        weight, bias, rows, offset = self.source
        scaled = weights[id(weight)].scales if id(weight) in weights else weight
        for tensor, added in [(scaled, offset), (bias, 0)]:
            if tensor is not None:
                new = tensor.detach().clone()  # its old memory may be the user's model's
                gains = factors.view(-1, *[1] * (new.ndim - 1))
                new[rows] = (new[rows].float() + added) * gains - added
                tensor.data = new


def find_folds(targets: Sequence[Target], flow: Flow) -> list[Fold]:
    """Return one for each activation that only int8 linear layers read, and that has a `Source`."""
    readers: dict[Operation, Target] = {
        product: target
        for target in targets
        if target.format == Int8() and (product := flow.only_product(target.layer.ref.tensor))
        if product.name == "linear"
    }
    makers = {value: operation for operation in flow.operations for value in operation.results}
    folds = []
    for value in dict.fromkeys(product.operand for product in readers):
        if isinstance(value, Value) and all(each in readers for each in value.readers):
            sources = (*_norms(value, flow), *_layers(value, makers, flow))
            folds += [Fold(each, [readers[r] for r in value.readers]) for each in sources[:1]]
    return folds


def _norms(value: Value, flow: Flow) -> Iterator[Source]:
    for norm in value.returned_by:
        adapter = adapter_for(norm)
        if isinstance(adapter, SpanningNormAdapter) and flow.calls[norm] == 1:
            weight = adapter.weight
            if weight is not None and weight.shape == value.shape[-1:]:
                offset = adapter.behaviour(torch.empty_like(weight)[None, None]).offset
                yield Source(weight, getattr(norm, "bias", None), offset=offset)


def _layers(value: Value, makers: Mapping[Value, Operation], flow: Flow) -> Iterator[Source]:
    """Yield the linear layers that an activation is proportional to, as a gated MLP's `up_proj`."""
    if (maker := makers.get(value)) is None:
        return
    if maker.name in _SCALING_COMMUTES:
        for operand in maker.operands:
            if len(operand.readers) == 1 and operand.shape == value.shape:
                yield from _layers(operand, makers, flow)
    elif maker.name == "chunk" and maker.operand.shape[:-1] == value.shape[:-1]:
        start, whole = maker.results.index(value) * maker.results[0].shape[-1], maker.operand
        for source in _layers(whole, makers, flow) if len(whole.readers) == 1 else ():
            if source.rows == slice(None):
                yield source._replace(rows=slice(start, start + value.shape[-1]))
    elif maker.name == "linear" and (call := maker.call) and flow.only_product(call.weight):
        yield Source(call.weight, call.bias)
