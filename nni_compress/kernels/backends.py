"""The ways to compute a quantised layer that are faster than its reference, in the order to try."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nni_compress.execution.modes import is_differentiated, is_recording
from nni_compress.kernels.gpu.backends import gpu_kernel
from nni_compress.kernels.integer import operators, packing
from nni_compress.kernels.sparse import operators as sparse
from nni_compress.layers.calls import LayerCall, Window
from nni_compress.number_formats.base import Format
from nni_compress.quantized.deferred import Deferred, kept_input, materialize
from nni_compress.quantized.matrix import BACKENDS, Function, QuantizedMatrix
from nni_compress.quantized.proxy import Run


def has_integer_kernel(call: LayerCall, format: Format) -> bool:
    """Tell whether the kernel has this kind of layer: linear, or a 1-D or 2-D convolution."""
    window, shape = call.input.window, call.weight.shape
    if type(format) not in packing.FORMATS or format.group_size is not None:
        return False
    if call.weight.numel() > operators.MAX_INPUTS * call.outputs.size(shape):
        return False
    return window is None or (len(window.kernel) <= 2 and window.output_padding is None)


def integer_kernel(weight: QuantizedMatrix, call: LayerCall, run: Run) -> Function | None:
    """Round the input to bytes, and multiply in integers, with or without skipping zeros."""
    if not (weight.mode.activations and has_integer_kernel(call, weight.format)):
        return None
    if weight.mode.shares_format or not _suits_c(weight, call):
        return None
    if not (
        weight.mode.is_sparse or torch.compiler.is_compiling() or operators.runs_on(weight.device)
    ):
        return None
    x, window, dtype = call.input.tensor, call.input.window, call.input.tensor.dtype
    if window is not None and len(window.kernel) == 2:
        return _convolution(weight, call, _pairs_of(window, call.groups))
    if window is not None:
        convolve = _product(
            weight, call, _float_like(x)[:, :, None], _pairs_of(window, call.groups)
        )
        return lambda x: convolve(x.float()[:, :, None])[:, :, 0].to(dtype)
    multiply = _product(weight, call, _float_like(x), [])
    is_plain = dtype == torch.float32 and not isinstance(x, Deferred)
    return multiply if is_plain else lambda x: multiply(x.float()).to(dtype)


def expanding_kernel(weight: QuantizedMatrix, call: LayerCall, run: Run) -> Function | None:
    """Multiply floats by the weights, of which only a few rows at a time become floats."""
    fits = not (weight.group_size or weight.inputs) % operators.GROUP_MULTIPLE
    if type(weight.format) not in packing.FORMATS or call.input.window is not None or not fits:
        return None
    if not _suits_c(weight, call):
        return None
    x, tensors = call.input.tensor, (weight.codes, weight.scales, call.bias)
    if torch.compiler.is_compiling():
        multiply = operators.expanded_operator
    else:
        multiply = operators.expanded_product
        is_plain = x.dtype == torch.float32 and not isinstance(x, Deferred)
        is_few = 0 < x.numel() <= operators.FEW_TOKENS * weight.inputs
        if is_plain and is_few and weight.mode.activations is None and weight.factors is None:
            return operators.expansion_launch(x.shape[:-1], weight.inputs, *tensors)  # type: ignore[return-value]
    return lambda x: multiply(weight.rounded_input(materialize(x), 1), *tensors).to(x.dtype)


def unrounded(weight: QuantizedMatrix, call: LayerCall, run: Run) -> Function | None:
    """Leave out a rounding that is only for speed, in a kind of layer that the kernel lacks.

    That doesn't depend on the machine, so a model gives the same results on all of them.
    """
    is_excepted = call.groups > 1 and weight.mode.is_float_if_grouped
    if not is_excepted and (not weight.mode.is_optional or has_integer_kernel(call, weight.format)):
        return None
    return weight.reference(call, run, rounds_input=False)


BACKENDS.extend([unrounded, integer_kernel, expanding_kernel, gpu_kernel])


def _suits_c(weight: QuantizedMatrix, call: LayerCall) -> bool:
    x, window = call.input.tensor, call.input.window
    if not isinstance(x, Deferred) and (
        not x.is_floating_point() or x.dtype == torch.float64 or x.is_nested or not x.is_cpu
    ):
        return False
    # For an input of the wrong shape, the reference gives torch's own error.
    dims, channels = (
        (1, weight.inputs) if window is None else (weight.ndim - 1, weight.shape[1] * call.groups)
    )
    return (
        (sparse if weight.mode.is_sparse else operators).INSTRUCTIONS is not None
        and not is_recording()
        and weight.codes.is_cpu
        and not is_differentiated(x, call.bias)
        and (x.ndim > 0 if window is None else x.ndim == weight.ndim)
        and x.shape[-dims] == channels
        and (window is None or window.fits(x.shape[2:]))
    )


def _float_like(x: Tensor) -> Tensor:
    return torch.empty((), dtype=torch.float32, device="cpu").expand(x.shape)


def _product(
    weight: QuantizedMatrix,
    call: LayerCall,
    like: Tensor,
    window: Sequence[int],
    output_range: Tensor | None = None,
) -> Function:
    """Return `integer_product` for inputs that have the shape and the dtype of `like`.

    A convolution's images have their channels second, as in torch.
    """
    arguments: Any = weight.codes, window, output_range, weight.scales, call.bias, weight.factors
    arguments += weight.static_range, weight.mode.is_sparse, weight.mode.fused
    is_compiled = torch.compiler.is_compiling()

    def in_general(x: Tensor) -> Tensor:
        multiply = operators.integer_operator if is_compiled else operators.integer_product
        y: Tensor = multiply(x.movedim(1, -1) if window else x, *arguments)
        return y.movedim(-1, 1) if window else y

    if is_compiled or not like.numel():
        return in_general
    launch = operators.integer_launch(like.movedim(1, -1) if window else like, *arguments)
    launch = launch.for_images() if window else launch
    return lambda x: in_general(x) if (y := launch(x)) is None else y


def _convolution(weight: QuantizedMatrix, call: LayerCall, window: Sequence[int]) -> Function:
    x, dtype = call.input.tensor, call.input.tensor.dtype
    wanted = None if weight.mode.is_sparse else weight.static_range
    given = x.bytes_in(wanted) if isinstance(x, Deferred) else None
    takes_bytes, like = given is not None, _float_like(x) if given is None else given
    to_floats = _product(weight, call, like, window)

    def pixels_of(x: Any) -> Any:
        return x.rounded if takes_bytes else x.float()

    if not weight.mode.outputs_uint8 or dtype != torch.float32 or torch.compiler.is_compiling():
        return lambda x: to_floats(pixels_of(x)).to(dtype)
    handed = weight.output_range if weight.next_range is None else weight.next_range
    assert handed is not None
    to_bytes = _product(weight, call, like, window, handed)
    range_, fused = tuple(handed.tolist()), weight.mode.fused

    def deferring(x: Tensor) -> Tensor:
        pixels = kept_input(pixels_of(x))
        y = to_bytes(pixels)
        is_rounded = y.dtype == torch.uint8
        return Deferred.of(y, range_, fused, partial(to_floats, pixels)) if is_rounded else y

    return deferring


def _pairs_of(window: Window, groups: int) -> list[int]:
    """Return a window as `integer_product` takes it. A 1-D input is an image of one line."""
    before, after = zip(*window.sides, strict=True)
    ones, zeros = ([], []) if len(before) == 2 else ([1], [0])
    sizes = [*ones, *window.kernel, *ones, *window.stride, *ones, *window.dilation]
    return [*sizes, *zeros, *before, *zeros, *after, groups]
