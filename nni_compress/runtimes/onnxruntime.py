"""onnxruntime on the CPU."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from nni_compress.errors import ConfigError
from nni_compress.execution.batches import to_device
from nni_compress.formats.onnx.export import write_onnx
from nni_compress.formats.onnx.verify import Session, require_onnx
from nni_compress.formats.spec import named_inputs
from nni_compress.profiling.timing import median_seconds
from nni_compress.runtimes.base import Runtime, Timer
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
        run_dense = _exported(dense, dummy_input, is_compared=True)

        def timer(model: nn.Module) -> Timer:
            # A draft's outputs may be little but noise, on which no two runtimes agree.
            run = _exported(model, dummy_input, is_compared=False)
            return partial(median_seconds, [run_dense, run], seconds, _CPU)

        return timer


def _exported(model: nn.Module, dummy_input: Any, *, is_compared: bool) -> Callable[[], object]:
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            write_onnx(
                model, dummy_input, file := Path(folder, "model.onnx"), is_compared=is_compared
            )
        except RuntimeError as error:
            raise ConfigError(
                f'runtime="onnxruntime" needs the model as ONNX, but {error}'
            ) from error
        return partial(Session(file, set()).run, named_inputs(to_device(dummy_input, _CPU)))
