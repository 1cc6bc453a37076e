"""Calling the C kernel. It gets raw addresses, so every size and type is settled here."""

from __future__ import annotations

import math
import timeit
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nni_compress.kernels import native
from nni_compress.kernels.integer import packing
from nni_compress.kernels.native import Launch
from nni_compress.kernels.sparse import operators as sparse
from nni_compress.quantized.derived import derived
from nni_compress.quantized.operations import FUSED

KERNEL: Any = native.compiled_kernel("integer")
INSTRUCTIONS = max(native.usable_sets(KERNEL), default=None)  # without any, layers compute in float
MAX_INPUTS = 1 << 16  # a longer sum could overflow 32 bits
GROUP_MULTIPLE = 16  # the widest vector

_WORK_FOR_A_THREAD = 1 << 20  # multiply-adds; for fewer, waking a thread costs more than it saves
FEW_TOKENS = 6  # up to here, it is faster to expand the weights again for each token
_POINTWISE = [1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 1]  # the window of a plain 1x1 convolution
_EXPANDED_AT_ONCE = 1 << 19  # weights, so that they are still in the cache for the product


def runs_on(device: torch.device) -> bool:
    return INSTRUCTIONS is not None and device.type == "cpu" and _is_worthwhile(INSTRUCTIONS)


@cache
def _is_worthwhile(instructions: int) -> bool:
    """The kernel's speed on Arm is unknown, so there it is timed against float at its first use."""
    if native.INSTRUCTION_SETS[instructions] != "arm_dot":
        return True
    x, codes = torch.ones(64, 512, dtype=torch.float32), torch.ones(512, 512, dtype=torch.int8)
    kernel = partial(integer_product, x, codes, [], None, torch.ones(512), None, None, None)
    calls = kernel, lambda: F.linear(x, codes.float())
    own, in_float = (min(timeit.repeat(call, number=1, repeat=5)) for call in calls)
    return own < in_float


def _floats(tensor: Tensor | None, count: int) -> Tensor | None:
    if tensor is None:
        return None
    if tensor.numel() != count or not tensor.is_cpu:
        raise ValueError("the quantised weight's tensors don't fit each other")
    return tensor.contiguous() if tensor.dtype == torch.float32 else tensor.float().contiguous()


def _result_size(x: Tensor, window: Sequence[int]) -> list[int]:
    kernel, stride, dilation, before, after = (window[i : i + 2] for i in range(0, 10, 2))
    return [
        (x.shape[1 + i] + before[i] + after[i] - dilation[i] * (kernel[i] - 1) - 1) // stride[i] + 1
        for i in range(2)
    ]


def _empty_result(
    x: Tensor, codes: Tensor, window: Sequence[int], output_range: Tensor | None, *_: Any
) -> Tensor:
    size = x.shape[:-1] if not window else (x.shape[0], *_result_size(x, window))
    dtype = torch.float32 if output_range is None else torch.uint8
    return x.new_empty((*size, codes.shape[0]), dtype=dtype)


def integer_product(
    x: Tensor,
    codes: Tensor,
    window: Sequence[int],
    output_range: Tensor | None,
    scales: Tensor,
    bias: Tensor | None,
    smoothing: Tensor | None,
    input_range: Tensor | None,
    is_sparse: bool = False,
    activation: str = "relu",
) -> Tensor:
    """Round `x` to bytes, and multiply it by a weight that has one scale for each output.

    Args:
        x: Float32 with the channels last, or bytes in `input_range`.
        window: Empty for a linear layer. For a 2-D convolution, the pairs of the kernel's size, the
            stride, the dilation, the padding before and the padding after; then the groups.
        output_range: If it is given, the result is bytes in that range, after the `activation`.
        smoothing: For a linear layer, what each input is multiplied by before it is rounded.
        input_range: Without it, each token or image gets its own.
        is_sparse: Whether to skip the weight's zeros, which gives the same result. It needs what
            `has_sparse_kernel` checks.

    Returns:
        The outputs, with the channels last. A token or an image that has NaN or infinity gives NaN,
        and then the result is always float32.
    """
    if not (y := _empty_result(x, codes, window, output_range)).numel():
        return y
    others = scales, bias, smoothing, input_range, is_sparse, activation
    if integer_launch(x, codes, window, output_range, *others)(x, y) is not None:
        return y
    scaled = x if smoothing is None else x * smoothing
    is_sound = scaled.isfinite().flatten(1 if window else -1).all(-1)
    is_sound = is_sound.view(*is_sound.shape, *[1] * (3 if window else 1))
    y = integer_product(x.where(is_sound, 0), codes, window, None, *others)
    return y.where(is_sound, math.nan)


def integer_launch(
    x: Tensor,
    codes: Tensor,
    window: Sequence[int],
    output_range: Tensor | None,
    scales: Tensor,
    bias: Tensor | None,
    smoothing: Tensor | None,
    input_range: Tensor | None,
    is_sparse: bool = False,
    activation: str = "relu",
) -> Launch:
    """Prepare `integer_product` for inputs like `x`, which isn't empty."""
    channels, outputs = x.shape[-1], codes.shape[0]
    y = _empty_result(x, codes, window, output_range)
    if window:
        images, height, width, _ = x.shape
        padded = height + window[6] + window[8], width + window[7] + window[9]
        geometry = *window[:8], *padded, *y.shape[1:3]
    else:
        images, height, width = x.numel() // channels, 1, 1
        geometry = 1, 1, 1, 1, 1, 1, 0, 0, 1, 1, 1, 1
    kernel, groups = geometry[:2], window[10] if window else 1
    inputs, is_rounded = channels // groups * kernel[0] * kernel[1], x.dtype == torch.uint8
    if channels % groups or outputs % groups:
        raise ValueError("the groups don't fit the channels")
    if x.dtype != torch.float32 and not (is_rounded and input_range is not None):
        raise ValueError(f"the integer kernel can't take {x.dtype}")
    floats = [_floats(scales, outputs), _floats(bias, outputs), _floats(smoothing, channels)]
    ranges = _floats(input_range, 2), _floats(output_range, 2)
    if is_sparse:
        if is_rounded or output_range is not None or not has_sparse_kernel(window, input_range):
            raise ValueError("the sparse kernel can't take this kind of layer")
        quads, sums = derived([codes], inputs, partial(packing.to_quads, codes, inputs))
        scaling = sparse.Scaling(floats[0], sums, floats[2], ranges[0])
        return sparse.sparse_launch(x, quads, floats[1], outputs, scaling=scaling)

    is_joined = geometry[5] == groups == 1  # the taps of a line are then adjacent in the input

    def pack() -> tuple[Tensor, Tensor]:
        lanes, panel = KERNEL.geometry(INSTRUCTIONS)
        integers = packing.to_integers(codes, inputs)
        sums = F.pad(integers.sum(1, dtype=torch.int32), (0, lanes))
        if 1 < groups == channels == outputs:
            return packing.to_lanes(integers, lanes), sums
        taps = integers.reshape(groups, outputs // groups, -1, *kernel).movedim(2, 4)
        runs = taps.flatten(3) if is_joined else taps.flatten(2, 3)
        return packing.to_panels(runs, lanes, panel), sums

    packed = derived([codes], (INSTRUCTIONS, inputs, kernel, is_joined, groups), pack)
    sizes = FUSED.index(activation), is_rounded, images, height, width, channels, outputs, groups
    shares, tensors = y.numel() * inputs // _WORK_FOR_A_THREAD, [*packed, *floats, *ranges]
    return Launch(
        KERNEL.convolve, INSTRUCTIONS, shares, (y.shape, y.dtype), tensors, (*sizes, *geometry)
    )


def has_sparse_kernel(window: Sequence[int], input_range: Tensor | None) -> bool:
    """Tell whether a layer is a product with each token or pixel, rounded by itself."""
    return not window or (list(window) == _POINTWISE and input_range is not None)


def expansion_launch(
    tokens: Sequence[int], inputs: int, codes: Tensor, scales: Tensor, bias: Tensor | None
) -> Launch:
    """Prepare the product with a few float32 tokens, of the shape `[*tokens, inputs]`.

    Without an input, the launch writes the weights themselves as floats.
    """
    (outputs, groups), bits = scales.shape, packing.format_of(codes).bits
    if codes.nbytes * 8 != outputs * inputs * bits or inputs % (groups * GROUP_MULTIPLE):
        raise ValueError("the quantised weight's tensors don't fit each other, or the input")
    tensors = (
        codes.contiguous(),
        _floats(_in_float32(scales), scales.numel()),
        _floats(bias, outputs),
    )
    sizes = bits, (count := math.prod(tokens)), inputs, outputs, inputs // groups
    result = (*tokens, outputs), torch.float32
    shares = 4 * count * inputs * outputs // _WORK_FOR_A_THREAD
    return Launch(KERNEL.multiply, INSTRUCTIONS, shares, result, tensors, sizes)


def _in_float32(scales: Tensor) -> Tensor:
    is_ready = scales.dtype == torch.float32
    return scales if is_ready else derived([scales], "float", scales.float)


def expanded_product(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply float32 tokens by integer weights, without ever holding all of those as floats."""
    inputs, outputs, scales = x.shape[-1], codes.shape[0], _in_float32(scales)
    tokens = x.float().reshape(-1, inputs).contiguous()
    y = tokens.new_empty(len(tokens), outputs)
    if 0 < len(tokens) <= FEW_TOKENS:
        expansion_launch([len(tokens)], inputs, codes, scales, bias)(tokens, y)
    else:
        rows = min(outputs, max(4, _EXPANDED_AT_ONCE // inputs // 64) * 64)
        floats = tokens.new_empty(rows, inputs)
        for start in range(0, outputs, rows):
            part = slice(start, start + rows)
            expansion_launch([1], inputs, codes[part], scales[part], None)(None, floats)
            torch.mm(tokens, floats[: outputs - start].T, out=y[:, part])
        y = y if bias is None else y.add_(bias)
    return y.view(*x.shape[:-1], outputs)


def _empty_product(x: Tensor, codes: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], codes.shape[0]), dtype=torch.float32)


# In eager mode the functions are called directly, which saves the dispatcher's time.
integer_operator = native.as_operator(integer_product, _empty_result)
expanded_operator = native.as_operator(expanded_product, _empty_product)
