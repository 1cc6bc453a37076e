"""Predicting a model's costs for any cuts of the search dimensions."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from nni_compress.execution.batches import device_of, fresh_example, run_example
from nni_compress.execution.modes import evaluating, unfused_attention
from nni_compress.execution.tensors import TensorRef, index_tensors, join
from nni_compress.execution.watching import hooked
from nni_compress.formats.quantized import placeholder
from nni_compress.layers.adapter import kind_of
from nni_compress.layers.layout import Kind
from nni_compress.profiling.macs import counting_macs
from nni_compress.profiling.profile import count_nonzeros, each_parameter
from nni_compress.profiling.timing import clock
from nni_compress.quantized.swapping import with_floats
from nni_compress.quantized.weight import QuantizedWeight
from nni_compress.search.methods.base import Floats

TIMED_SECONDS = 2.0


@dataclass(frozen=True)
class CostModel:
    """Predicts a cost, as a fraction of the dense model's, from each dimension's sparsity.

    Each tensor adds to the cost in proportion to its size, which is the product of the lengths of
    its axes. The methods take the sparsities as the array `cut`.

    Attributes:
        weights: For each tensor, the fraction of the cost that removing all of it would save.
        losses: An array of shape `[tensors, axes, dimensions]`. It holds the fraction of each axis
            of each tensor that would be removed if a search dimension were pruned completely.
        scale: The cost with nothing cut. It is below 1 if the model is quantised.
    """

    weights: Floats
    losses: Floats
    scale: float = 1.0

    def sizes(self, cut: Floats) -> Floats:
        """Return the fraction of each tensor that remains."""
        return np.asarray((1 - self.losses @ cut).prod(1))

    def bundled(self, members: Floats) -> CostModel:
        """Return the model for bundles of dimensions, given as rows of zeros and ones."""
        return CostModel(self.weights, self.losses @ members.T, self.scale)

    def share(self, cut: Floats) -> float:
        return self.scale * float(1 - self.weights @ (1 - self.sizes(cut)))

    def savings(self, cut: Floats) -> Floats:
        """Return the negative gradient of the cost with respect to each dimension's sparsity."""
        kept = np.maximum(1 - self.losses @ cut, 1e-9)
        axis_gradients = (self.scale * self.weights * kept.prod(1))[:, None] / kept
        return np.asarray(axis_gradients.ravel() @ self.losses.reshape(axis_gradients.size, -1))


def cost_model(
    kind: str,
    dimensions: Sequence[Sequence[tuple[TensorRef, Hashable, float]]],
    models: Sequence[nn.Module],
    dummy_input: Any,
) -> CostModel:
    """Fit a `CostModel` for one kind of cost.

    Args:
        dimensions: The `axes` of each search dimension.
        models: The whole model, and a shrunk copy that has lost about half of each width, both in
            the final precision. For MACs and latency, each layer's cost is taken to be linear in
            its number of weights, and the line is fitted through the two. For a layer that the copy
            has whole, it starts at 0.
    """
    dense, draft = (with_floats(model, placeholder) for model in models)
    axes: defaultdict[str, dict[Hashable, Floats]] = defaultdict(dict)
    for index, own in enumerate(dimensions):
        for ref, axis, share in own:
            if isinstance(ref.tensor, nn.Parameter):
                axes[ref.name].setdefault(axis, np.zeros(len(dimensions)))[index] += share
    losses = np.zeros((len(axes), max(map(len, axes.values()), default=1), len(dimensions)))
    for row, by_axis in zip(losses, axes.values(), strict=True):
        row[: len(by_axis)] = list(by_axis.values())

    if kind not in ("macs", "latency"):
        parameters = dict(each_parameter(models[0]))
        sizes = {name: size_of(value, kind) for name, value in parameters.items()}
        total = sum(
            map(count_nonzeros, parameters.values()) if kind == "nonzeros" else sizes.values()
        )
        return CostModel(np.array([sizes.get(name, 0) / total for name in axes]), losses)

    layers = [name for name, _ in dense.named_modules() if _matrices(dense, name)]
    if kind == "macs":
        before, after = _macs_by_layer([dense, draft], layers, dummy_input)
    else:
        before, after = _seconds_by_layer(models, layers, dummy_input)
    tensors, weights = index_tensors(dense), defaultdict[str, float](float)
    for name in before.keys() & after.keys() - {None}:
        owned = _matrices(dense, str(name))
        size = sum(_size(dense, each) for each in owned)
        removed = size - sum(_size(draft, each) for each in owned)
        saved = max(0.0, before[name] - after[name])
        per_weight = saved / removed if removed else before[name] / size
        if kind == "latency":
            # Timing noise must not make it look as if pruning a layer saved nothing.
            per_weight = max(per_weight, before[name] / size / 4)
        for each in owned:
            weights[tensors[each].name] += per_weight * _size(dense, each)
    return CostModel(np.array([weights[name] / sum(before.values()) for name in axes]), losses)


def size_of(value: Tensor | QuantizedWeight, kind: str) -> int:
    """Return a parameter's bytes if that is the kind of cost, and otherwise its elements."""
    return value.nbytes if kind == "bytes" else value.numel()


def _size(model: nn.Module, name: str) -> int:
    return model.get_parameter(name).numel()


def _matrices(model: nn.Module, name: str) -> list[str]:
    """Return the names of a layer's weight matrices or kernels, including its submodules'.

    The list is empty unless the layer has filters, as linear layers and convolutions do, or is
    recurrent.
    """
    module = model.get_submodule(name)
    if kind_of(module) not in (Kind.FILTERS, Kind.RECURRENT):
        return []
    return [join(name, own) for own, parameter in module.named_parameters() if parameter.ndim > 1]


_LayerCosts = Mapping[str | None, float]


def _by_layer(
    model: nn.Module, layers: Sequence[str], dummy_input: Any, read_counter: Callable[[], float]
) -> _LayerCosts:
    """Run the model once, and return how far a counter (of MACs or time) rises in each layer.

    A layer's interval lasts until the next layer with weight matrices starts, so it includes the
    operations in between, such as activations. The key None holds what precedes the first layer.
    """
    marks: list[tuple[str | None, float]] = []
    modules = {name: model.get_submodule(name) for name in layers}
    marking = hooked(modules, lambda name, *_: marks.append((name, read_counter())))
    with evaluating(model), unfused_attention(), marking:
        example = fresh_example(model, dummy_input)
        marks.append((None, read_counter()))
        run_example(model, example)
        ends = [*(start for _, start in marks[1:]), read_counter()]
    spent: defaultdict[str | None, float] = defaultdict(float)
    for (layer, start), end in zip(marks, ends, strict=True):
        spent[layer] += end - start
    return spent


def _macs_by_layer(
    models: Sequence[nn.Module], layers: Sequence[str], dummy_input: Any
) -> list[_LayerCosts]:
    with counting_macs(*models) as macs:
        return [_by_layer(model, layers, dummy_input, macs) for model in models]


def _seconds_by_layer(
    models: Sequence[nn.Module], layers: Sequence[str], dummy_input: Any
) -> list[_LayerCosts]:
    """Return each model's median time per layer, over interleaved runs after two to warm up."""
    read_counter, end = partial(clock, device_of(models[0])), time.perf_counter() + TIMED_SECONDS
    rounds: list[list[_LayerCosts]] = []
    while len(rounds) < 7 or time.perf_counter() < end:
        rounds.append([_by_layer(model, layers, dummy_input, read_counter) for model in models])
    return [
        {name: float(np.median([run[name] for run in runs])) for name in runs[0]}
        for runs in zip(*rounds[2:], strict=True)
    ]
