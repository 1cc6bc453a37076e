"""Estimating the error at the model's outputs as a function of how much a dimension is pruned.

The layers that read the pruned units are refitted by least squares. Those regression problems give
the shape of the curve very cheaply, but not how sensitive the rest of the model is to the error. So
the output error is measured at a few sparsities, and the shape is scaled to pass through those
points.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
from torch import nn

from nni_compress.calibration.problem import CAREFUL_STATISTICS, LayerProblem, build_problem
from nni_compress.calibration.sequential import calibrate_in_order
from nni_compress.execution.batches import device_of
from nni_compress.execution.precision import full_precision
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.search.methods.base import ErrorCurve
from nni_compress.search.methods.dimensions import Problems, PrunedDimension, SearchSpace
from nni_compress.search.methods.error_meter import ErrorMeter

_TRIED = (0.2, 0.5, 0.8, 1.0)  # where the error is measured, as fractions of the largest cut
_SAMPLED = 3  # dimensions of a bundle that are measured
_UNTRIED = np.log(2)  # beyond the last cut that was tried, the estimate is doubled
_HARMLESS = 1e-3  # a dimension with less error than this may well be cut deeper
_TINY = 1e-30
_UNREACHED = "the calibration data never reaches it"


def measure_curves(
    model: nn.Module,
    space: SearchSpace,
    meter: ErrorMeter,
    bundles: Sequence[Sequence[Any]] = (),
    reach: float = 1.0,
) -> list[ErrorCurve]:
    """Return an error curve for each dimension in `space.free`.

    Dimensions that the calibration data never reaches are first removed from it, with `space.pin`.

    Args:
        bundles: Sets of dimensions that will be cut alike, so that only the sum of their errors
            matters. A few of each are measured, and the others get the mean of those.
        reach: Cuts of more than this share are unlikely, so they are tried only until one does
            some harm.
    """
    samples = {each: _evenly_spread(bundle) for bundle in bundles for each in bundle}
    wanted = [each for each in space.free if each in samples.get(each, [each])]
    with full_precision(device_of(model)):
        curves = _measure_curves(model, space, meter, wanted, reach)
    for dimension in [each for each in space.free if each not in curves]:
        cuts = dimension.choices(1, 1)
        if errors := [curves[each].at(cuts) for each in samples[dimension] if each in curves]:
            curves[dimension] = ErrorCurve(cuts, np.mean(errors, 0))
        else:
            space.pin(dimension, _UNREACHED)
    return [curves[dimension] for dimension in space.free]


def _evenly_spread(bundle: Sequence[PrunedDimension]) -> list[PrunedDimension]:
    return [bundle[len(bundle) * (2 * i + 1) // (2 * _SAMPLED)] for i in range(_SAMPLED)]


def _measure_curves(
    model: nn.Module,
    space: SearchSpace,
    meter: ErrorMeter,
    wanted: list[PrunedDimension],
    reach: float,
) -> dict[PrunedDimension, ErrorCurve]:
    if not wanted:
        return {}
    readers = list(dict.fromkeys(reader for dimension in wanted for reader in dimension.readers))
    # To save memory, a problem is kept only until all the dimensions that need it have a curve.
    problems: dict[Wrapper, LayerProblem] = {}
    curves: dict[PrunedDimension, ErrorCurve] = {}

    def finish(ready: Sequence[PrunedDimension]) -> None:
        curves.update({dimension: _curve(dimension, problems, meter, reach) for dimension in ready})
        unfinished = (dimension for dimension in wanted if dimension not in curves)
        needed = {reader for dimension in unfinished for reader in dimension.readers}
        for reader in problems.keys() - needed:
            del problems[reader]

    layers = calibrate_in_order(
        model, space.tensors, CAREFUL_STATISTICS, meter.remaining, readers, None, optional=readers
    )
    with closing(layers):
        for layer in layers:
            with warnings.catch_warnings(action="ignore"):
                # If there are too few samples, the final refit will warn about it.
                problems[layer] = build_problem(layer)
            waiting = (dimension for dimension in wanted if dimension not in curves)
            finish(
                [dimension for dimension in waiting if problems.keys() >= set(dimension.readers)]
            )
    for dimension in [dimension for dimension in wanted if dimension not in curves]:
        if dimension.readers and problems.keys().isdisjoint(dimension.readers):
            space.pin(dimension, _UNREACHED)
            wanted.remove(dimension)
    finish([dimension for dimension in wanted if dimension not in curves])
    return curves


def _curve(
    dimension: PrunedDimension, problems: Problems, meter: ErrorMeter, reach: float
) -> ErrorCurve:
    """Scale the local error estimates to match the measured errors, interpolating in log space."""
    cuts = dimension.choices(1, 1)
    shape = np.log(dimension.local_errors(problems, cuts) + _TINY)
    tried, measured = [], []
    for index in np.unique(np.ceil(np.array(_TRIED) * (len(cuts) - 1)).astype(int)):
        tried.append(index)
        measured.append(meter.error(dimension.rehearse(problems, int(cuts[index]))))
        if index >= reach * (len(cuts) - 1) and measured[-1] > _HARMLESS:
            break
    gains = np.log(np.array(measured) + _TINY) - shape[tried]
    gain = np.interp(shape, shape[tried], gains, right=gains[-1] + _UNTRIED)
    return ErrorCurve(cuts, np.maximum.accumulate(np.where(cuts > 0, np.exp(shape + gain), 0)))
