"""The relative error of a model's outputs, in a form that no offset can hide.

Outputs often have a large part that is the same for every sample: a reranker's scores all lie near
-10, and a text encoder's embeddings all point the same way. That part says nothing about the input,
so errors are compared with what is left of the outputs without it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nni_compress.execution.batches import tensors_in
from nni_compress.execution.outputs import LOGITS
from nni_compress.execution.padding import without_padding

_ENOUGH = 8  # values, from which their mean is taken for an offset


def arguments_in(batch: Any) -> Mapping[str, Any]:
    """Return the batch's inputs by name. Token ids that are passed by position get their name."""
    first = batch[0] if isinstance(batch, tuple | list) and batch else batch
    if isinstance(first, Mapping):
        return first
    ids = next(tensors_in(first), None)
    return {} if ids is None or ids.is_floating_point() else {"input_ids": ids}


def as_rows(path: str, output: Tensor, arguments: Mapping[str, Any]) -> Tensor:
    """Return an output as `[samples, channels]`. Logits lose their mean, as in a softmax.

    Infinities, such as the logits of banned tokens, count as zeros.
    """
    output = output.float().movedim(1, -1) if output.ndim > 3 else output.float()
    rows = without_padding(output, arguments).nan_to_num(math.nan, 0, 0)
    rows = rows.flatten(0, -2) if rows.ndim > 1 else rows.reshape(-1, 1)
    return rows - rows.mean(1, keepdim=True) if path == LOGITS and rows.shape[1] > 1 else rows


class Spread:
    """The sum of the squares of some outputs, about the mean of each channel."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, int], Tensor] = {}  # each channel's count, sum and squares

    def add(self, path: str, rows: Tensor) -> None:
        if rows.numel():
            moments = torch.var_mean(rows.detach(), 0, correction=0)
            variance, mean = (each.cpu().double() for each in moments)
            means = torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
            key = path, rows.shape[1]
            self._sums[key] = self._sums.get(key, 0) + len(rows) * means

    def total(self) -> float:
        return sum(map(_about_the_mean, self._sums.values()))


def _about_the_mean(sums: Tensor) -> float:
    """A few samples give no mean for each channel, and a few values none at all."""
    for counts, totals, squares in (sums, sums.sum(1, keepdim=True)):
        if counts.max() >= _ENOUGH:
            return float((squares - totals.square() / counts).clamp(min=0).sum())
    return float(sums[2].sum())


class Distance:
    """Adds up, batch by batch, how far a model's outputs are from the dense model's."""

    def __init__(self) -> None:
        self._errors, self._spread = 0.0, Spread()

    def add(self, path: str, actual: Tensor, expected: Tensor) -> None:
        """Take in the rows of one output. If their number differs, nothing of it is right."""
        self._spread.add(path, expected)
        errors = actual - expected if actual.shape == expected.shape else expected
        self._errors += float(errors.square().sum(dtype=torch.float64))

    def relative_error(self) -> float:
        return math.sqrt(self._errors / max(self._spread.total(), 1e-30))
