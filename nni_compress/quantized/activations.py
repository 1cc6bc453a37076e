"""Rounding activations to bytes. This defines what the C kernel computes.

A *range* is a scale and a zero point, in the last dimension of a tensor. The byte `q` stands for
`(q - zero_point) * scale`, so a range always holds 0 exactly, which padding needs.
"""

from __future__ import annotations

import torch
from torch import Tensor

from nni_compress.execution.torch_private import is_in_forward_mode
from nni_compress.number_formats.base import Format

LARGEST_BYTE = 255
MIDDLE = 128  # the zero point of a symmetric range, and what signed bytes are less
_LEAST_PEAK = 1e-30
_SLACK = 0.499  # what only rounds to an end of the range isn't clipped, and keeps its gradient


def range_of(low: Tensor, high: Tensor, *, is_symmetric: bool = False) -> Tensor:
    """Return the range that just holds these values, and zero."""
    if is_symmetric:
        peak = high.maximum(-low).float().clamp(min=_LEAST_PEAK)
        return range_of(-peak * MIDDLE / (MIDDLE - 1), peak)
    low, high = low.float().clamp(max=0), high.float().clamp(min=0)
    scale = (high / LARGEST_BYTE - low / LARGEST_BYTE).clamp(min=torch.finfo(torch.float32).tiny)
    return torch.stack([scale, (-low / scale).round()], -1)


def own_ranges(x: Tensor, dims: int) -> Tensor:
    """Return a range for each token or image of `x`, which takes up its last `dims` dimensions."""
    over, x = list(range(-dims, 0)), x.detach()
    return range_of(x.amin(over, keepdim=True), x.amax(over, keepdim=True))


def rounded(x: Tensor, ranges: Tensor) -> Tensor:
    """Return, in float32, the nearest values that bytes can hold. NaN and infinity give NaN.

    Gradients pass straight through the rounding, to `x` and to the scale (Esser et al., 2020).
    """
    x = x.float()
    return steps_in(x, ranges) * ranges[..., 0] + (x - x).detach()


def steps_in(x: Tensor, ranges: Tensor) -> Tensor:
    """Return the nearest bytes less their zero point, as floats."""
    scale, zero_point = ranges.unbind(-1)
    ends = -_SLACK - zero_point, LARGEST_BYTE + _SLACK - zero_point
    return round_through((x * (1 / scale)).clamp(*ends))


def dynamically_rounded(x: Tensor, dims: int, format: Format | None = None) -> Tensor:
    """Round each token or image by itself: to bytes in its own range, or else to a format."""
    if format is None:
        return rounded(x, own_ranges(x, dims))
    x = x.float()
    rows = x.detach().flatten(-dims).reshape(-1, x.shape[-dims:].numel())
    levels, scales = format.round_tokens(rows)
    return (levels * scales).view_as(x) + (x - x.detach())


def round_through(x: Tensor) -> Tensor:
    """Round to whole numbers, with the gradient of the identity."""
    is_differentiated = x.requires_grad or is_in_forward_mode()
    return x.detach().round() + (x - x.detach()) if is_differentiated else x.round()
