"""ExecuTorch with XNNPACK, on phones and small boards."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from nni_compress.errors import ConfigError
from nni_compress.formats.executorch import export
from nni_compress.formats.executorch.integers import GROUP_MULTIPLE, expanded_weights
from nni_compress.formats.quantized import placeholder
from nni_compress.formats.spec import Tensors
from nni_compress.formats.tracing import ExportError
from nni_compress.layers.weight import LayerWeight
from nni_compress.number_formats.base import Format
from nni_compress.number_formats.int4 import Int4
from nni_compress.profiling.by_layer import LayerCosts, layer_runs, macs_by_layer
from nni_compress.quantized.swapping import with_floats
from nni_compress.rounders.grid import Constraint
from nni_compress.runtimes.base import Runtime, Timer
from nni_compress.runtimes.costs import XNNPACK
from nni_compress.runtimes.executorch_profile import profiled_layers
from nni_compress.runtimes.pair_limit import pair_limit
from nni_compress.runtimes.positive_scales import PositiveScales


class ExecuTorch(Runtime):
    name = "executorch"
    keeps_bytes = has_only_fast_groups = True
    costs = XNNPACK
    least_convolution_bits = 8
    check_installed = staticmethod(export.require_executorch)

    def takes_group(self, size: int) -> bool:
        return size % GROUP_MULTIPLE == 0

    def takes_bytes(self, format: Format) -> bool:
        return True

    def constraint(
        self, format: Format, layer: LayerWeight, *, rounds_input: bool
    ) -> Constraint | None:
        """XNNPACK has no limit on pairs, but the model is also run in torch."""
        if rounds_input and isinstance(format, Int4):
            return PositiveScales()
        return pair_limit(format, layer, rounds_input=rounds_input)

    def file_size(self, model: nn.Module, tokenizer: Any = None) -> int:
        floats = expanded_weights(model).values()
        return super().file_size(model) + sum(4 * each.numel() - each.nbytes for each in floats)

    def layer_times(
        self, model: nn.Module, dummy_input: Any, timer: Timer, seconds: float
    ) -> LayerCosts:
        assert isinstance(timer, _ExecuTorchTimer)
        times = profiled_layers(
            timer.program, timer.inputs, layer_runs(model, dummy_input), seconds
        )
        return times or macs_by_layer(with_floats(model, placeholder), dummy_input)

    def timing(
        self, dense: nn.Module, dummy_input: Any, seconds: float
    ) -> Callable[[nn.Module], Timer]:
        inputs = export.spec_of(dense, dummy_input).inputs_at({})
        dense_program = _lowered(dense, dummy_input)

        def timer(model: nn.Module) -> Timer:
            program = dense_program if model is dense else _lowered(model, dummy_input)
            return _ExecuTorchTimer(dense_program, program, inputs, seconds)

        return timer


@dataclass(frozen=True)
class _ExecuTorchTimer:
    dense: export.Program
    program: export.Program
    inputs: Tensors
    seconds: float

    def __call__(self) -> list[float]:
        programs = self.dense.contents, self.program.contents
        return export.run_programs(programs, self.inputs, self.seconds)[1]


def _lowered(model: nn.Module, dummy_input: Any) -> export.Program:
    try:
        return export.lower(export.spec_of(model, dummy_input))
    except ExportError as error:
        raise ConfigError(f'runtime="executorch" needs the model as a file, but {error}') from error
