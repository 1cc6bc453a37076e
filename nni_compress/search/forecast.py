"""Estimating early how long a search and its parts will take."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass

import torch

from nni_compress.execution.batches import device_of
from nni_compress.execution.modes import evaluating
from nni_compress.layers.adapter import weights_of
from nni_compress.profiling.by_layer import weighted_layers
from nni_compress.profiling.timing import clock
from nni_compress.search.methods.base import Subject

_log = logging.getLogger(__name__)

# In forward passes over the calibration data: measuring, each refit, and a step of distillation.
_MEASURING, _REFIT, _STEP = 5, 4, 3
_SOLVING = 6  # multiply-adds in each refit of a layer, over the cube of its number of inputs
_EXPORTS, _SECONDS_FOR_A_LAYER = 4, 0.4
_MISSES = 1 / 6  # how often the first choice for a latency is too far off
_WIDEST = 1 << 14  # a layer with more inputs isn't refitted
_CANDIDATES = 7  # for `max_drop`


@dataclass(frozen=True)
class Forecast:
    """Times in seconds.

    Attributes:
        building: For one real model.
        exporting: For getting one model into the runtime that times it.
    """

    total: float
    building: float
    exporting: float

    @property
    def title(self) -> str:
        return f"expecting {_roughly(self.total)} in all"

    @property
    def has_cheap_drafts(self) -> bool:
        """Whether a draft takes less time than it is likely to save, by sparing a second build."""
        return self.exporting < _MISSES * (self.building + self.exporting)


def forecast(subject: Subject) -> Forecast:
    """Time one batch and one product, and reckon from those."""
    model, data, goal = subject.dense, subject.calibration, subject.goal
    device = device_of(model)
    batches = data.batches_on(device)
    with evaluating(model), torch.no_grad():
        start = clock(device)
        data.run(model, batches[len(batches) // 2])
        one_batch = clock(device) - start
    square, start = torch.ones(512, 512, device=device), time.perf_counter()
    square @ square
    one_mac = (clock(device) - start) / len(square) ** 3

    layers = weighted_layers(model).values()
    shapes = [
        (w, layer.get_parameter(w.attribute).shape) for layer in layers for w in weights_of(layer)
    ]
    widths = [(w.outputs.groups, shape.numel() // w.outputs.size(shape)) for w, shape in shapes]
    cubes = sum(groups * min(inputs, _WIDEST) ** 3 for groups, inputs in widths)
    one_pass, solving = one_batch * len(batches), _SOLVING * one_mac * cubes
    prunes = goal.methods != ["quantize"]
    building = (prunes + ("quantize" in goal.methods)) * (_REFIT * one_pass + solving)
    building += _STEP * one_batch * goal.distill_steps
    is_exported = "latency" in goal.kinds and goal.runtime != "torch"
    exporting = is_exported * _SECONDS_FOR_A_LAYER * len(layers)
    total = _MEASURING * one_pass + prunes * solving + _EXPORTS * exporting
    total += building * (1 if goal.max_drop is None else _CANDIDATES)
    _log.info("expecting to take %s", _roughly(total))
    return Forecast(total, building, exporting)


def _roughly(seconds: float) -> str:
    if seconds < 90:
        return "about a minute" if seconds > 40 else "under a minute"
    return (
        f"about {seconds / 60:.0f} minutes"
        if seconds < 7200
        else f"about {seconds / 3600:.0f} hours"
    )
