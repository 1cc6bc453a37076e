"""Running torch's two exporters to ONNX.

The one that is built on `torch.export` knows at which sizes its graph holds. The older one, which
traces, is still the only one that exports torchvision's detectors, and recurrent layers of any
length.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from nni_compress.execution.torch_private import guards_hold, without_onnx_log
from nni_compress.formats.branches import watching_values
from nni_compress.formats.onnx.integers import BLOCKS_OPSET
from nni_compress.formats.spec import ExportSpec, Flat, Sizes, Tensors
from nni_compress.formats.tracing import quiet

_MAX_LIMIT = 1 << 13  # a higher limit on a size comes from the range of an index, not from a branch


@dataclass
class Draft:
    """An exported graph that hasn't been checked yet.

    Attributes:
        program: A `torch.onnx.ONNXProgram`.
        doubts: For each axis, the sizes just outside those at which the graph is known to hold.
        branches: The lines of code that read a value, of which the graph has only one outcome.
        holds_at: Tells whether the exporter has proved that the code does the same at these sizes.
    """

    program: Any
    doubts: dict[str, list[int]] = field(default_factory=dict)
    branches: list[str] = field(default_factory=list)
    holds_at: Callable[[Sizes], bool] = lambda _: False


# Takes the spec, the inputs to export on, the names of the outputs, and the axes to leave free.
Exporter = Callable[[ExportSpec, Tensors, list[str], Container[str]], Draft]


def exporters_for(model: nn.Module) -> list[Exporter]:
    """Return the exporters in the order in which to try them."""
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    return [_trace, _capture] if is_recurrent else [_capture, _trace]


def _free_dims(spec: ExportSpec, name: str, free: Container[str]) -> dict[int, str]:
    return {dim: axis for (of, dim), axis in spec.dims.items() if of == name and axis in free}


def _capture(spec: ExportSpec, inputs: Tensors, outputs: list[str], free: Container[str]) -> Draft:
    auto = torch.export.Dim.AUTO
    shapes = tuple(dict.fromkeys(_free_dims(spec, name, free), auto) for name in inputs)
    with quiet():
        program: Any = torch.onnx.export(
            Flat(spec.model, spec.function, inputs),
            tuple(tensor.clone() for tensor in inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=(shapes,),
            dynamo=True,
            opset_version=BLOCKS_OPSET if spec.is_quantized else None,
            verbose=False,
        )
    graph = program.model.graph
    axes = {
        str(value.shape[dim]): axis
        for value in graph.inputs
        for dim, axis in _free_dims(spec, value.name, free).items()
        if not isinstance(value.shape[dim], int)
    }
    for value in [*graph.inputs, *(output for node in graph for output in node.outputs)]:
        if value.shape is not None and not value.shape.is_static():
            value.shape = type(value.shape)([axes.get(str(size), size) for size in value.shape])
    for node in graph.all_nodes():
        node.metadata_props.clear()  # they hold stack traces, with the paths of the user's machine
    draft = Draft(program, holds_at=partial(_holds_at, program.exported_program, spec))
    for symbol, limits in program.exported_program.range_constraints.items():
        beyond = [limits.lower - 1, limits.upper + 1]
        if str(symbol) in axes:
            draft.doubts[axes[str(symbol)]] = [int(n) for n in beyond if 0 < n <= _MAX_LIMIT]
    return draft


def _holds_at(program: torch.export.ExportedProgram, spec: ExportSpec, sizes: Sizes) -> bool:
    with suppress(Exception):  # the model's own code makes these inputs, and may refuse the sizes
        return guards_hold(program, [each.shape for each in spec.inputs_at(sizes).values()])
    return False


def _trace(spec: ExportSpec, inputs: Tensors, outputs: list[str], free: Container[str]) -> Draft:
    import onnx_ir

    branches: dict[str, None] = {}

    def watched(tensors: Tensors) -> Tensors:
        with watching_values(tensors.values(), branches):
            return spec.function(tensors)

    with quiet(), without_onnx_log(), TemporaryDirectory() as folder:
        torch.onnx.export(
            Flat(spec.model, watched, inputs),
            tuple(tensor.clone() for tensor in inputs.values()),
            file := str(Path(folder, "model.onnx")),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes={name: _free_dims(spec, name, free) for name in inputs},
            dynamo=False,
        )
        model = onnx_ir.external_data.load_to_model(onnx_ir.load(file))
    return Draft(torch.onnx.ONNXProgram(model, None), branches=list(branches))
