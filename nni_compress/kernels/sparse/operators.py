"""Sparse linear layers as custom torch operators, which `torch.compile` doesn't trace into.

Each takes `x` as `[..., inputs]`, or with `channels_first` as `[batch, inputs, positions]`.
"""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nni_compress.kernels import native
from nni_compress.kernels.sparse import packing

# The products of a word and a token that justify another thread. For fewer, waking it costs more
# than it saves.
_WORK_FOR_A_THREAD = 1 << 16

KERNEL: Any = native.compiled_kernel("sparse")
INSTRUCTIONS = max(native.usable_sets(KERNEL), default=None)


class Scaling(NamedTuple):
    """What integer weights need besides. The tensors are contiguous, and their sizes checked."""

    scales: Tensor | None = None
    weight_sums: Tensor | None = None
    smoothing: Tensor | None = None
    input_range: Tensor | None = None


_FLOATS = Scaling()


def _output_shape(x: Tensor, outputs: int, channels_first: bool) -> tuple[int, ...]:
    return (len(x), outputs, x.shape[2]) if channels_first else (*x.shape[:-1], outputs)


def sparse_launch(
    x: Tensor,
    weight: packing.Packed,
    bias: Tensor | None,
    outputs: int,
    channels_first: bool = False,
    scaling: Scaling = _FLOATS,
) -> native.Launch:
    """Prepare the C kernel's product for inputs like `x`. With `scaling`, the words are quads."""
    (values, columns, runs, starts), inputs = weight, x.shape[1 if channels_first else -1]
    is_integer = scaling.scales is not None
    down, across = packing.grid(outputs, -(-inputs // 4) if is_integer else inputs)
    # The kernel checks the indices, but it gets raw pointers, so dtypes and sizes are checked here.
    is_sound = (
        x.dtype == torch.float32
        and values.dtype == (torch.int32 if is_integer else torch.float32)
        and columns.dtype == runs.dtype == torch.uint8
        and starts.dtype == torch.int64
        and values.numel() == columns.numel()
        and starts.numel() == down * across
        and runs.numel() == down * across * packing.BLOCK_ROWS * 2
        and (bias is None or (bias.dtype == torch.float32 and bias.numel() == outputs))
        and (not channels_first or (x.ndim == 3 and not is_integer))
        and inputs > 0
    )
    if not is_sound or KERNEL is None:
        raise ValueError("the sparse weight's tensors don't fit each other, or the input")
    batches, tokens = (len(x), x.shape[2]) if channels_first else (1, x.numel() // inputs)
    return native.Launch(
        KERNEL.multiply,
        INSTRUCTIONS,
        batches * tokens * values.numel() // _WORK_FOR_A_THREAD,
        (_output_shape(x, outputs, channels_first), torch.float32),
        [each if each is None else each.contiguous() for each in (*weight, bias, *scaling)],
        (values.numel(), batches, tokens, inputs, outputs, channels_first),
    )


def _packed_linear(
    x: Tensor,
    values: Tensor,
    columns: Tensor,
    runs: Tensor,
    starts: Tensor,
    bias: Tensor | None,
    outputs: int,
    channels_first: bool,
) -> Tensor:
    """Compute `x @ W.T + bias` with the C kernel, for a `W` given as the fields of a `Packed`."""
    weight = packing.Packed(values, columns, runs, starts)
    y = sparse_launch(x, weight, bias, outputs, channels_first)(x)
    assert y is not None  # floats aren't rounded
    return y


def _csr_linear(
    x: Tensor,
    values: Tensor,
    columns: Tensor,
    starts: Tensor,
    bias: Tensor | None,
    outputs: int,
    channels_first: bool,
) -> Tensor:
    """Compute `x @ W.T + bias` with torch's own product, for a `W` in CSR format.

    That product is fast only with the sparse matrix on the left, so `x` is transposed for it.
    """
    rows = x.movedim(1 if channels_first else -1, 0)
    with warnings.catch_warnings(action="ignore"):  # torch warns that CSR support is in beta
        shape = outputs, len(rows)
        matrix = torch.sparse_csr_tensor(starts, columns, values, shape, check_invariants=True)
    product = matrix @ rows.contiguous().view(len(rows), -1)
    product = product if bias is None else product.add_(bias[:, None])
    y = x.new_empty(_output_shape(x, outputs, channels_first))
    return y.copy_(product.view(outputs, *rows.shape[1:]).movedim(0, 1 if channels_first else -1))


def _shape_only(x: Tensor, *others: Any) -> Tensor:
    """Return an empty output of the right shape: the meta implementation of both operators."""
    return x.new_empty(_output_shape(x, *others[-2:]))


packed_linear = native.as_operator(_packed_linear, _shape_only)
csr_linear = native.as_operator(_csr_linear, _shape_only)
