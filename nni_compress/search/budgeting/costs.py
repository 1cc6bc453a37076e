"""Predicting a model's costs for any cuts of the search dimensions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import nn

from nni_compress.execution.tensors import TensorRef, index_tensors
from nni_compress.layers.adapter import weights_of
from nni_compress.layers.layout import Axis
from nni_compress.profiling.by_layer import LayerCosts
from nni_compress.search.methods.base import Counts, Floats

TIMED_SECONDS = 2.0
_TELLING = 0.2  # a layer that should have lost less of its time than this shows only noise
_SLOPES = 0.25, 1.25  # the limits of what a draft may say that a layer saves, over the prediction

Axes = Sequence[Sequence[tuple[TensorRef, Hashable, float]]]  # the `axes` of each dimension
_Losses = Mapping[Hashable, Floats]  # for each axis of a tensor, what each dimension takes of it


@dataclass(frozen=True)
class CostModel:
    """Predicts a cost, as a fraction of the dense model's, from each dimension's sparsity.

    It is a sum of terms, such as a tensor's size, each of which is a product of the lengths of some
    axes. The methods take the sparsities as the array `cut`.

    Attributes:
        weights: For each term, the fraction of the cost that removing all of it would save.
        losses: An array of shape `[terms, axes, dimensions]`. It holds the fraction of each axis
            of each term that would be removed if a search dimension were pruned completely.
        scale: The cost with nothing cut. It is below 1 if the model is quantised.
        layers: For MACs and latency, the layer to which each term belongs.
    """

    weights: Floats
    losses: Floats
    scale: float = 1.0
    layers: Sequence[str] = ()

    @cached_property
    def _entries(self) -> tuple[Counts, Counts, Floats]:
        """The few losses that aren't zero, each with its term's axis and its dimension."""
        terms, axes_of_term, count = self.losses.shape
        flat = self.losses.reshape(terms * axes_of_term, count)
        axes, dimensions = flat.nonzero()
        return axes, dimensions, flat[axes, dimensions]

    def _kept(self, cut: Floats) -> Floats:
        (axes, dimensions, losses), shape = self._entries, self.losses.shape[:2]
        lost = np.bincount(axes, losses * cut[dimensions], shape[0] * shape[1])
        return np.asarray(1 - lost.reshape(shape))

    def sizes(self, cut: Floats) -> Floats:
        """Return the fraction of each term that remains."""
        return np.asarray(self._kept(cut).prod(1))

    def bundled(self, members: Floats) -> CostModel:
        """Return the model for bundles of dimensions, given as rows of zeros and ones."""
        return replace(self, losses=self.losses @ members.T)

    def share(self, cut: Floats) -> float:
        return self.scale * float(1 - self.weights @ (1 - self.sizes(cut)))

    def savings(self, cut: Floats) -> Floats:
        """Return the negative gradient of the cost with respect to each dimension's sparsity."""
        kept, (axes, dimensions, losses) = np.maximum(self._kept(cut), 1e-9), self._entries
        slopes = ((self.scale * self.weights * kept.prod(1))[:, None] / kept).ravel()
        return np.asarray(np.bincount(dimensions, slopes[axes] * losses, len(cut)), float)

    def through(self, cut: Floats, saved: Callable[[str], float | None]) -> CostModel:
        """Return the model in which each layer saves what it did in a draft with these cuts.

        Args:
            saved: Gives that as a fraction of the uncut model's cost, or None if it is unknown.
        """
        layers, expected = np.array(self.layers), self.weights * (1 - self.sizes(cut))
        slopes = np.full(len(layers), np.nan)
        for name in dict.fromkeys(self.layers):
            own, measured = layers == name, saved(name)
            if measured is not None and expected[own].sum() > _TELLING * self.weights[own].sum():
                slopes[own] = np.clip(measured / expected[own].sum(), *_SLOPES)
        usual = 1 if np.isnan(slopes).all() else np.nanmedian(slopes)
        return replace(self, weights=self.weights * np.nan_to_num(slopes, nan=usual))


def by_size(dimensions: Axes, sizes: Mapping[str, float], total: float) -> CostModel:
    """Return the model of a cost to which each tensor adds its size."""
    losses = {name: own for name, own in _losses(dimensions).items() if name in sizes}
    weights = np.array([sizes[name] / total for name in losses])
    return CostModel(weights, _stacked(list(losses.values()), len(dimensions)))


def by_layer(dimensions: Axes, model: nn.Module, costs: LayerCosts) -> CostModel:
    """Return the model of MACs or of time.

    A layer's own cost goes with the sizes of its matrices, and what comes before it with the number
    of channels that it reads.
    """
    losses, tensors, total = _losses(dimensions), index_tensors(model), max(costs.total, 1e-30)
    terms: list[tuple[str, float, _Losses]] = []
    for name, own in costs.own.items():
        layer = model.get_submodule(name)
        matrices = [tensors[n] for n, each in layer.named_parameters(name) if each.ndim > 1]
        size = sum(ref.tensor.numel() for ref in matrices)
        terms += [(name, own * r.tensor.numel() / size, losses.get(r.name, {})) for r in matrices]
        if matrices and (layouts := weights_of(layer)):
            is_grouped = type(inputs := layouts[0].inputs) is Axis and inputs.groups > 1
            dim = 0 if is_grouped else inputs.dim
            axes = losses.get(matrices[0].name, {}).items()
            read = {k: v for k, v in axes if (k.dim == dim if isinstance(k, Axis) else k)}
            terms.append((name, costs.before[name], read))
    weights = np.array([cost / total for _, cost, _ in terms])
    stacked = _stacked([axes for _, _, axes in terms], len(dimensions))
    return CostModel(weights, stacked, layers=[name for name, _, _ in terms])


def _losses(dimensions: Axes) -> dict[str, dict[Hashable, Floats]]:
    axes: defaultdict[str, dict[Hashable, Floats]] = defaultdict(dict)
    for index, own in enumerate(dimensions):
        for ref, axis, share in own:
            axes[ref.name].setdefault(axis, np.zeros(len(dimensions)))[index] += share
    return axes


def _stacked(terms: Sequence[_Losses], dimensions: int) -> Floats:
    losses = np.zeros((len(terms), max([1, *map(len, terms)]), dimensions))
    for row, by_axis in zip(losses, terms, strict=True):
        for index, each in enumerate(by_axis.values()):
            row[index] = each
    return losses
