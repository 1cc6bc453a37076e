"""Working out the size attributes of users' own modules, such as `num_heads`, after a cut.

If the trace saw an attribute used as a size, its new value is certain. Other attributes are
recognised by their name and their value, and the check of the shrunk model catches a wrong guess.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray
from torch import nn

from nni_compress.execution.tensors import join
from nni_compress.graph.identities import Labels, labelled_axes
from nni_compress.graph.record import COUNTS_HEADS, Extent, Record
from nni_compress.layers.adapter import size_attributes
from nni_compress.layers.blocks import is_inside
from nni_compress.layers.pretrained import COUNTS_EXPERTS, config_of
from nni_compress.surgery.edits import SetConfig, Sizes

_IS_WIDTH = re.compile(r"dim|size|channels|chs|features|width|planes|hidden|inner|^c[h_\d]?$")
# In attention the width of all heads usually equals the model's. These names mean the former.
_IS_INNER = re.compile(r"all_head|inner|intermediate|attn_dim")


def used_sizes(model: nn.Module, record: Record, kept: NDArray[np.bool_]) -> dict[str, Sizes]:
    """Return the new value of each attribute that was used as a size, if all its uses agree."""
    sizes: dict[str, Sizes] = {}
    for (module, attribute), uses in record.sizes.items():
        left = {
            (size.position, extent.left(kept) if extent else int(size)) for size, extent in uses
        }
        by_position = dict(left)
        if len(by_position) == len(left):
            old = getattr(model.get_submodule(module), attribute)
            new = by_position.get(None) or [by_position.get(i, n) for i, n in enumerate(old)]
            sizes[join(module, attribute)] = new
    return sizes


def guessed_sizes(model: nn.Module, record: Record, kept: NDArray[np.bool_]) -> dict[str, int]:
    """Return new values for attributes that seem to hold a size of their module's layers."""
    sizes = {}
    for name, module in model.named_modules():
        if size_attributes(module):
            continue
        widths: dict[int, set[int]] = {}
        heads = head_counts(record.reshapes.get(name, []), kept)
        for extent in _extents(name, module, record):
            widths.setdefault(extent.size, set()).add(extent.left(kept))
        for attribute, value in vars(module).items():
            if type(value) is not int or (name, attribute) in record.sizes:
                continue
            if COUNTS_EXPERTS.search(attribute):
                inner = (
                    ids for n, ids in record.routed.items() if not name or is_inside(n, [name])
                )
                options = {int(kept[ids].sum()) for ids in inner if len(ids) == value}
            elif COUNTS_HEADS.search(attribute):
                options = heads.get(value, set()) - {value}
            elif _IS_WIDTH.search(attribute) and not attribute.startswith("_"):
                options = widths.get(value, set()) - (
                    {value} if _IS_INNER.search(attribute) else set()
                )
            else:
                continue
            if len(options) == 1:
                sizes[join(name, attribute)] = next(iter(options))
    return sizes


def guessed_configs(model: nn.Module, record: Record, kept: NDArray[np.bool_]) -> list[SetConfig]:
    """Return edits for the modules that read a number of heads from their config as they run."""
    edits = []
    for name, keys in record.config_sizes.items():
        config = config_of(model.get_submodule(name))
        heads = head_counts(record.reshapes.get(name, []), kept)
        for key in sorted(keys):
            old = getattr(config, key, 0)
            if len(options := heads.get(old, set()) - {old}) == 1:
                edits.append(SetConfig(name, key, options.pop()))
    return edits


def head_counts(reshapes: Iterable[Labels], kept: NDArray[np.bool_]) -> dict[int, set[int]]:
    """For channels that were split into heads, return what each axis's length has become."""
    counts: dict[int, set[int]] = {}
    for labels in reshapes:
        if len(axes := labelled_axes(labels)) > 1:
            for axis in axes:
                counts.setdefault(labels.shape[axis], set()).add(Extent(labels, axis).left(kept))
    return counts


def _extents(name: str, module: nn.Module, record: Record) -> Iterator[Extent]:
    """Yield the channel axes that a module reshapes, and those of its and its layers' tensors."""
    for labels in record.reshapes.get(name, []):
        yield from (Extent(labels, axis) for axis in labelled_axes(labels))
    for owner in (module, *module.children()):
        for tensor in (*owner.parameters(recurse=False), *owner.buffers(recurse=False)):
            for dim in range(tensor.ndim):
                if axis := record.axes.get((record.refs[id(tensor)], dim)):
                    yield Extent(axis.ids)
