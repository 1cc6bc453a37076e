"""Letting NaN and infinity in a file's inputs show in its outputs, as they do in torch.

`QuantizeLinear` turns both into ordinary bytes, and a broken sample would get a plausible answer.
So we try in torch which outputs such a value ruins. The file adds to those the sum of the input
times zero, which is zero unless the input is broken.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from nni_compress.formats.spec import Tensors

Function = Callable[[Tensors], Tensors]


@torch.no_grad()
def passing_nan_on(function: Function, example: Tensors) -> Function:
    """Return a function that computes the same, but whose graph keeps NaN visible."""
    reach: dict[tuple[str, str], int] = {}  # by input and output, the dimensions that they share
    for name, tensor in example.items():
        if not (tensor.is_floating_point() and tensor.numel() and tensor.isfinite().all()):
            continue
        broken = {key: each.clone() for key, each in example.items()}
        broken[name][(0,) * tensor.ndim] = torch.nan
        try:
            outputs = function(broken)
        except Exception:  # the model refuses such an input, with whatever error it likes
            continue
        for path, output in outputs.items():
            if output.is_floating_point() and output.isnan().any():
                reach[name, path] = _shared_dims(tensor, output)

    def guarded(inputs: Tensors) -> Tensors:
        zeros = {key: _zero_or_nan(inputs[key[0]], dims) for key, dims in reach.items()}
        outputs = function(inputs)
        for (_, path), zero in zeros.items():
            spread = (..., *[None] * (outputs[path].ndim - zero.ndim))
            outputs[path] = outputs[path] + zero[spread]
        return outputs

    return guarded


def _shared_dims(given: Tensor, output: Tensor) -> int:
    """Return how many leading dimensions, such as the batch, keep the NaN at their index 0."""
    count, is_nan = 0, output.isnan()
    while (
        count < min(given.ndim - 1, output.ndim)
        and given.shape[count] == output.shape[count]
        and (count == 0 or given.shape[count] > 1)
        and not is_nan[1:].any()
    ):
        count, is_nan = count + 1, is_nan[0]
    return count


def _zero_or_nan(tensor: Tensor, dims: int) -> Tensor:
    total = tensor.sum(list(range(dims, tensor.ndim)))
    return total - total
