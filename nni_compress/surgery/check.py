"""Running a shrunk model beside the masked one.

They are compared at every layer as well as at the end, since a deep network's output can hide a
wrong cut.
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


@dataclass(frozen=True)
class Run:
    """What a model computed: its outputs by their paths, and its layers' outputs in order."""

    outputs: dict[str, Tensor]
    layers: list[tuple[str, Tensor]]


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


def observe(model: nn.Module, probe: Probe, *, training_path: bool) -> Run:
    """Run the model in eval mode, and record what it and its layers return.

    Args:
        training_path: Also run the branches that only training takes, such as auxiliary heads.
    """
    run = Run({}, [])

    layers = {n: m for n, m in model.named_modules() if kind_of(m) in (Kind.FILTERS, Kind.SCALE)}

    def record(name: str, args: Any, kwargs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            rows = torch.atleast_2d(adapter_for(layers[name]).channels_last(output)).flatten(0, -2)
            run.layers.append((name, rows.clone()))

    with exactly(model), hooked(layers, after=record):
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


def mismatch(
    actual: Run, expected: Run, kept: Callable[[str], Tensor | None], floor: float = 0
) -> str | None:
    """Return a sentence that says where two runs first differ, or None if they agree.

    Args:
        kept: Returns which of a layer's outputs the shrunk model has, or None if the two models'
            outputs of that layer can't be compared.
        floor: The difference that is allowed even in float32.
    """
    if [name for name, _ in actual.layers] != [name for name, _ in expected.layers]:
        return "other layers would run"
    for (name, small), (_, full) in zip(actual.layers, expected.layers, strict=True):
        keep = kept(name)
        if keep is not None and len(keep) == full.shape[1]:
            part = (
                full if keep.all() else full.index_select(1, keep.nonzero()[:, 0].to(full.device))
            )
            if difference(small, part) > max(floor, tolerance(full)):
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
