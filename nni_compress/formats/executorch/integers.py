"""Quantised layers in torch's `quantized_decomposed` operators, in the patterns of XNNPACK.

It takes a convolution between two static roundings, and a linear layer whose tokens are rounded
each by itself. Any other layer it takes only with its weights as floats.
"""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nni_compress.formats.rounded import (
    Range,
    RoundingMode,
    StandIn,
    exported_ranges,
    fitted_to_bias,
    in_forms,
)
from nni_compress.formats.spec import ExportSpec
from nni_compress.layers.adapter import kind_of
from nni_compress.layers.calls import LayerCall
from nni_compress.layers.layout import Axis, Kind
from nni_compress.quantized.proxy import Run
from nni_compress.quantized.swapping import places_of_weights
from nni_compress.quantized.weight import QuantizedWeight

GROUP_MULTIPLE = 32
_BYTES = -128, 127, torch.int8
_ops = torch.ops.quantized_decomposed  # importing ExecuTorch defines them


class _Rounding(RoundingMode):
    def quantize(self, x: Tensor, range_: Range) -> Tensor:
        y: Tensor = _ops.quantize_per_tensor(x, range_.scale, range_.zero_point - 128, *_BYTES)
        return y

    def dequantize(self, integers: Tensor, range_: Range) -> Tensor:
        scale, zero_point = range_
        y: Tensor = _ops.dequantize_per_tensor(integers, scale, zero_point - 128, *_BYTES)
        return y


def has_fast_groups(weight: QuantizedWeight) -> bool:
    """Tell whether XNNPACK takes a weight's groups, if it has any."""
    if weight.group_size is None:
        return True
    is_positive = bool((weight.scales > 0).all())
    return weight.bits == 4 and not weight.group_size % GROUP_MULTIPLE and is_positive


def _has_integer_form(weight: QuantizedWeight) -> bool:
    if weight.ndim == 2:
        return weight.mode.activations is not None
    is_plain = weight.ndim <= 4 and weight.outputs == Axis(0) and not weight.group_size
    return is_plain and all(exported_ranges(weight))


def expanded_weights(model: nn.Module) -> dict[str, QuantizedWeight]:
    """Return the weights that a file holds as floats, by the names of their layers."""
    return {
        place.name.removesuffix(".weight"): weight
        for weight, places in places_of_weights(model).items()
        for place in places
        if not (_has_integer_form(weight) or kind_of(place.module) is Kind.TABLE)
    }


class _Weight(StandIn):
    """Only the tensors that the traced code reads go into the file."""

    def __init__(self, rounding: _Rounding, weight: QuantizedWeight, bias: Tensor | None) -> None:
        super().__init__()
        self.shape, self.outputs, self.format = weight.shape, weight.outputs, weight.format
        self.rounding, self.is_integer = rounding, _has_integer_form(weight)
        self.taken, self.given = exported_ranges(weight)
        codes, scales = weight.unpacked().contiguous(), weight.scales.float()
        self.table, self.table_scales, self.smoothing = codes, scales, weight.factors
        if self.is_integer and weight.ndim > 2:
            codes, scales = fitted_to_bias(codes.view(self.shape), scales[:, 0], self.taken, bias)  # type: ignore[arg-type]
        elif self.is_integer and not weight.group_size:
            codes, scales = fitted_to_bias(codes, scales[:, 0], Range(1, 0), None)
        self.codes, self.scales, self.floats = codes, scales, weight.dequantized()
        self.zeros = torch.zeros_like(scales, dtype=torch.int8)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def dequantized(self) -> Tensor:
        return self.floats

    def rows(self, indices: Tensor) -> Tensor:
        codes, scales = (torch.embedding(t, indices) for t in (self.table, self.table_scales))
        rows = codes.float().unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]
        return self._smoothed(rows.flatten(-2))

    def product(self, call: LayerCall, run: Run) -> Tensor:
        x = call.input.tensor
        if not self.is_integer:
            y = run(x, self.dequantized(), call.bias)
        elif self.ndim > 2:
            y = run(self.rounding.round(x, self.taken), self._decoded(), call.bias)  # type: ignore[arg-type]
        else:
            y = F.linear(_rounded_tokens(self._smoothed(x)), self._decoded(), call.bias)
        return y if self.given is None else self.rounding.round(y, self.given)

    def _smoothed(self, x: Tensor) -> Tensor:
        return x if self.smoothing is None else x * self.smoothing

    def _decoded(self) -> Tensor:
        stored, size = (self.codes, self.scales, self.zeros), self.format.group_size
        limits = self.format.low, self.format.high, torch.int8
        y: Tensor = (
            _ops.dequantize_per_channel(*stored, 0, *limits)
            if size is None
            else _ops.dequantize_per_channel_group(*stored, *limits, size, torch.float32)
        )
        return y


def _rounded_tokens(x: Tensor) -> Tensor:
    ranges = _ops.choose_qparams_per_token_asymmetric(x, torch.int8)
    integers = _ops.quantize_per_token(x, *ranges, *_BYTES)
    y: Tensor = _ops.dequantize_per_token(integers, *ranges, *_BYTES, torch.float32)
    return y


def in_xnnpack_forms(spec: ExportSpec) -> AbstractContextManager[ExportSpec]:
    return in_forms(spec, _Rounding(spec.model), _Weight)
