"""How the codes of `Int8` and `Int4` are laid out for the kernels."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from nni_compress.kernels.sparse.packing import Packed, pack
from nni_compress.number_formats.int4 import Int4
from nni_compress.number_formats.int8 import Int8

FORMATS = (Int8, Int4)
QUAD = 4  # weights that the kernels multiply at a time


def format_of(codes: Tensor) -> Int8 | Int4:
    """Our operators take only tensors, and tell the two formats by their dtype."""
    return Int8() if codes.dtype == torch.int8 else Int4()


def to_integers(codes: Tensor, inputs: int) -> Tensor:
    return format_of(codes).unpack(codes, inputs)


def to_panels(runs: Tensor, lanes: int, panel: int) -> Tensor:
    """Return the panels that convolution.h describes.

    Args:
        runs: int8 of `[groups, outputs in a group, runs, weights in a run]`.
    """
    runs = F.pad(runs, (0, -runs.shape[3] % QUAD, 0, 0, 0, -runs.shape[1] % lanes))
    quads = runs.contiguous().view(torch.int32).flatten(2)
    return torch.cat([each.mT.flatten(1) for each in quads.split(panel, 1)], 1)


def to_lanes(filters: Tensor, lanes: int) -> Tensor:
    """Return what depthwise.h describes, for int8 of `[channels, taps]`."""
    padded = F.pad(filters.int(), (0, 0, 0, -len(filters) % lanes))
    return padded.reshape(-1, lanes, filters.shape[1]).mT.contiguous()


def as_words(codes: Tensor, inputs: int) -> Tensor:
    """Return an int32 for each four adjacent weights of a row. It is 0 only if all four are."""
    return F.pad(to_integers(codes, inputs), (0, -inputs % QUAD)).contiguous().view(torch.int32)


def to_quads(codes: Tensor, inputs: int) -> tuple[Packed, Tensor]:
    """Return the layout for the sparse kernel, and the sum of each output's weights."""
    return pack(as_words(codes, inputs)), to_integers(codes, inputs).sum(1, dtype=torch.int32)
