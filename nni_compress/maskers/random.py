"""Random pruning: the baseline that a criterion has to beat."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from nni_compress.maskers.base import StructuredWeightMasker, WeightMasker, seed_for
from nni_compress.maskers.registry import register_masker
from nni_compress.maskers.wrapper import Wrapper


def _draw(shape: Sequence[int], seed: int, wrapper: Wrapper) -> Tensor:
    """Return uniform random scores. They are drawn on the CPU, to be the same for any device."""
    generator = torch.Generator().manual_seed(seed_for(seed, wrapper))
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")


@register_masker("random")
class RandomMasker(WeightMasker):
    """Cuts weights at random, using the pruner's `seed`."""

    def score(self, wrapper: Wrapper) -> Tensor:
        return _draw(wrapper.shape, self.pruner.seed, wrapper)


@register_masker("random_filter")
class RandomFilterMasker(StructuredWeightMasker):
    """Cuts filters at random, using the pruner's `seed`."""

    def score(self, wrapper: Wrapper) -> Tensor:
        return _draw(wrapper.shape[:1], self.pruner.seed, wrapper)
