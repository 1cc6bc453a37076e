"""Counting the non-zeros and the bytes of a model that hasn't been made yet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from torch import Size, nn

from nni_compress.execution.tensors import TensorRef, index_tensors
from nni_compress.formats.coding import coded_size
from nni_compress.layers.layout import Axis
from nni_compress.search.methods.base import Cuts, Method, Remainder, Stored
from nni_compress.search.methods.dimensions import WeightDimension, density_of

_ENTRY = 300  # at least the bytes that describe one tensor in a file's header


class Tally:
    """Counts from the shapes and the zeros that some cuts leave."""

    def __init__(self, model: nn.Module, methods: Sequence[Method]) -> None:
        self._methods = methods
        self._refs = list(dict.fromkeys(index_tensors(model).values()))

    def nonzeros(self, cuts: Cuts) -> dict[str, int]:
        """Return those of each parameter that is left, by its name."""
        return {
            ref.name: round(left.shape.numel() * left.density)
            for ref, left in self._left(cuts)
            if isinstance(ref.tensor, nn.Parameter)
        }

    def stored(self, cuts: Cuts) -> dict[str, Stored]:
        """Return what each tensor that is left would take in the file of `save`, by its name."""
        sizes = {}
        for ref, left in self._left(cuts):
            plain = Stored(coded_size(left.shape.numel(), ref.tensor.itemsize, left.density), 0)
            own = (each.stored(ref.name, left, cuts) for each in self._methods)
            certain, possible = next(filter(None, own), plain)
            sizes[ref.name] = Stored(certain, possible + _ENTRY * (certain > 0))
        return sizes

    @cached_property
    def _densities(self) -> dict[TensorRef, float]:
        return {ref: density_of(ref.tensor) for ref in self._refs}

    def _left(self, cuts: Cuts) -> Iterator[tuple[TensorRef, Remainder]]:
        lost = defaultdict[tuple[str, int], float](float)
        zeroed, refitted, gone = dict[str, WeightDimension](), set[str](), set[str]()
        for dimension, cut in cuts.items():
            if isinstance(dimension, WeightDimension):
                zeroed[dimension.wrappers[0].ref.name] = dimension
                continue
            refitted |= dimension.refitted()
            for ref, axis, share in dimension.axes():
                if isinstance(axis, Axis):
                    lost[ref.name, axis.dim] += share * float(dimension.shares(np.array(cut)))
                elif cut == dimension.size:
                    gone.add(ref.name)
        for ref in (each for each in self._refs if each.name not in gone):
            shape = Size(round(n * (1 - lost[ref.name, i])) for i, n in enumerate(ref.tensor.shape))
            if (weights := zeroed.get(ref.name)) is None:
                yield ref, Remainder(shape, 1 if ref.name in refitted else self._densities[ref])
            else:
                cut = cuts[weights]
                yield ref, Remainder(shape, 1 - cut / weights.size, weights.clustering(cut))
