"""Counting the bytes of a file that hasn't been made yet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from torch import Size, nn

from nni_compress.execution.tensors import index_tensors
from nni_compress.layers.layout import Axis
from nni_compress.search.methods.base import Cuts, Method, Stored

_ENTRY = 300  # at least the bytes that describe one tensor in a file's header


def stored_sizes(model: nn.Module, methods: Sequence[Method], cuts: Cuts) -> dict[str, Stored]:
    """Return what each tensor that is left would take in the file of `save`, by its name."""
    lost = defaultdict[tuple[str, int], float](float)
    zeros, gone = defaultdict[str, float](float), set[str]()
    for dimension, cut in cuts.items():
        saved = float(dimension.shares(np.array(cut)))
        for ref, axis, share in dimension.axes():
            if isinstance(axis, Axis):
                lost[ref.name, axis.dim] += share * saved
            elif axis is None:
                zeros[ref.name] = saved
            elif cut == dimension.size:
                gone.add(ref.name)
    sizes = {}
    for ref in dict.fromkeys(index_tensors(model).values()):
        if (name := ref.name) not in gone:
            shape = Size(round(n * (1 - lost[name, i])) for i, n in enumerate(ref.tensor.shape))
            own = next(filter(None, (each.stored(name, shape, cuts) for each in methods)), None)
            certain, possible = own or Stored(shape.numel() * ref.tensor.itemsize, 0)
            sizes[name] = Stored(round(certain * (1 - zeros[name])), possible + _ENTRY)
    return sizes
