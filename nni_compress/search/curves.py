"""For each knob, the error at the model's outputs as a function of how much is cut.

The readers' regression problems give a curve's shape for next to nothing, but not how much the
rest of the model cares. So a few cuts are tried, and the shape is scaled to pass through them.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from nni_compress.calibration.collector import Calibration
from nni_compress.calibration.regression import Regression
from nni_compress.calibration.replay import replay
from nni_compress.execution.batches import Forward, default_forward, device_of, listed_batches
from nni_compress.execution.precision import full_precision
from nni_compress.layers.weight import Wrapper
from nni_compress.maskers.calibrated.least_squares import Problem, pose
from nni_compress.search.dimensions import Counts, Floats, Knob, Knobs, Problems
from nni_compress.search.probe import Probe

_TRIED = (0.2, 0.5, 0.8, 1.0)  # as shares of what can go
_TINY = 1e-30


@dataclass(frozen=True)
class ErrorCurve:
    cuts: Counts
    errors: Floats

    def at(self, cuts: Any) -> Floats:
        return np.asarray(np.interp(cuts, self.cuts, self.errors))


def read_calibration(
    batches: Iterable[Any], forward: Forward | None, dummy_input: Any
) -> Calibration:
    return Calibration(listed_batches(batches), forward or default_forward(dummy_input))


def measure_curves(model: nn.Module, knobs: Knobs, calibration: Calibration) -> list[ErrorCurve]:
    """A curve for each free knob. Those that the data never reaches are pinned."""
    with full_precision(device_of(model)):
        return _measure_curves(model, knobs, calibration)


def _measure_curves(model: nn.Module, knobs: Knobs, calibration: Calibration) -> list[ErrorCurve]:
    probe = Probe(model, list(calibration.batches), calibration.forward)
    readers = list(dict.fromkeys(reader for knob in knobs.free for reader in knob.readers))
    problems: dict[Wrapper, Problem] = {}  # each only until its knobs are done
    curves: dict[Knob, ErrorCurve] = {}

    def finish(ready: Sequence[Knob]) -> None:
        curves.update({knob: _curve(knob, problems, probe) for knob in ready})
        for reader in problems.keys() - {
            r for k in knobs.free if k not in curves for r in k.readers
        }:
            del problems[reader]

    kinds, calibration = {"regression": Regression}, Calibration(probe.others, calibration.forward)
    layers = replay(model, knobs.tensors, kinds, calibration, readers, None, optional=readers)
    with closing(layers):
        for layer in layers:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of too few samples; the real refit tells
                problems[layer] = pose(layer)
            waiting = (knob for knob in knobs.free if knob not in curves)
            finish([knob for knob in waiting if problems.keys() >= set(knob.readers)])
    for knob in [knob for knob in knobs.free if knob not in curves]:
        if knob.readers and problems.keys().isdisjoint(knob.readers):
            knobs.pin(knob, "the calibration data never reaches it")
    finish([knob for knob in knobs.free if knob not in curves])
    return [curves[knob] for knob in knobs.free]


def _curve(knob: Knob, problems: Problems, probe: Probe) -> ErrorCurve:
    cuts = knob.choices(1, 1)
    shape = np.log(knob.local_errors(problems, cuts) + _TINY)
    tried = np.unique(np.ceil(np.array(_TRIED) * (len(cuts) - 1)).astype(int))
    measured = np.array([probe.error(knob.rehearse(problems, int(cut))) for cut in cuts[tried]])
    gain = np.interp(shape, shape[tried], np.log(measured + _TINY) - shape[tried])
    return ErrorCurve(cuts, np.maximum.accumulate(np.where(cuts > 0, np.exp(shape + gain), 0)))
