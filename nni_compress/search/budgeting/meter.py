"""Measuring a model's costs, as shares of the dense model's."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from torch import nn

from nni_compress.formats.quantized import placeholder
from nni_compress.formats.save import dense_size
from nni_compress.profiling.by_layer import LayerCosts
from nni_compress.profiling.macs import count_macs
from nni_compress.profiling.profile import count_nonzeros, each_parameter
from nni_compress.quantized.swapping import with_floats
from nni_compress.runtimes.base import Timer, find_runtime
from nni_compress.search.budgeting import costs

_RETIMINGS = 6


class CostMeter:
    """Measures models beside one dense model.

    Args:
        runtime: Where latency is measured.
    """

    def __init__(self, dense: nn.Module, dummy_input: Any, runtime: str = "torch") -> None:
        self._dense, self._input, self._runtime = dense, dummy_input, find_runtime(runtime)
        self._totals: dict[str, int] = {}
        self._latest: tuple[nn.Module, Timer] | None = None

    def share(self, model: nn.Module, kind: str, limit: float = math.inf) -> float:
        """A latency above the `limit` is timed some more, since a busy moment may be to blame."""
        if kind == "latency":
            ratios = (after / before for before, after in self._latencies(model))
            if (first := next(ratios)) <= limit:
                return first
            return statistics.median([first, *itertools.islice(ratios, _RETIMINGS)])
        return self._total(model, kind) / self.dense_total(kind)

    def dense_total(self, kind: str) -> int:
        if kind not in self._totals:
            self._totals[kind] = max(1, self._total(self._dense, kind))
        return self._totals[kind]

    def by_layer(self, model: nn.Module) -> LayerCosts:
        """Return the time of each layer in the runtime."""
        return self._runtime.layer_times(
            model, self._input, self._timer(model), costs.TIMED_SECONDS / 2
        )

    def _total(self, model: nn.Module, kind: str) -> int:
        if kind != "bytes":
            return self.by_module(model, kind).total()
        return dense_size(model) if model is self._dense else self._runtime.file_size(model)

    def by_module(self, model: nn.Module, kind: str) -> Counter[str]:
        """Return the cost of each module, by name. For latency, MACs are used as a proxy."""
        if kind in ("macs", "latency"):
            return count_macs(with_floats(model, placeholder), self._input)
        counts: Counter[str] = Counter()
        for name, value in each_parameter(model):
            size = value.nbytes if kind == "bytes" else value.numel()
            count = count_nonzeros(value) if kind == "nonzeros" else size
            counts[name.rpartition(".")[0]] += count
        return counts

    def _latencies(self, model: nn.Module) -> Iterator[list[float]]:
        """Yield the times of the dense model and of this one, measured afresh each time."""
        return iter(self._timer(model), None)

    def forget_timers(self) -> None:
        """Free the runtime's copies of the models."""
        self._latest = None
        vars(self).pop("_timing", None)

    def _timer(self, model: nn.Module) -> Timer:
        """The latest is kept, since making one takes an export."""
        if self._latest is None or self._latest[0] is not model:
            self._latest = model, self._timing(model)
        return self._latest[1]

    @cached_property
    def _timing(self) -> Callable[[nn.Module], Timer]:
        return self._runtime.timing(self._dense, self._input, costs.TIMED_SECONDS)
