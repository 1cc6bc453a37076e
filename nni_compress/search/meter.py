"""Measuring a model's costs, as shares of the dense model's."""

from __future__ import annotations

import itertools
import math
import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from nni_compress.errors import ConfigError
from nni_compress.execution.batches import to_device
from nni_compress.formats.onnx.export import write_onnx
from nni_compress.formats.onnx.subject import named_inputs
from nni_compress.formats.onnx.verify import Session
from nni_compress.formats.quantized import placeholder
from nni_compress.formats.save import to_file
from nni_compress.kernels.integer.swapping import with_floats
from nni_compress.profiling.macs import count_macs
from nni_compress.profiling.profile import count_nonzeros, each_parameter
from nni_compress.profiling.timing import latencies_ms, median_seconds
from nni_compress.search import costs

_CPU = torch.device("cpu")
_SECOND_OPINIONS = 6


class CostMeter:
    """Measures models beside one dense model.

    Args:
        runtime: Where latency is measured.
    """

    def __init__(self, dense: nn.Module, dummy_input: Any, runtime: str = "torch") -> None:
        self._dense, self._input, self._runtime = dense, dummy_input, runtime
        self._totals: dict[str, int] = {}

    def share(self, model: nn.Module, kind: str, limit: float = math.inf) -> float:
        """A latency above the `limit` is timed some more, since a busy moment may be to blame."""
        if kind == "latency":
            ratios = (after / before for before, after in self._latencies(model))
            if (first := next(ratios)) <= limit:
                return first
            return statistics.median([first, *itertools.islice(ratios, _SECOND_OPINIONS)])
        if kind not in self._totals:
            self._totals[kind] = self._total(self._dense, kind)
        return self._total(model, kind) / max(1, self._totals[kind])

    def _total(self, model: nn.Module, kind: str) -> int:
        return to_file(model).size() if kind == "bytes" else self.by_module(model, kind).total()

    def by_module(self, model: nn.Module, kind: str) -> Counter[str]:
        """Return the cost of each module, by name. For latency, MACs are used as a proxy."""
        if kind in ("macs", "latency"):
            return count_macs(with_floats(model, placeholder), self._input)
        counts: Counter[str] = Counter()
        for name, value in each_parameter(model):
            count = count_nonzeros(value) if kind == "nonzeros" else costs.size_of(value, kind)
            counts[name.rpartition(".")[0]] += count
        return counts

    def _latencies(self, model: nn.Module) -> Iterator[list[float]]:
        """Yield the times of the dense model and of this one, measured afresh each time."""
        calls = [] if self._runtime == "torch" else [self._dense_in_onnx, self._in_onnx(model)]
        while True:
            if calls:
                yield median_seconds(calls, costs.TIMED_SECONDS, _CPU)
            else:
                yield latencies_ms([self._dense, model], self._input, costs.TIMED_SECONDS)

    @cached_property
    def _dense_in_onnx(self) -> Callable[[], object]:
        return self._in_onnx(self._dense)

    def _in_onnx(self, model: nn.Module) -> Callable[[], object]:
        with TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                # A draft's outputs may be little but noise, on which no two runtimes agree.
                file = Path(folder, "model.onnx")
                write_onnx(model, self._input, file, is_compared=model is self._dense)
            except RuntimeError as error:
                raise ConfigError(
                    f'runtime="onnxruntime" needs the model as ONNX, but {error}'
                ) from error
            return partial(Session(file, set()).run, named_inputs(to_device(self._input, _CPU)))
