"""Saying early how long a search will take."""

from __future__ import annotations

import logging
import time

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
_EXPORTS, _SECONDS_FOR_A_LAYER = 5, 0.4
_WIDEST = 1 << 14  # a layer with more inputs isn't refitted
_CANDIDATES = 7  # for `max_drop`


def forecast(subject: Subject) -> str:
    """Time one batch and one product, and return a title that says how long all should take."""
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
    refits = ("quantize" in goal.methods) + (goal.methods != ["quantize"])
    building = refits * (_REFIT * one_batch * len(batches) + _SOLVING * one_mac * cubes)
    building += _STEP * one_batch * goal.distill_steps
    seconds = _MEASURING * one_batch * len(batches)
    seconds += building * (1 if goal.max_drop is None else _CANDIDATES)
    if "latency" in goal.kinds and goal.runtime != "torch":
        seconds += _EXPORTS * _SECONDS_FOR_A_LAYER * len(layers)
    _log.info("expecting to take %s", span := _roughly(seconds))
    return f"expecting {span} in all"


def _roughly(seconds: float) -> str:
    if seconds < 90:
        return "about a minute" if seconds > 40 else "under a minute"
    return (
        f"about {seconds / 60:.0f} minutes"
        if seconds < 7200
        else f"about {seconds / 3600:.0f} hours"
    )
