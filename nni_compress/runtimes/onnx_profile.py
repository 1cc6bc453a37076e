"""The time of each of a model's layers in onnxruntime, from its profiler.

Its optimiser fuses and renames nodes. So a kernel that has a weight is matched to one of the next
few layers by the sizes of its input and its output.
"""

from __future__ import annotations

import json
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from nni_compress.formats.onnx.verify import require_onnx
from nni_compress.formats.spec import Tensors
from nni_compress.profiling.by_layer import LayerCosts, LayerRun

_PRODUCTS = ("Conv", "Gemm", "MatMul", "LSTM", "GRU", "RNN")
_SUFFIX = "_kernel_time"
_AHEAD = 8  # independent layers may run in another order
_MOST_MISMATCH = math.log(4)  # channels are padded to whole vectors
_RUNS = 5, 20


def profiled_layers(
    file: Path, inputs: Tensors, runs: Sequence[LayerRun], seconds: float
) -> LayerCosts:
    """Return the median times in microseconds. `runs` are the layers' calls in torch, in order."""
    import onnx

    runtime = require_onnx()
    with TemporaryDirectory() as folder:
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = torch.get_num_threads()
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        options.optimized_model_filepath = optimised = str(Path(folder, "optimised.onnx"))
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "optimised.data"
        )
        session = runtime.InferenceSession(file, options, ["CPUExecutionProvider"])
        feed = {each.name: inputs[each.name].numpy() for each in session.get_inputs()}
        count, end = 0, time.perf_counter() + seconds
        while count < _RUNS[0] or (count < _RUNS[1] and time.perf_counter() < end):
            session.run(None, feed)
            count += 1
        events = json.loads(Path(session.end_profiling()).read_bytes())
        graph = onnx.load(optimised, load_external_data=False).graph

    weights = {each.name for each in graph.initializer if len(each.dims) > 1}
    weighted = {
        node.name
        for node in graph.node
        if any(name in node.op_type for name in _PRODUCTS) and not weights.isdisjoint(node.input)
    }
    kernels = [each for each in events if each["name"].endswith(_SUFFIX)]
    each_run = len(kernels) // count
    passes = [kernels[start : start + each_run] for start in range(0, count * each_run, each_run)]
    return LayerCosts.median_of(_by_layer(each, weighted, runs) for each in passes[1:])


def _by_layer(
    kernels: Sequence[Mapping[str, Any]], weighted: set[str], runs: Sequence[LayerRun]
) -> LayerCosts:
    costs, waiting = LayerCosts(), list(runs)
    for kernel in kernels:
        layer = None
        if waiting and kernel["name"].removesuffix(_SUFFIX) in weighted:
            sizes = [
                _elements(kernel["args"][f"{side}_type_shape"]) for side in ("input", "output")
            ]
            gaps = [
                abs(math.log(sizes[0] / run.inputs)) + abs(math.log(sizes[1] / run.outputs))
                for run in waiting[:_AHEAD]
            ]
            if min(gaps) <= _MOST_MISMATCH:
                layer = waiting.pop(gaps.index(min(gaps))).name
        costs.add(kernel["dur"], layer)
    return costs


def _elements(tensors: Sequence[Mapping[str, Sequence[int]]]) -> int:
    """Return the size of a kernel's first input or output, given as `[{type: shape}]`."""
    return max(1, math.prod(next(iter(tensors[0].values()))))
