"""Quantised weights in ONNX's standard forms, which onnxruntime runs on its integer kernels.

A weight is its integers behind a `DequantizeLinear`, in blocks if it has groups. An activation that
is rounded passes a `QuantizeLinear` and a `DequantizeLinear`. An embedding gathers its integers.
Each traced operation takes the exporter long, so `tidying.py` adds the rounding of dynamic layers.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nni_compress.execution.modes import is_tracing
from nni_compress.formats.rounded import (
    Range,
    RoundingMode,
    StandIn,
    exported_ranges,
    fitted_to_bias,
    in_forms,
)
from nni_compress.formats.spec import ExportSpec
from nni_compress.layers.calls import LayerCall
from nni_compress.layers.layout import Axis
from nni_compress.quantized.activations import MIDDLE
from nni_compress.quantized.matrix import QuantizedMatrix
from nni_compress.quantized.proxy import Run
from nni_compress.quantized.weight import QuantizedWeight

BLOCKS_OPSET = 21  # the first that has blocks and 4-bit integers
_BLOCKS = 16, 128  # onnxruntime multiplies by blocks whose size is a power of two between these


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, name: str, attributes: Any, compute: Any, *inputs: Tensor) -> Any:
        return compute()

    @staticmethod
    def symbolic(graph: Any, name: str, attributes: Any, compute: Any, *inputs: Any) -> Any:
        return graph.op(name, *inputs, **{f"{key}_i": each for key, each in attributes.items()})


def _node(
    name: str,
    inputs: list[Tensor],
    compute: Callable[[], Tensor],
    dtype: torch.dtype = torch.float32,
    **attributes: Any,
) -> Tensor:
    """Add an operation that keeps its first input's shape. The tracer needs its values too."""
    if is_tracing():
        return cast(Tensor, _Traced.apply(name, attributes, compute, *inputs))
    return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=dtype, shape=inputs[0].shape)


class _OnnxRounding(RoundingMode):
    """Bytes are unsigned, as x86 multiplies them, unless the model's ranges are symmetric."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._constants = {each: self._as_tensors(each) for each in self.ranges}

    def _as_tensors(self, range_: Range) -> list[Tensor]:
        offset, dtype = (MIDDLE, torch.int8) if self.is_symmetric else (0, torch.uint8)
        return [torch.tensor(range_.scale), torch.tensor(range_.zero_point - offset, dtype=dtype)]

    def quantize(self, x: Tensor, range_: Range) -> Tensor:
        scale, zero = self._constants[range_]
        ends = torch.iinfo(zero.dtype)

        def compute() -> Tensor:
            return ((x / scale).round() + zero).clamp(ends.min, ends.max).to(zero.dtype)

        return _node("QuantizeLinear", [x, scale, zero], compute, zero.dtype)

    def dequantize(self, integers: Tensor, range_: Range) -> Tensor:
        scale, zero = self._constants[range_]
        return _node(
            "DequantizeLinear", [integers, scale, zero], lambda: (integers.float() - zero) * scale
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
    rounding: _OnnxRounding
    ranges: tuple[Range | None, Range | None]  # of the input and of the output, if they are rounded
    block_size: int

    def blank(self) -> QuantizedMatrix:
        part = _OnnxMatrix()
        part.constants, part.rounding, part.ranges = {}, self.rounding, self.ranges
        return part

    @property
    def _is_integer_matmul(self) -> bool:
        return self.ndim == 2 and self.mode.activations is not None and self.group_size is None

    def rounded_input(self, x: Tensor, dims: int) -> Tensor:
        x, static = self.smoothed(x), self.ranges[0]
        return x if static is None else self.rounding.round(x, static)

    def decoded(self) -> Tensor:
        if "columns" not in self.constants or is_tracing():
            groups = self.codes.view(-1, self.group_size or self.inputs)
            return _dequantize(groups, self.scales.flatten(), 0).view(self.codes.shape)
        columns, scales = self.constants["columns"], self.constants["column_scales"]
        size = self.block_size

        def compute() -> Tensor:
            return columns * scales.repeat_interleave(size, 0)[: self.inputs]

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
        x, known = call.input.tensor, self.constants
        if "bias" in known and call.bias is not None:
            call = replace(call, bias=_dequantize(known["bias"], known["bias_scales"], 0))
        if self.ndim > 2:
            y = self.reference(call, run)(x)
        elif "filters" in known:
            y = self.reference(call, F.linear)(x.reshape(-1, self.inputs))
            y = y.view(*x.shape[:-1], len(self.codes))
        else:
            y = self.reference(call, lambda x, weight, _: x @ weight)(x)
            y = y if call.bias is None else y + call.bias
        return y if self.ranges[1] is None else self.rounding.round(y, self.ranges[1])


class _OnnxWeight(_OnnxMatrix, StandIn):
    """Stands in for a `QuantizedWeight` while a model is exported."""

    def __init__(
        self, rounding: _OnnxRounding, weight: QuantizedWeight, bias: Tensor | None
    ) -> None:
        super().__init__()
        self.shape, self.outputs, self.inputs = weight.shape, weight.outputs, weight.inputs
        self.format, self.mode, self.like = weight.format, weight.mode, weight.like
        codes, scales = weight.unpacked(), weight.scales.float()
        tensors = {"codes": codes.contiguous(), "scales": scales, "factors": weight.factors}
        self.input_range = self.output_range = self.next_range = None
        self.rounding, self.ranges = rounding, exported_ranges(weight)
        is_gemm = weight.ndim == 2 and bias is not None
        is_conv = weight.ndim > 2 and weight.outputs == Axis(0) and self.ranges[1] is not None
        self.block_size = math.gcd(weight.group_size or 0, _BLOCKS[1])
        if (is_gemm or is_conv) and self.ranges[0] is not None and not weight.group_size:
            filters = codes if is_gemm else codes.reshape(self.shape)
            tensors |= _filters(filters, scales[:, 0], self.ranges[0], bias, rounding)
        elif (weight.group_size or weight.bits == 4) and self.block_size >= _BLOCKS[0]:
            starts = torch.arange(0, self.inputs, self.block_size)
            blocks = scales[:, starts // (weight.group_size or self.inputs)]
            tensors |= {"columns": codes.T.contiguous(), "column_scales": blocks.T.contiguous()}
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    @property
    def constants(self) -> dict[str, Tensor]:  # type: ignore[override]
        return dict(self.named_buffers(remove_duplicate=False))


def _filters(
    codes: Tensor, scales: Tensor, taken: Range, bias: Tensor | None, rounding: _OnnxRounding
) -> dict[str, Tensor]:
    """Return a static layer's tensors. The runtimes that want symmetric ranges add a float bias."""
    filters, scales = fitted_to_bias(codes, scales, taken, bias)
    # Without explicit zero points, onnxruntime computes a `Gemm` in float.
    zeros = codes.new_zeros(len(codes))
    tensors = {"filters": filters, "filter_scales": scales, "filter_zeros": zeros}
    if bias is not None and not rounding.is_symmetric:
        steps = scales * taken.scale
        tensors |= {"bias": (bias / steps).round().int(), "bias_scales": steps}
    return tensors


def in_onnx_forms(spec: ExportSpec) -> AbstractContextManager[ExportSpec]:
    return in_forms(spec, _OnnxRounding(spec.model), _OnnxWeight)
