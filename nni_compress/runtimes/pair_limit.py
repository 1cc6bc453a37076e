"""The limit on neighbouring weights that x86 CPUs without VNNI need."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nni_compress.layers.weight import LayerWeight
from nni_compress.number_formats.base import Format
from nni_compress.number_formats.int8 import Int8

_LIMIT = 128


@dataclass(frozen=True)
class PairLimit:
    """Such a CPU adds the products of two neighbouring weights with their bytes in 16 bits.

    If the two codes add up to at most 128, that can't overflow, so every CPU gives the exact sum.

    Attributes:
        shape: The weight's, as `[outputs, channels, *kernel]`.
    """

    shape: Sequence[int]

    def fit(self, format: Format, weight: Tensor, importance: Tensor | None) -> Tensor:
        sums = (_sums(weight, *pair) for pair in self._pairs(weight.device))
        return format.fit(torch.stack([each.abs().amax(1) for each in (weight, *sums)], 1))

    def enforced(self, codes: Tensor) -> Tensor:
        for first, second in self._pairs(codes.device):
            sums = _sums(codes, first, second)
            excess = sums - sums.clamp(-_LIMIT, _LIMIT)
            half = (excess / 2).trunc()
            codes = codes.index_add(1, first, -half).index_add_(1, second, half - excess)
        return codes

    def _pairs(self, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the columns of the first and of the second weights.

        Kernels read a patch with its channels last. If their number is odd, it depends on the
        kernel where a pair starts.
        """
        channels, inputs = self.shape[1], torch.Size(self.shape[1:]).numel()
        order = torch.arange(inputs, device=device).view(channels, -1).T.flatten()
        for start in range(min(1 + channels % 2, inputs - 1)):
            yield order[start:-1:2], order[start + 1 :: 2]


def _sums(matrix: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return matrix.index_select(1, first).add_(matrix.index_select(1, second))


def pair_limit(format: Format, layer: LayerWeight, *, rounds_input: bool) -> PairLimit | None:
    """Return the limit for a layer of a runtime that may run on x86, if its sums could overflow."""
    is_depthwise = layer.shape[1] == 1 and layer.groups > 1
    return (
        PairLimit(layer.shape) if rounds_input and format == Int8() and not is_depthwise else None
    )
