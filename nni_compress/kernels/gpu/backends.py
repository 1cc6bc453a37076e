"""Which product takes which call. None is used before it has matched the reference."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from nni_compress.execution.graphs import is_capturing
from nni_compress.execution.modes import is_differentiated, is_recording
from nni_compress.execution.precision import full_precision
from nni_compress.execution.torch_private import constant_when_compiled
from nni_compress.kernels.gpu import products
from nni_compress.layers.calls import LayerCall
from nni_compress.layers.layout import Axis
from nni_compress.number_formats.base import FORMATS
from nni_compress.number_formats.fp8 import Fp8
from nni_compress.number_formats.int4 import Int4
from nni_compress.number_formats.int8 import Int8
from nni_compress.quantized.activations import range_of
from nni_compress.quantized.matrix import Function, QuantizedMatrix
from nni_compress.quantized.mode import Mode
from nni_compress.quantized.proxy import Run
from nni_compress.quantized.weight import QuantizedWeight

_log = logging.getLogger(__name__)

DEVICE_TYPES = ("cuda",)
FEW_TOKENS = 64  # the four-bit kernel reads the codes again for each 16 tokens
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_MOST_INPUTS = 1 << 16  # with these, a sum of products of bytes fits in 32 bits
_TRIED_ROWS, _TRIED_TOKENS = 256, (1, 40)
_TOLERANCE = 0.02  # bfloat16 gives a fifth of this, and a wrong layout gives 1


def _fits_int4(weight: QuantizedMatrix, x: Tensor) -> bool:
    is_plain = weight.mode.activations is None and x.dtype == weight.scales.dtype == torch.bfloat16
    is_tiled = weight.group_size in (32, 64, 128, 256) and len(weight.codes) % 8 == 0
    is_few = x.numel() <= FEW_TOKENS * weight.inputs
    return isinstance(weight.format, Int4) and is_plain and is_tiled and is_few


def _fits_int8(weight: QuantizedMatrix, x: Tensor) -> bool:
    is_tiled = weight.inputs % 8 == len(weight.codes) % 8 == 0 and weight.inputs <= _MOST_INPUTS
    is_rounded = weight.mode.activations is not None and weight.group_size is None
    return isinstance(weight.format, Int8) and is_rounded and is_tiled


def _fits_fp8(weight: QuantizedMatrix, x: Tensor) -> bool:
    is_tiled = weight.inputs % 16 == len(weight.codes) % 16 == 0
    is_rounded = weight.mode.activations == "dynamic" and weight.mode.shares_format
    return isinstance(weight.format, Fp8) and is_rounded and is_tiled


def _fits_expansion(weight: QuantizedMatrix, x: Tensor) -> bool:
    return isinstance(weight.format, Int4 | Int8 | Fp8)


@dataclass(frozen=True)
class Kernel:
    fits: Callable[[QuantizedMatrix, Tensor], bool]
    multiply: Callable[[QuantizedMatrix, Tensor, Tensor | None], Tensor]


KERNELS = {  # in the order in which they are tried
    "_weight_int4pack_mm": Kernel(_fits_int4, products.int4_product),
    "_int_mm": Kernel(_fits_int8, products.int8_product),
    "_scaled_mm": Kernel(_fits_fp8, products.fp8_product),
    "the quick expansion": Kernel(_fits_expansion, products.expanded_product),
}
VERDICTS: dict[tuple[object, ...], bool] = {}


def gpu_kernel(weight: QuantizedMatrix, call: LayerCall, run: Run) -> Function | None:
    """Multiply a linear layer's tokens in the first of the `KERNELS` that fits, and is trusted."""
    if weight.device.type not in DEVICE_TYPES or not _is_plain(weight, call):
        return None
    x, bias, mode, format = call.input.tensor, call.bias, weight.mode, weight.format
    rows = min(len(weight.codes), _TRIED_ROWS + len(weight.codes) % 16)
    kind = (x.device, x.dtype, rows, weight.inputs, format.name, format.group_size)
    for name, kernel in KERNELS.items():
        if kernel.fits(weight, x) and _is_trusted(
            name, *kind, mode.activations, mode.shares_format
        ):
            break
    else:
        return None

    def product(x: Tensor) -> Tensor:
        y = kernel.multiply(weight, x.reshape(-1, weight.inputs), bias)
        return y.view(*x.shape[:-1], -1)

    return product


def _is_plain(weight: QuantizedMatrix, call: LayerCall) -> bool:
    """For any other call, the reference gives torch's own result or error."""
    x, bias = call.input.tensor, call.bias
    if call.input.window is not None or is_recording() or is_differentiated(x, bias):
        return False
    if x.is_nested or x.device != weight.device or torch.is_autocast_enabled(x.device.type):
        return False
    fits = x.ndim > 0 and x.shape[-1] == weight.inputs and x.numel() > 0
    return fits and x.dtype in _DTYPES and (bias is None or (bias.dtype, bias.ndim) == (x.dtype, 1))


@constant_when_compiled
def _is_trusted(name: str, device: torch.device, *kind: object) -> bool:
    """Try a kernel once for each kind of layer. That waits for the GPU, so not in a capture."""
    key = name, device, *kind
    if key not in VERDICTS and not is_capturing(device):
        try:
            error = _error_of(KERNELS[name], device, *kind)  # type: ignore[arg-type]
            flaw = None if error <= _TOLERANCE else f"differs from the reference by {error:.2g}"
        except RuntimeError as failure:  # as on a GPU that is too old for it
            flaw = f"fails with {failure!r:.200}"
        if flaw:
            _log.warning("%s isn't used on %s for %s: it %s", name, device, kind, flaw)
        VERDICTS[key] = flaw is None
    return VERDICTS.get(key, False)


@torch.no_grad()
def _error_of(
    kernel: Kernel,
    device: torch.device,
    dtype: torch.dtype,
    rows: int,
    inputs: int,
    format_name: str,
    group_size: int | None,
    activations: str | None,
    shares_format: bool,
) -> float:
    """Return the largest relative error on a random layer, whose groups differ in their scales."""
    generator, format = torch.Generator().manual_seed(0), FORMATS[format_name](group_size)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(device)

    floats = format.grouped(noise(rows, inputs)) * noise(rows, inputs // (group_size or inputs), 1)
    scales = format.fit(floats := floats.flatten(1) * inputs**-0.5)
    weight = QuantizedWeight(
        floats.shape,
        Axis(0),
        dtype,
        format,
        Mode(activations=activations, shares_format=shares_format),
        codes=format.pack(format.encode(floats, scales)),
        scales=format.pack_parameters(scales),
        input_range=range_of(*floats.new_tensor([-2, 4])),
    )
    errors = []
    for tokens in _TRIED_TOKENS:
        x, bias = (noise(tokens, inputs) + 0.5).to(dtype), noise(rows).to(dtype)
        with full_precision(device):
            expected = F.linear(weight.rounded_input(x.float(), 1), weight.decoded(), bias.float())
        errors.append((kernel.multiply(weight, x, bias) - expected).norm() / expected.norm())
    return float(torch.stack(errors).max())
