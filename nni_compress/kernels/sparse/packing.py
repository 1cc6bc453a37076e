"""The layout in which the C kernel reads a sparse matrix, at about six bytes per non-zero.

An element is a float, or an int32 that holds four adjacent int8 weights.

The matrix is divided into *blocks* of `BLOCK_ROWS` by `BLOCK_COLUMNS`, which are narrow enough for
their inputs to stay in the L1 cache. A row of blocks is a *band*, and they are stored band by band.

Within a block, the non-zeros of one row form a *run*. The runs are sorted, longest first, so that
the CPU's branch predictor can tell where each ends. Every 16 runs form a *slice*. Its runs are
padded with zeros to the same length and interleaved: the first value of each, then the second of
each, and so on. That way they can fill the lanes of a SIMD vector even for a single token.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

BLOCK_ROWS, BLOCK_COLUMNS, SLICE_ROWS = 256, 96, 16  # as in kernel.c


class Packed(NamedTuple):
    """A matrix in the packed layout. Row and column indices are relative to their block.

    Attributes:
        values: The non-zeros and the padding, slice by slice.
        columns: The column of each value, as a byte.
        runs: The row and the length of each run, as bytes of shape `[blocks, BLOCK_ROWS, 2]`.
        starts: The index of each block's first value.
    """

    values: Tensor
    columns: Tensor
    runs: Tensor
    starts: Tensor


def grid(outputs: int, inputs: int) -> tuple[int, int]:
    """Return how many blocks a matrix of this shape has, down and across."""
    return -(-outputs // BLOCK_ROWS), -(-inputs // BLOCK_COLUMNS)


def _is_stored(runs: Tensor) -> Tensor:
    """Return flags of shape `[slices, BLOCK_COLUMNS]` for the places in a run that are stored.

    A slice stores as many places as its first run has, since that is its longest.
    """
    steps = torch.arange(BLOCK_COLUMNS, device=runs.device)
    return steps < runs[:, ::SLICE_ROWS, 1].reshape(-1, 1)


def pack(matrix: Tensor) -> Packed:
    """Convert a dense `[outputs, inputs]` matrix to the packed layout."""
    down, across = grid(*matrix.shape)
    missing = across * BLOCK_COLUMNS - matrix.shape[1], down * BLOCK_ROWS - len(matrix)
    padded = F.pad(matrix.detach(), (0, missing[0], 0, missing[1]))
    blocks = padded.reshape(down, BLOCK_ROWS, across, BLOCK_COLUMNS).transpose(1, 2).flatten(0, 1)
    lengths, rows = blocks.count_nonzero(2).sort(dim=1, descending=True, stable=True)
    runs, blocks = torch.stack([rows, lengths], 2).byte(), blocks.take_along_dim(rows[..., None], 1)

    # Move each row's non-zeros to its front. Its zeros go to a spare place at the end.
    is_kept = blocks != 0
    places = is_kept.cumsum(2).sub_(1).masked_fill_(~is_kept, BLOCK_COLUMNS)
    columns = torch.arange(BLOCK_COLUMNS, dtype=torch.uint8, device=matrix.device)

    def interleaved(source: Tensor) -> Tensor:
        moved = source.new_zeros(*lengths.shape, BLOCK_COLUMNS + 1).scatter_(2, places, source)
        return moved[..., :-1].reshape(-1, SLICE_ROWS, BLOCK_COLUMNS).mT[_is_stored(runs)].flatten()

    sizes = SLICE_ROWS * lengths[:, ::SLICE_ROWS].sum(1)
    starts = sizes.cumsum(0) - sizes
    return Packed(interleaved(blocks), interleaved(columns.expand_as(blocks)), runs, starts)


def unpack(packed: Packed, outputs: int, inputs: int) -> Tensor:
    """Rebuild the dense `[outputs, inputs]` matrix from the packed layout."""
    down, across = grid(outputs, inputs)
    slices = _is_stored(packed.runs).nonzero()[:, :1]
    block = slices // (BLOCK_ROWS // SLICE_ROWS)
    rows = block // across * BLOCK_ROWS + packed.runs[..., 0].reshape(-1, SLICE_ROWS)[slices[:, 0]]
    columns = block % across * BLOCK_COLUMNS + packed.columns.view(-1, SLICE_ROWS)
    matrix = packed.values.new_zeros(down * BLOCK_ROWS, inputs)
    # Accumulate, so that the padding (zeros in a block's first column) can't overwrite a weight.
    matrix.index_put_((rows.flatten(), columns.flatten()), packed.values, accumulate=True)
    return matrix[:outputs].clone()
