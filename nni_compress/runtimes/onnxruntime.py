"""onnxruntime on the CPU."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from nni_compress.errors import ConfigError
from nni_compress.execution.batches import to_device
from nni_compress.formats.onnx.axes import DynamicAxes
from nni_compress.formats.onnx.export import write_onnx
from nni_compress.formats.onnx.verify import Session, require_onnx
from nni_compress.formats.spec import named_inputs
from nni_compress.profiling.by_layer import LayerCosts, layer_runs
from nni_compress.profiling.timing import median_seconds
from nni_compress.runtimes.base import Runtime, Timer
from nni_compress.runtimes.onnx_profile import profiled_layers
from nni_compress.runtimes.pair_limit import pair_limit

_CPU = torch.device("cpu")


class OnnxRuntime(Runtime):
    name = "onnxruntime"
    static_is_faster = keeps_bytes = True
    constraint = staticmethod(pair_limit)

    def check_installed(self) -> None:
        require_onnx()

    def takes_group(self, size: int) -> bool:
        return super().takes_group(size) and size.bit_count() == 1

    def timing(
        self, dense: nn.Module, dummy_input: Any, seconds: float
    ) -> Callable[[nn.Module], Timer]:
        exported_dense = _Exported(dense, dummy_input, "auto", is_compared=True)

        def timer(model: nn.Module) -> Timer:
            if model is dense:
                return _OnnxTimer(exported_dense, exported_dense, seconds)
            # A draft's outputs may be little but noise, on which no two runtimes agree.
            exported = _Exported(model, dummy_input, exported_dense.axes, is_compared=False)
            return _OnnxTimer(exported_dense, exported, seconds)

        return timer

    def layer_times(
        self, model: nn.Module, dummy_input: Any, timer: Timer, seconds: float
    ) -> LayerCosts:
        assert isinstance(timer, _OnnxTimer)
        runs = layer_runs(model, dummy_input)
        return profiled_layers(timer.exported.file, timer.exported.inputs, runs, seconds)


class _Exported:
    """A model's file, with free axes as `export_onnx` gives it. Fixed ones would be faster."""

    def __init__(
        self, model: nn.Module, dummy_input: Any, axes: DynamicAxes, *, is_compared: bool
    ) -> None:
        self._folder = TemporaryDirectory()
        weakref.finalize(self, self._folder.cleanup)
        self.file = Path(self._folder.name, "model.onnx")
        try:
            with warnings.catch_warnings(action="ignore"):
                report = write_onnx(model, dummy_input, self.file, axes, is_compared=is_compared)
        except RuntimeError as error:
            raise ConfigError(
                f'runtime="onnxruntime" needs the model as ONNX, but {error}'
            ) from error
        self.axes = {
            name: {dim: size for dim, size in enumerate(shape) if isinstance(size, str)}
            for name, shape in report.inputs.items()
        }
        self.inputs = named_inputs(to_device(dummy_input, _CPU))
        self.run = partial(Session(self.file, set()).run, self.inputs)


@dataclass(frozen=True)
class _OnnxTimer:
    dense: _Exported
    exported: _Exported
    seconds: float

    def __call__(self) -> list[float]:
        return median_seconds([self.dense.run, self.exported.run], self.seconds, _CPU)
