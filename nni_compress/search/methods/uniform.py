"""Searching only the shapes that a transformers model's own config can express.

A config has one feed-forward width and one number of heads for all its layers. So the dimensions
that one such size controls are bundled, and all lose equally many units.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from torch import nn

from nni_compress.errors import ConfigError
from nni_compress.execution.tensors import TensorRef, join
from nni_compress.layers.config_sizes import ConfigSize, ConfigSizes
from nni_compress.layers.layout import Axis
from nni_compress.layers.pretrained import pretrained_parts
from nni_compress.search.methods.base import Bundle, Counts, SearchDimension
from nni_compress.search.methods.space import SearchSpace

_MAX_BUILDS = 64  # a size with more values than this is a width, and any width is valid

_Axes = set[tuple[TensorRef, int]]


def require_config(model: nn.Module) -> None:
    if not pretrained_parts(model):
        raise ConfigError(
            f"uniform=True keeps to what a config of transformers can express, and a "
            f"{type(model).__name__} has none; leave it out",
            path=("uniform",),
        )


def uniform_bundles(
    model: nn.Module, space: SearchSpace, reloads: Callable[[Bundle], bool]
) -> list[Bundle]:
    """Bundle the dimensions that each size of a config controls, and pin all the others.

    Args:
        reloads: Tells whether the config really follows when only this bundle is cut.
    """
    bundles = [bundle for bundle in _bundles(model, space) if len(bundle.choices(1, 1)) > 1]
    bundles = list(filter(reloads, bundles))
    bundled = {dimension for bundle in bundles for dimension in bundle.dimensions}
    for dimension in [each for each in space.free if each not in bundled]:
        space.pin(dimension, "the config can't express another size for it (uniform=True)")
    return bundles


def _bundles(model: nn.Module, space: SearchSpace) -> Iterator[Bundle]:
    axes: dict[SearchDimension, _Axes] = {
        dimension: {(ref, axis.dim) for ref, axis, _ in dimension.axes() if isinstance(axis, Axis)}
        for dimension in space.free
    }
    for name, part in pretrained_parts(model).items():
        sizes = ConfigSizes(part)
        for size in sizes.sizes:
            controlled = {(space.tensors[join(name, tensor)], dim) for tensor, dim in size.slopes}
            members = [dimension for dimension, own in axes.items() if own <= controlled]
            covered = {axis for dimension in members for axis in axes[dimension]}
            if covered == controlled and len({dimension.size for dimension in members}) == 1:
                yield Bundle(members, _valid_cuts(sizes, size, members[0].size))


def _valid_cuts(sizes: ConfigSizes, size: ConfigSize, units: int) -> Counts:
    counts = [count for count in range(1, size.count + 1) if count * units % size.count == 0]
    if len(counts) <= _MAX_BUILDS:
        counts = [count for count in counts if sizes.shapes_with(size.changes(count))]
    return np.array(sorted(units - count * units // size.count for count in counts))
