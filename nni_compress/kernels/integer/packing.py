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


def to_panels(runs: Tensor, lanes: int, panel: int) -> tuple[Tensor, Tensor]:
    """Return the panels that convolution.h describes, and the sum of each output's weights.

    Args:
        runs: int8 of `[outputs, runs, weights in a run]`.
    """
    runs = F.pad(runs, (0, -runs.shape[2] % QUAD, 0, 0, 0, -len(runs) % lanes))
    quads = runs.contiguous().view(torch.int32).flatten(1)
    panels = torch.cat([each.T.flatten() for each in quads.split(panel)])
    return panels, runs.sum((1, 2), dtype=torch.int32)


def as_words(codes: Tensor, inputs: int) -> Tensor:
    """Return an int32 for each four adjacent weights of a row. It is 0 only if all four are."""
    return F.pad(to_integers(codes, inputs), (0, -inputs % QUAD)).contiguous().view(torch.int32)


def to_quads(codes: Tensor, inputs: int) -> tuple[Packed, Tensor]:
    """Return the layout for the sparse kernel, and the sum of each output's weights."""
    return pack(as_words(codes, inputs)), to_integers(codes, inputs).sum(1, dtype=torch.int32)
