"""Quantised weights in ONNX's standard forms, which onnxruntime runs on its integer kernels.

A weight is its integers behind a `DequantizeLinear`, in blocks if it has groups. An activation that
is rounded passes a `QuantizeLinear` and a `DequantizeLinear`. An embedding gathers its integers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nni_compress.execution.modes import is_tracing
from nni_compress.layers.calls import LayerCall
from nni_compress.layers.layout import Axis
from nni_compress.quantized.activations import LARGEST_BYTE
from nni_compress.quantized.matrix import QuantizedMatrix
from nni_compress.quantized.proxy import Run
from nni_compress.quantized.swapping import places_of_weights
from nni_compress.quantized.weight import QuantizedWeight

BLOCKS_OPSET = 21  # the first that has blocks and 4-bit integers
_LARGEST_BIAS = 1 << 30  # in units of the input's scale times the weight's
_RANGE = ("scale", "zero_point")


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, name: str, attributes: Any, compute: Any, *inputs: Tensor) -> Any:
        return compute()

    @staticmethod
    def symbolic(graph: Any, name: str, attributes: Any, compute: Any, *inputs: Any) -> Any:
        return graph.op(name, *inputs, **{f"{key}_i": each for key, each in attributes.items()})


def _node(
    name: str, inputs: list[Tensor], compute: Callable[[], Tensor], **attributes: Any
) -> Tensor:
    """Add an ONNX operation to the graph. `compute` does the same in torch."""
    if is_tracing():
        return cast(Tensor, _Traced.apply(name, attributes, compute, *inputs))
    like = compute()
    return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=like.dtype, shape=like.shape)


def _round(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    def compute() -> Tensor:
        return ((x / scale).round() + zero_point).clamp(0, LARGEST_BYTE).to(torch.uint8)

    q = _node("QuantizeLinear", [x, scale, zero_point], compute)
    return _node(
        "DequantizeLinear", [q, scale, zero_point], lambda: (q.float() - zero_point) * scale
    )


def _dequantize(integers: Tensor, scales: Tensor, axis: int, *zeros: Tensor) -> Tensor:
    def compute() -> Tensor:
        return integers * scales.view(-1, *[1] * (integers.ndim - axis - 1))

    return _node("DequantizeLinear", [integers, scales, *zeros], compute, axis=axis)


class _OnnxMatrix(QuantizedMatrix):
    """Gives the steps of the reference computation as ONNX operations.

    Its `codes` are int8 whatever its bits, and its `scales` are float32.
    """

    constants: dict[str, Tensor]

    def blank(self) -> QuantizedMatrix:
        part = _OnnxMatrix()
        part.constants = {k: v for k, v in self.constants.items() if k.endswith(_RANGE)}
        return part

    @property
    def _is_integer_matmul(self) -> bool:
        return self.ndim == 2 and self.mode.activations is not None and self.group_size is None

    def _rounded(self, x: Tensor, side: str) -> Tensor:
        return _round(x, *(self.constants[f"{side}_{name}"] for name in _RANGE))

    def rounded_input(self, x: Tensor, dims: int) -> Tensor:
        x = self.smoothed(x)
        if self.input_range is not None:
            return self._rounded(x, "input")
        return self._rounded(x, "unit") if self._is_integer_matmul else x

    def decoded(self) -> Tensor:
        size = self.group_size or self.inputs
        if "columns" not in self.constants or is_tracing():
            groups = self.codes.view(-1, size)
            return _dequantize(groups, self.scales.flatten(), 0).view(self.codes.shape)
        columns, scales = self.constants["columns"], self.constants["column_scales"]

        def compute() -> Tensor:
            return columns * scales.repeat_interleave(size, 0)

        return _node("DequantizeLinear", [columns, scales], compute, axis=0, block_size=size).T

    def as_argument(self, dtype: torch.dtype) -> Tensor:
        """Return the weight as `Conv` or `Gemm` takes it, or else as `MatMul` does."""
        if "filters" in (known := self.constants):
            return _dequantize(known["filters"], known["filter_scales"], 0, known["filter_zeros"])
        if self._is_integer_matmul:
            return _dequantize(self.codes.T, self.scales.flatten(), 1)
        return self.decoded().T if self.ndim == 2 else self.in_layout(self.decoded())

    def rows(self, indices: Tensor) -> Tensor:
        codes, scales = (torch.embedding(each, indices) for each in (self.codes, self.scales))
        scales = scales.repeat_interleave(self.group_size, -1) if self.group_size else scales
        return codes.float() * self.smoothed(scales)

    def product(self, call: LayerCall, run: Run) -> Tensor:
        """Run the reference, with a linear layer in a shape that onnxruntime fuses."""
        x, known, is_rounded = call.input.tensor, self.constants, self.mode.rounds_output
        if "bias" in known and call.bias is not None:
            call = replace(call, bias=_dequantize(known["bias"], known["bias_scales"], 0))
        if self.ndim > 2:
            y = self.reference(call, run)(x)
            is_rounded |= "filters" in known and self.output_range is not None
        elif "filters" in known:
            y = self.reference(call, F.linear)(x.reshape(-1, self.inputs))
            y = y.view(*x.shape[:-1], len(self.codes))
        else:
            multiply = self.reference(call, lambda x, weight, _: x @ weight)
            if self._is_integer_matmul and self.input_range is None:
                # ONNX takes one range for all tokens, so each is first divided by its own peak.
                taken = self.smoothed(x)
                peak = taken.amax(-1, True).maximum(-taken.amin(-1, True)).clamp(min=1e-30)
                y = multiply(x / peak) * peak
            else:
                y = multiply(x)
            y = y if call.bias is None else y + call.bias
        return self._rounded(y, "output") if is_rounded else y


class _OnnxWeight(_OnnxMatrix, nn.Module):
    """Stands in for a `QuantizedWeight` while a model is exported."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        super().__init__()
        self.shape, self.outputs, self.inputs = weight.shape, weight.outputs, weight.inputs
        self.format, self.mode, self.like = weight.format, weight.mode, weight.like
        codes, scales = weight.unpacked(), weight.scales.float()
        tensors = {"codes": codes.contiguous(), "scales": scales, "factors": weight.factors}
        self.input_range = weight.static_range
        self.output_range = weight.output_range
        # A token that has been divided by its peak lies between -1 and 1.
        ranges = {"input": self.input_range, "output": self.output_range}
        for side, given in (ranges | {"unit": torch.tensor([1 / 127, 128])}).items():
            if given is not None:
                tensors |= {
                    f"{side}_scale": given[0].clone(),
                    f"{side}_zero_point": given[1].byte(),
                }
        is_linear = weight.ndim == 2 and bias is not None
        is_plain = is_linear or (weight.ndim > 2 and weight.outputs == Axis(0))
        if is_plain and self.input_range is not None and not weight.group_size:
            filters = codes if is_linear else codes.reshape(self.shape)
            tensors |= _filters(filters, scales[:, 0], self.input_range[0], bias)
        elif weight.bits == 4:
            tensors |= {"columns": codes.T.contiguous(), "column_scales": scales.T.contiguous()}
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    @property
    def constants(self) -> dict[str, Tensor]:  # type: ignore[override]
        return dict(self.named_buffers(remove_duplicate=False))

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            return super().__getattr__(name)


def _filters(
    codes: Tensor, scales: Tensor, input_scale: Tensor, bias: Tensor | None
) -> dict[str, Tensor]:
    """Return a static layer's tensors. The bias is int32, so tiny filters get coarser scales."""
    least = 0 if bias is None else bias.abs() / _LARGEST_BIAS / input_scale
    coarser = scales.abs().clamp(min=least).clamp(min=1e-30)
    filters = (codes * (scales / coarser).view(-1, *[1] * (codes.ndim - 1))).round().to(torch.int8)
    # Without explicit zero points, onnxruntime computes a `Gemm` in float.
    tensors = {
        "filters": filters,
        "filter_scales": coarser,
        "filter_zeros": codes.new_zeros(len(codes)),
    }
    if bias is not None:
        tensors |= {
            "bias": (bias / (coarser * input_scale)).round().int(),
            "bias_scales": coarser * input_scale,
        }
    return tensors


@contextmanager
def in_onnx_forms(model: nn.Module) -> Iterator[None]:
    """Make the model's quantised layers emit their ONNX forms inside the block."""
    found = places_of_weights(model)
    try:
        for weight, places in found.items():
            bias = getattr(places[0].module, "bias", None) if len(places) == 1 else None
            stand_in = _OnnxWeight(weight, bias.detach() if isinstance(bias, Tensor) else None)
            for place in places:
                setattr(place.module, place.attribute, stand_in)
        yield
    finally:
        for weight, places in found.items():
            for place in places:
                setattr(place.module, place.attribute, weight)
