"""For each dimension, the error at the model's outputs as a function of how much is cut.

The readers' regression problems give a curve's shape for next to nothing, but not how much the
rest of the model cares. So a few cuts are tried, and the shape is scaled to pass through them.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from nni_compress.calibration.data import Calibration
from nni_compress.calibration.problem import STATISTICS, LayerProblem, build_problem
from nni_compress.calibration.sequential import calibrate_in_order
from nni_compress.execution.batches import device_of
from nni_compress.execution.precision import full_precision
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.search.dimensions import Counts, Floats, Problems, SearchDimension, SearchSpace
from nni_compress.search.probe import Probe

_TRIED = (0.2, 0.5, 0.8, 1.0)  # as shares of what can go
_TINY = 1e-30


@dataclass(frozen=True)
class ErrorCurve:
    cuts: Counts
    errors: Floats

    def at(self, cuts: Any) -> Floats:
        return np.asarray(np.interp(cuts, self.cuts, self.errors))


def measure_curves(
    model: nn.Module, space: SearchSpace, calibration: Calibration
) -> list[ErrorCurve]:
    """A curve for each free dimension. Those that the data never reaches are pinned."""
    with full_precision(device_of(model)):
        return _measure_curves(model, space, calibration)


def _measure_curves(
    model: nn.Module, space: SearchSpace, calibration: Calibration
) -> list[ErrorCurve]:
    probe = Probe(model, calibration)
    readers = list(
        dict.fromkeys(reader for dimension in space.free for reader in dimension.readers)
    )
    problems: dict[Wrapper, LayerProblem] = {}  # each only until its space are done
    curves: dict[SearchDimension, ErrorCurve] = {}

    def finish(ready: Sequence[SearchDimension]) -> None:
        curves.update({dimension: _curve(dimension, problems, probe) for dimension in ready})
        for reader in problems.keys() - {
            r for k in space.free if k not in curves for r in k.readers
        }:
            del problems[reader]

    layers = calibrate_in_order(
        model, space.tensors, STATISTICS, probe.remaining, readers, None, optional=readers
    )
    with closing(layers):
        for layer in layers:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of too few samples; the real refit tells
                problems[layer] = build_problem(layer)
            waiting = (dimension for dimension in space.free if dimension not in curves)
            finish(
                [dimension for dimension in waiting if problems.keys() >= set(dimension.readers)]
            )
    for dimension in [dimension for dimension in space.free if dimension not in curves]:
        if dimension.readers and problems.keys().isdisjoint(dimension.readers):
            space.pin(dimension, "the calibration data never reaches it")
    finish([dimension for dimension in space.free if dimension not in curves])
    return [curves[dimension] for dimension in space.free]


def _curve(dimension: SearchDimension, problems: Problems, probe: Probe) -> ErrorCurve:
    cuts = dimension.choices(1, 1)
    shape = np.log(dimension.local_errors(problems, cuts) + _TINY)
    tried = np.unique(np.ceil(np.array(_TRIED) * (len(cuts) - 1)).astype(int))
    measured = np.array(
        [probe.error(dimension.rehearse(problems, int(cut))) for cut in cuts[tried]]
    )
    gain = np.interp(shape, shape[tried], np.log(measured + _TINY) - shape[tried])
    return ErrorCurve(cuts, np.maximum.accumulate(np.where(cuts > 0, np.exp(shape + gain), 0)))
