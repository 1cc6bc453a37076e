"""Export to ONNX, checked against onnxruntime."""

from __future__ import annotations

import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.execution.batches import (
    arguments,
    call_model,
    fresh_example,
    map_tensors,
    run_example,
)
from nni_compress.execution.models import clean_copy, unwrap
from nni_compress.execution.modes import outside_inference_mode
from nni_compress.execution.outputs import output_tensors
from nni_compress.kernels.sparse.layers import as_dense
from nni_compress.support.extras import require
from nni_compress.support.files import PathLike, atomic_write
from nni_compress.surgery import check
from nni_compress.surgery.probes import with_noise


class _Flat(nn.Module):
    """A model with plain tensors for inputs and outputs, as ONNX needs."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        super().__init__()
        self.model, self.example = model, example

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        supply = iter(inputs)
        outputs = call_model(self.model, map_tensors(lambda _: next(supply), self.example))
        return tuple(output_tensors(outputs).values())


def require_onnx() -> Any:
    """Make sure that the exporter is installed, and return onnxruntime."""
    require("onnxscript", extra="onnx", purpose="export to ONNX")
    return require("onnxruntime", extra="onnx", purpose="export to ONNX")


@outside_inference_mode
def export_onnx(model: nn.Module, dummy_input: Any, path: PathLike) -> None:
    """Write the model, in eval mode, as an ONNX file whose first axis is a dynamic batch.

    The file is kept only if onnxruntime computes from it what torch does, at two batch sizes. The
    model itself isn't touched. Above ONNX's limit of 2 GB, the weights go in a `.data` file
    beside it.

    Examples:
        >>> nc.export_onnx(nn.Linear(8, 4), torch.randn(2, 8), "model.onnx")
    """
    runtime, target = require_onnx(), Path(path).resolve()
    twin = clean_copy(as_dense(unwrap(model))).cpu().eval()
    example = fresh_example(twin, with_noise(dummy_input))
    inputs = _named_inputs(example)
    outputs = [name or "output" for name in output_tensors(run_example(twin, example))]
    flat = _Flat(twin, example).eval()

    batch = next((len(tensor) for tensor in inputs.values() if tensor.ndim), None)
    is_batched = [tensor.ndim > 0 and len(tensor) == batch for tensor in inputs.values()]

    def with_batch(size: int) -> list[Tensor]:
        pairs = zip(inputs.values(), is_batched, strict=True)
        return [t[torch.arange(size) % len(t)] if batched else t for t, batched in pairs]

    size = max(2, batch or 0)  # torch takes a size of 1 for a constant
    with (
        atomic_write(target) as temporary,
        tempfile.TemporaryDirectory(dir=target.parent) as folder,
    ):
        with _quiet():
            program = torch.onnx.export(
                flat,
                (with_batch(size),),
                input_names=list(inputs),
                output_names=[f"output_{name}" if name[0].isdigit() else name for name in outputs],
                dynamic_shapes=([{0: "batch"} if batched else None for batched in is_batched],),
                dynamo=True,
                verbose=False,
            )
        assert program is not None
        program.save(file := Path(folder, target.name), external_data=False)
        session = runtime.InferenceSession(file, providers=["CPUExecutionProvider"])
        for probe in (with_batch(batch or 1), with_batch(size + 1)):
            _compare(session, dict(zip(inputs, probe, strict=True)), run_example(flat, (probe,)))
        file.replace(temporary)
        for data in Path(folder).iterdir():
            data.replace(target.with_name(data.name))


def _named_inputs(example: Any) -> dict[str, Tensor]:
    """The tensors in the order of `map_tensors`, named `input`, `input_1`... or by keyword."""
    args, kwargs = arguments(example)
    named: dict[str, Tensor] = {}
    for name, value in [*(("input", arg) for arg in args), *kwargs.items()]:
        found: list[Tensor] = []
        map_tensors(found.append, value)
        for tensor in found:
            named[f"{name}_{len(named)}" if name in named else name] = tensor
    return named


def _compare(session: Any, inputs: dict[str, Tensor], expected: Sequence[Tensor]) -> None:
    feed = {spec.name: inputs[spec.name].numpy() for spec in session.get_inputs()}
    for spec, array, tensor in zip(
        session.get_outputs(), session.run(None, feed), expected, strict=True
    ):
        error = check.difference(torch.from_numpy(array), tensor)
        if error > check.tolerance(tensor):
            raise RuntimeError(
                f"onnxruntime's {spec.name!r} differs from torch's by {error:.2g} of its scale, so "
                "no file was written; the model may have the batch size built in, or be random"
            )


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporter's notes on its own internals. The comparison says whether it worked."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
