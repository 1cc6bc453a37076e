"""Sparse linear layers as custom torch operators, which `torch.compile` doesn't trace into.

Each takes `x` as `[..., inputs]`, or with `channels_first` as `[batch, inputs, positions]`.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from nni_compress.kernels.native import (
    as_operator,
    compiled_kernel,
    lanes,
    thread_pool,
    threads_for,
)
from nni_compress.kernels.sparse import packing

# The multiply-adds that justify another thread. For fewer, waking it costs more than it saves.
_WORK_FOR_A_THREAD = 1 << 16

KERNEL = compiled_kernel("sparse")


def _empty_output(x: Tensor, outputs: int, channels_first: bool) -> Tensor:
    return x.new_empty(
        (len(x), outputs, x.shape[2]) if channels_first else (*x.shape[:-1], outputs)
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
    inputs = x.shape[1 if channels_first else -1]
    down, across = packing.grid(outputs, inputs)
    # The kernel checks the indices, but it gets raw pointers, so dtypes and sizes are checked here.
    is_sound = (
        x.dtype == values.dtype == torch.float32
        and columns.dtype == runs.dtype == torch.uint8
        and starts.dtype == torch.int64
        and values.numel() == columns.numel()
        and starts.numel() == down * across
        and runs.numel() == down * across * packing.BLOCK_ROWS * 2
        and (bias is None or (bias.dtype == torch.float32 and bias.numel() == outputs))
        and (x.ndim == 3 or not channels_first)
        and inputs > 0
    )
    if not is_sound or KERNEL is None:
        raise ValueError("the sparse weight's tensors don't fit each other, or the input")
    y, count = _empty_output(x, outputs, channels_first), values.numel()
    batches, tokens = (len(x), x.shape[2]) if channels_first else (1, x.numel() // inputs)
    held = [t if t is None else t.contiguous() for t in (x, y, bias, values, columns, runs, starts)]
    threads = threads_for(batches * tokens * count // _WORK_FOR_A_THREAD)
    KERNEL.multiply(
        *[0 if tensor is None else tensor.data_ptr() for tensor in held],
        *(count, batches, tokens, inputs, outputs, channels_first),
        *(threads, lanes(), thread_pool()),
    )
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
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that CSR support is in beta
        shape = outputs, len(rows)
        matrix = torch.sparse_csr_tensor(starts, columns, values, shape, check_invariants=True)
    product = matrix @ rows.contiguous().view(len(rows), -1)
    product = product if bias is None else product.add_(bias[:, None])
    y = _empty_output(x, outputs, channels_first)
    return y.copy_(product.view(outputs, *rows.shape[1:]).movedim(0, 1 if channels_first else -1))


def _shape_only(x: Tensor, *others: Any) -> Tensor:
    """Return an empty output of the right shape: the meta implementation of both operators."""
    return _empty_output(x, *others[-2:])


packed_linear = as_operator(_packed_linear, _shape_only)
csr_linear = as_operator(_csr_linear, _shape_only)
