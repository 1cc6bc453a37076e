"""Filter pruning via geometric median."""

from __future__ import annotations

import torch
from torch import Tensor

from nni_compress.execution.precision import at_least_float32
from nni_compress.maskers.base import StructuredWeightMasker
from nni_compress.maskers.registry import register_masker
from nni_compress.maskers.wrapper import Wrapper

_ROWS_AT_A_TIME = 256


def summed_distances(points: Tensor) -> Tensor:
    """Return, for each row, the sum of its Euclidean distances to all rows.

    Distances come from `|a - b|^2 = |a|^2 + |b|^2 - 2ab`, which is one matrix product. Centring
    first keeps that subtraction accurate, and symmetry halves the work.
    """
    points = points - points.mean(0)
    squares = points.square().sum(1)
    sums = torch.zeros_like(squares)
    for start in range(0, len(points), _ROWS_AT_A_TIME):
        stop = start + _ROWS_AT_A_TIME
        block = squares[start:stop, None] + squares[start:]
        block.addmm_(points[start:stop], points[start:].T, alpha=-2).clamp_(min=0).sqrt_()
        block.diagonal().zero_()
        sums[start:stop] += block.sum(1)
        sums[stop:] += block[:, _ROWS_AT_A_TIME:].sum(0)
    return sums


@register_masker("fpgm")
class FPGMMasker(StructuredWeightMasker):
    """Cuts the filters nearest to all the others, as the most redundant (He et al., 2019).

    The score is `sum_j |F_i - F_j|` over the filters that are left.
    """

    def score(self, wrapper: Wrapper) -> Tensor:
        filters, kept = at_least_float32(wrapper.weight).flatten(1), wrapper.kept
        if kept is None:
            return summed_distances(filters)
        alive = kept.flatten(1).any(1)
        return filters.new_zeros(len(filters)).masked_scatter(
            alive, summed_distances(filters[alive])
        )
