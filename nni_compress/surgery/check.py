"""Running a shrunk model beside the masked one.

They are compared at every layer as well as at the end, since a deep network's output can hide a
wrong cut. In half precision, rounding alone grows with depth until it looks like one. There
each layer of the shrunk model goes on from the masked model's values.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError
from nni_compress.execution.batches import device_of
from nni_compress.execution.closeness import difference, relative_error, tolerance
from nni_compress.execution.modes import (
    backend_disabled,
    evaluating,
    generators_of,
    training_branches,
    unfused_attention,
)
from nni_compress.execution.outputs import output_tensors, predictions
from nni_compress.execution.precision import without_tf32
from nni_compress.execution.watching import hooked
from nni_compress.layers.adapter import adapter_for, kind_of
from nni_compress.layers.layout import Kind
from nni_compress.surgery.probes import Probe
from nni_compress.surgery.routing import Routes, noting_routes

# Returns which of a layer's outputs the shrunk model has, or None if they can't be compared.
Kept = Callable[[str], Tensor | None]

_STEPS = 4  # of rounding, that may part two layers in half precision whose inputs were the same


@dataclass(frozen=True)
class Run:
    """What a model computed: its outputs by their paths, and what its layers did in order."""

    outputs: dict[str, Tensor]
    layers: list[tuple[str, Tensor]]
    routes: Routes

    def as_shrunk(self, index: int, kept: Kept) -> Tensor | None:
        """Return the part of a layer's output that a shrunk model should give."""
        name, full = self.layers[index]
        if (keep := kept(name)) is None or len(keep) != full.shape[1]:
            return None
        return full if keep.all() else full.index_select(1, keep.nonzero()[:, 0].to(full.device))


Guide = tuple[Run, Kept]


@contextmanager
def exactly(model: nn.Module) -> Iterator[None]:
    """Run a model in eval mode, layer by layer, and without TF32, which would fail any check."""
    with (
        evaluating(model),
        unfused_attention(),
        backend_disabled(torch.backends.cudnn),
        without_tf32(),
    ):
        yield


def agrees(model: nn.Module, original: nn.Module, probe: Probe, floor: float = 1e-2) -> bool:
    """Tell whether a model runs, and on the whole gives the original's outputs.

    It doesn't look at single values. In much data, rounding will tip some close decision, such as
    a router's choice of an expert.

    Args:
        floor: The relative error that is allowed even in float32.
    """
    with exactly(model), exactly(original):
        expected = predictions(probe(original))
        try:
            actual = predictions(probe(model))
        except ConfigError:
            return False
    for path, full in expected.items():
        if path not in actual or relative_error(actual[path], full) > max(floor, tolerance(full)):
            return False
    return True


def observe(
    model: nn.Module,
    probe: Probe,
    guide: Guide | None = None,
    *,
    training_path: bool = False,
) -> Run:
    """Run the model in eval mode, and record what it and its layers return.

    Args:
        guide: The run that this one will be compared with, and which of its channels to expect.
        training_path: Also run the branches that only training takes, such as auxiliary heads.
    """
    layers = {n: m for n, m in model.named_modules() if kind_of(m) in (Kind.FILTERS, Kind.SCALE)}

    def record(name: str, args: Any, kwargs: Any, output: Any) -> Any:
        if not isinstance(output, Tensor):
            return output
        channels_last, index = adapter_for(layers[name]).channels_last, len(run.layers)
        rows = torch.atleast_2d(channels_last(output)).flatten(0, -2)
        run.layers.append((name, rows.clone()))
        if guide is not None and output.itemsize < 4 and index < len(guide[0].layers):
            wanted = guide[0].as_shrunk(index, guide[1])
            if wanted is not None and wanted.shape == rows.shape:
                values = channels_last(output := output.clone())
                values.copy_(wanted.view_as(values))
        return output

    routing = noting_routes(model, guide[0].routes if guide else {})
    with exactly(model), hooked(layers, after=record), routing as routes:
        run = Run({}, [], routes)
        run.outputs.update(output_tensors(probe(model)))
        if training_path:
            training_branches(model)
            count, state = len(run.layers), _random_state(model)
            outputs = probe(model)
            if state is not None and state == _random_state(model):
                run.outputs.update(output_tensors({"in training": outputs}))
            else:  # it may have drawn random numbers, so it is enough that it ran
                del run.layers[count:]
    return run


def _random_state(model: nn.Module) -> list[bytes] | None:
    """Return the state of the model's random generators, or None on a device that we don't know."""
    if device_of(model).type not in ("cpu", "cuda"):
        return None
    return [each.get_state().numpy().tobytes() for each in generators_of(model.parameters())]


def mismatch(actual: Run, expected: Run, kept: Kept, floor: float = 0) -> str | None:
    """Return a sentence that says where two runs first differ, or None if they agree.

    Args:
        floor: The difference that is allowed even in float32.
    """
    if [name for name, _ in actual.layers] != [name for name, _ in expected.layers]:
        return "other layers would run"
    for index, (name, small) in enumerate(actual.layers):
        part = expected.as_shrunk(index, kept)
        if part is not None and difference(small, part) > max(floor, tolerance(part, _STEPS)):
            return f"the output of {name!r} would change"
    is_same = all(
        path in actual.outputs
        and difference(actual.outputs[path], full) <= max(floor, tolerance(full))
        for path, full in expected.outputs.items()
    )
    return None if is_same else "the model's output would change"


def blame(error: Exception, model: nn.Module, name: str = "") -> str:
    """Return a sentence that names the module, the file and the line at which the model failed.

    Args:
        name: The name of `model`, if it is part of a larger one.
    """
    cause = (isinstance(error, ConfigError) and error.__cause__) or error
    names = {id(module): path for path, module in model.named_modules(prefix=name)}
    where = "the model"
    for frame, line in traceback.walk_tb(cause.__traceback__):
        module = frame.f_locals.get("self")
        if id(module) in names and not frame.f_globals["__name__"].startswith("torch.nn."):
            owner = f"{names[id(module)]!r}, a " if names[id(module)] else ""
            where = f"{owner}{type(module).__name__} ({Path(frame.f_code.co_filename).name}:{line})"
    message = str(cause).partition("\n")[0] or type(cause).__name__
    return f"{where} would fail: {message:.100}"
