"""Dividing a model's MACs, or its time, among its layers."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

from torch import Tensor, nn

from nni_compress.execution.batches import device_of, first_tensor, fresh_example, run_example
from nni_compress.execution.modes import evaluating, unfused_attention
from nni_compress.execution.watching import Hook, Intercepting, hooked
from nni_compress.formats.quantized import placeholder
from nni_compress.layers.adapter import kind_of, parse_call
from nni_compress.layers.layout import Kind
from nni_compress.profiling.macs import counting_macs
from nni_compress.profiling.timing import clock
from nni_compress.quantized.swapping import with_floats

_LEAST_ROUNDS = 7


@dataclass
class LayerCosts:
    """The costs of one run, by the names of the layers that have weight matrices or kernels.

    Attributes:
        before: Those of the operations since the previous layer, such as an activation or
            attention. They work on the channels that this layer then reads.
        rest: What comes after the last layer.
    """

    own: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    before: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    rest: float = 0

    @property
    def total(self) -> float:
        return sum(self.own.values()) + sum(self.before.values()) + self.rest

    def of(self, layer: str) -> float:
        return self.own.get(layer, 0) + self.before.get(layer, 0)

    def add(self, cost: float, layer: str | None = None) -> None:
        """Add the next operation, which may be a layer's own."""
        if layer is None:
            self.rest += cost
        else:
            self.own[layer] += cost
            self.before[layer] += self.rest
            self.rest = 0

    @classmethod
    def median_of(cls, runs: Iterable[LayerCosts]) -> LayerCosts:
        runs = list(runs)
        costs = cls(rest=median(each.rest for each in runs))
        for name in runs[0].own:
            costs.own[name] = median(each.own[name] for each in runs)
            costs.before[name] = median(each.before[name] for each in runs)
        return costs


class LayerRun(NamedTuple):
    """One use of a layer, with the numbers of elements that it takes and returns.

    Attributes:
        is_called: False if another module applied its weight, as Swin's attention does.
    """

    name: str
    inputs: int
    outputs: int
    is_called: bool


def weighted_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the layers that have filters, or are recurrent, whether they are quantised or not."""
    floats = with_floats(model, placeholder).named_modules()
    names = (name for name, each in floats if kind_of(each) in (Kind.FILTERS, Kind.RECURRENT))
    return {name: model.get_submodule(name) for name in names}


def macs_by_layer(model: nn.Module, dummy_input: Any) -> LayerCosts:
    with counting_macs(model) as macs:
        return _by_layer(model, dummy_input, macs, sees_functions=True)


def seconds_by_layer(model: nn.Module, dummy_input: Any, seconds: float) -> LayerCosts:
    """Return the median times in eager torch, after two runs to warm up."""
    # Watching every function takes time, so that is done only for a model that needs it.
    sees_functions = not all(run.is_called for run in layer_runs(model, dummy_input))
    read_counter, end = partial(clock, device_of(model)), time.perf_counter() + seconds
    runs: list[LayerCosts] = []
    while len(runs) < _LEAST_ROUNDS or time.perf_counter() < end:
        runs.append(_by_layer(model, dummy_input, read_counter, sees_functions=sees_functions))
    return LayerCosts.median_of(runs[2:])


def layer_runs(model: nn.Module, dummy_input: Any) -> list[LayerRun]:
    runs = []

    def note(name: str, x: Tensor | None, y: Tensor | None, is_called: bool) -> None:
        inputs, outputs = (1 if each is None else each.numel() for each in (x, y))
        runs.append(LayerRun(name, inputs, outputs, is_called))

    with _watching(model, lambda: None, note, sees_functions=True):
        run_example(model, fresh_example(model, dummy_input))
    return runs


@contextmanager
def _watching(
    model: nn.Module, before: Callable[[], None], after: Hook, *, sees_functions: bool
) -> Iterator[None]:
    """Call `before()` and `after(name, input, output, is_called)` around each use of a layer."""
    layers, running = weighted_layers(model), list[str]()
    owners = {id(each.weight): name for name, each in layers.items() if hasattr(each, "weight")}

    def enter(name: str, *_: Any) -> None:
        running.append(name)
        before()

    def leave(name: str, args: Any, kwargs: Any, output: Any) -> None:
        after(running.pop(), first_tensor(args, kwargs), first_tensor((output,), {}), True)

    def on_call(func: Any, args: Any, kwargs: Any) -> Any:
        call = None if running else parse_call(getattr(func, "__name__", ""), args, kwargs)
        if call is None or id(call.weight) not in owners:
            return func(*args, **kwargs)
        before()
        output = func(*args, **kwargs)
        after(owners[id(call.weight)], call.input.tensor, output, False)
        return output

    functions = Intercepting(on_call) if sees_functions else nullcontext()
    with evaluating(model), unfused_attention(), hooked(layers, enter, leave), functions:
        yield


def _by_layer(
    model: nn.Module, dummy_input: Any, read_counter: Callable[[], float], *, sees_functions: bool
) -> LayerCosts:
    """Run the model once, and see how far a counter rises in each layer and between them."""
    marks: list[tuple[str | None, float]] = []

    def mark(layer: str | None = None, *_: Any) -> None:
        marks.append((layer, read_counter()))

    with _watching(model, mark, mark, sees_functions=sees_functions):
        example = fresh_example(model, dummy_input)
        mark()
        run_example(model, example)
        mark()
    costs = LayerCosts()
    for (_, earlier), (layer, later) in pairwise(marks):
        costs.add(later - earlier, layer)
    return costs
