"""The products. Each takes a weight, `[tokens, inputs]` and a bias, and never waits for the GPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nni_compress.execution.torch_private import constant_when_compiled
from nni_compress.kernels import native
from nni_compress.number_formats.fp8 import E4M3, Fp8
from nni_compress.number_formats.int8 import Int8
from nni_compress.quantized.activations import MIDDLE, own_ranges, steps_in
from nni_compress.quantized.derived import derived
from nni_compress.quantized.matrix import QuantizedMatrix

_TILE, _TILE_COUNTS = 16, (8, 4, 2)  # the four-bit kernel reads so many tiles of inputs at a time
_LEAST_TOKENS = 32  # `_int_mm` refuses 16 or fewer, and cuBLAS likes whole tiles


def int4_product(weight: QuantizedMatrix, x: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply a few bfloat16 tokens straight from the codes."""
    x = weight.smoothed(x).to(x.dtype).contiguous()
    if torch.compiler.is_compiling():
        _pack_while_tracing(weight.codes, weight.scales)
        y: Tensor = _int4_operator(x, weight.codes, weight.scales)
    else:
        y = packed_int4_product(x, weight.codes, weight.scales)
    return y if bias is None else y + bias


def packed_int4_product(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    tiles, affine = _packed(codes, scales)
    return torch._weight_int4pack_mm(x, tiles, x.shape[1] // scales.shape[1], affine)


def tiled(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Return the kernel's own layout. To it, a weight is `(code - 8) * scale + offset`.

    It takes unsigned codes with the first of a pair in the high half, and ours are the reverse.
    """
    swapped = ((codes << 4 | codes >> 4) ^ 0x88).contiguous()
    count = next(each for each in _TILE_COUNTS if 2 * codes.shape[1] % (each * _TILE) == 0)
    affine = torch.stack([scales.T, torch.zeros_like(scales.T)], 2).bfloat16().contiguous()
    return torch._convert_weight_to_int4pack(swapped, count), affine


def _packed(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    return derived([codes, scales], "tiles", lambda: tiled(codes, scales))


@constant_when_compiled
def _pack_while_tracing(codes: Tensor, scales: Tensor) -> bool:
    """A first run under `reduce-overhead` may allocate nothing that outlives it."""
    return bool(_packed(codes, scales))


def _empty_product(x: Tensor, codes: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], codes.shape[0])


_int4_operator = native.as_operator(packed_int4_product, _empty_product)


def int8_product(weight: QuantizedMatrix, x: Tensor, bias: Tensor | None) -> Tensor:
    """Round the tokens to signed bytes, multiply in integers, and rescale."""
    floats, shift = weight.smoothed(x.float()), None
    if weight.mode.shares_format and weight.static_range is None:
        signed, scales = Int8().round_tokens(floats)
    else:
        ranges = own_ranges(floats, 1) if weight.static_range is None else weight.static_range
        scales, zero_points = ranges.unbind(-1)
        shift = MIDDLE - zero_points
        signed = steps_in(floats, ranges) - shift
    scales = scales + 0 * floats.sum(1, keepdim=True)  # a byte can't hold NaN or infinity
    tokens = x.shape[0]
    padded = signed.to(torch.int8).contiguous()
    if tokens < _LEAST_TOKENS:
        padded = F.pad(padded, (0, 0, 0, _LEAST_TOKENS - tokens))
    sums = torch._int_mm(padded, weight.codes.T)[:tokens]
    if shift is not None:
        sums = sums.addcmul(shift.int(), _row_sums(weight.codes))
    y = (sums * weight.scales.T).mul_(scales)
    return (y if bias is None else y.add_(bias)).to(x.dtype)


def _row_sums(codes: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return codes.sum(1, dtype=torch.int32)
    return derived([codes], "sums", lambda: codes.sum(1, dtype=torch.int32))


def fp8_product(weight: QuantizedMatrix, x: Tensor, bias: Tensor | None) -> Tensor:
    """Round the tokens to eight-bit floats, and multiply with a scale for each token and row."""
    floats = weight.smoothed(x.float())
    scales = Fp8().fit(floats)
    tokens, rows = Fp8().as_element(floats / scales).contiguous(), weight.codes.view(E4M3).T
    return torch._scaled_mm(tokens, rows, scales, weight.scales.view(1, -1), bias, None, x.dtype)


def expanded_product(weight: QuantizedMatrix, x: Tensor, bias: Tensor | None) -> Tensor:
    """Scale the codes straight into the tokens' dtype, without the reference's float32 copies."""
    format, scales = weight.format, weight.scales[..., None]
    levels = weight.codes.view(E4M3).to(x.dtype) if isinstance(format, Fp8) else weight.unpacked()
    groups = format.grouped(levels)
    floats = torch.mul(groups, scales.float(), out=x.new_empty(groups.shape))
    return F.linear(weight.rounded_input(x, 1).to(x.dtype), floats.flatten(1), bias)
