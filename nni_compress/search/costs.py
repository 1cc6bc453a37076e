"""What a model costs: measured, and predicted for any setting of the dimensions."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from nni_compress.execution.batches import device_of, fresh_example, run_example
from nni_compress.execution.modes import evaluating, unfused_attention
from nni_compress.execution.tensors import TensorRef, join
from nni_compress.layers.adapter import (
    kind_of,
)
from nni_compress.layers.layout import Kind
from nni_compress.profiling.profile import count_macs, counting_macs
from nni_compress.profiling.timing import clock, latencies_ms
from nni_compress.search.dimensions import Floats, SearchSpace

_TIMED_SECONDS = 2.0


class CostMeter:
    """Measures models as shares of the dense one."""

    def __init__(self, dense: nn.Module, dummy_input: Any) -> None:
        self._dense, self._input = dense, dummy_input
        self._totals: dict[str, int] = {}

    def share(self, model: nn.Module, kind: str) -> float:
        if kind == "latency":
            before, after = latencies_ms([self._dense, model], self._input, _TIMED_SECONDS)
            return after / before
        if kind not in self._totals:
            self._totals[kind] = self.by_module(self._dense, kind).total()
        return self.by_module(model, kind).total() / max(1, self._totals[kind])

    def by_module(self, model: nn.Module, kind: str) -> Counter[str]:
        """The count in each module. For latency, MACs stand in."""
        if kind in ("macs", "latency"):
            return count_macs(model, self._input)
        counts: Counter[str] = Counter()
        for name, parameter in model.named_parameters():
            count = parameter.numel() if kind == "params" else int(parameter.count_nonzero())
            counts[name.rpartition(".")[0]] += count
        return counts


@dataclass(frozen=True)
class CostModel:
    """Predicts a cost, as a share of the dense model's, from the share cut in each dimension.

    Each tensor adds to the cost in proportion to its size, which is a product over its axes.

    Attributes:
        weights: For each tensor, the share of the cost that removing all of it would save.
        losses: `[tensors, axes, dimensions]`: the share of each axis of each tensor that would
            go if a search dimension were cut completely.
    """

    weights: Floats
    losses: Floats

    def sizes(self, cut: Floats) -> Floats:
        return np.asarray((1 - self.losses @ cut).prod(1))

    def share(self, cut: Floats) -> float:
        return float(1 - self.weights @ (1 - self.sizes(cut)))

    def savings(self, cut: Floats) -> Floats:
        """How fast the cost falls with each dimension."""
        kept = np.maximum(1 - self.losses @ cut, 1e-9)
        pull = (self.weights * kept.prod(1))[:, None] / kept
        return np.asarray(pull.ravel() @ self.losses.reshape(pull.size, -1))


def cost_model(
    kind: str, space: SearchSpace, dense: nn.Module, draft: nn.Module, dummy_input: Any
) -> CostModel:
    """Fit the model of one kind of cost.

    Args:
        draft: A shrunk copy with about half of each dimension cut. For MACs and latency, a straight
            line through it and the dense model gives each layer's cost.
    """
    axes: defaultdict[TensorRef, dict[Any, Floats]] = defaultdict(dict)
    for index, dimension in enumerate(space.free):
        for ref, axis, share in dimension.axes():
            axes[ref].setdefault(axis, np.zeros(len(space.free)))[index] += share
    refs = [ref for ref in axes if isinstance(ref.tensor, nn.Parameter)]
    losses = np.zeros((len(refs), max(map(len, axes.values()), default=1), len(space.free)))
    for row, ref in zip(losses, refs, strict=True):
        row[: len(axes[ref])] = list(axes[ref].values())

    if kind in ("params", "nonzeros"):
        total = CostMeter(dense, dummy_input).by_module(dense, kind).total()
        return CostModel(np.array([ref.tensor.numel() / total for ref in refs]), losses)

    spent = _macs_by_layer if kind == "macs" else _seconds_by_layer
    before, after = spent([dense, draft], dummy_input)
    weights: defaultdict[TensorRef, float] = defaultdict(float)
    for name in before.keys() & after.keys() - {None}:
        owned = _matrices(dense, str(name))
        gone = sum(_size(dense, each) - _size(draft, each) for each in owned)
        per_weight = max(0.0, before[name] - after[name]) / gone if gone else 0
        if kind == "latency":  # noise mustn't make a layer look as if cutting it saved nothing
            per_weight = max(per_weight, before[name] / sum(_size(dense, n) for n in owned) / 4)
        for each in owned:
            weights[space.tensors[each]] += per_weight * _size(dense, each)
    return CostModel(np.array([weights[ref] / sum(before.values()) for ref in refs]), losses)


def _size(model: nn.Module, name: str) -> int:
    return model.get_parameter(name).numel()


def _matrices(model: nn.Module, name: str) -> list[str]:
    """The weights of a layer that multiplies, with those of its own projections."""
    module = model.get_submodule(name)
    if kind_of(module) not in (Kind.FILTERS, Kind.RECURRENT):
        return []
    return [join(name, own) for own, parameter in module.named_parameters() if parameter.ndim > 1]


_Spent = Mapping[str | None, float]


def _by_layer(model: nn.Module, dummy_input: Any, reading: Callable[[], float]) -> _Spent:
    """Divide a run at the start of each layer, so that what follows a layer counts with it."""
    marks: list[tuple[str | None, float]] = []
    with ExitStack() as stack, evaluating(model), unfused_attention():
        for name, module in model.named_modules():
            if _matrices(model, name):
                mark = partial(lambda name, *_: marks.append((name, reading())), name)
                stack.enter_context(module.register_forward_pre_hook(mark))
        example = fresh_example(model, dummy_input)
        marks.append((None, reading()))
        run_example(model, example)
        ends = [*(start for _, start in marks[1:]), reading()]
    spent: defaultdict[str | None, float] = defaultdict(float)
    for (layer, start), end in zip(marks, ends, strict=True):
        spent[layer] += end - start
    return spent


def _macs_by_layer(models: Sequence[nn.Module], dummy_input: Any) -> list[_Spent]:
    with counting_macs(*models) as macs:
        return [_by_layer(model, dummy_input, macs) for model in models]


def _seconds_by_layer(models: Sequence[nn.Module], dummy_input: Any) -> list[_Spent]:
    reading, end = partial(clock, device_of(models[0])), time.perf_counter() + _TIMED_SECONDS
    rounds: list[list[_Spent]] = []
    while len(rounds) < 7 or time.perf_counter() < end:
        rounds.append([_by_layer(model, dummy_input, reading) for model in models])
    return [
        {name: float(np.median([run[name] for run in runs])) for name in runs[0]}
        for runs in zip(*rounds[2:], strict=True)
    ]
