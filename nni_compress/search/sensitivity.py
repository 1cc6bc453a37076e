"""Sensitivity analysis: how the model's output error grows as each layer is pruned."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from nni_compress.calibration.data import Calibration
from nni_compress.config.entries import ConfigList
from nni_compress.execution.batches import Forward
from nni_compress.execution.models import unwrap
from nni_compress.execution.modes import entry_point
from nni_compress.layers.obstacles import refuse_quantized
from nni_compress.maskers.plan import Plan
from nni_compress.number_formats.int4 import Int4
from nni_compress.number_formats.int8 import Int8
from nni_compress.quantizers.targets import check_config, find_targets
from nni_compress.search.methods.curves import CurveMeter
from nni_compress.search.methods.error_meter import ErrorMeter
from nni_compress.search.methods.space import filter_space, weight_space
from nni_compress.support.extras import require
from nni_compress.support.files import PathLike, atomic_write
from nni_compress.support.progress import progress
from nni_compress.support.tables import Rows, format_table
from nni_compress.surgery.edits import Surgery, weight_folds

_POINTS = 41  # the largest number of points in a curve
_SHOWN = (0.1, 0.25, 0.5, 0.75, 0.9)  # the sparsities in the printed table
_BITS, _SAVED = "bits", (0, 1 - 8 / 32, 1 - 4 / 32)
_LABELLED = 20  # how many of the most sensitive curves get a colour and a legend entry


@dataclass(frozen=True)
class Curve:
    """The error if only these layers are pruned, and the layers that read them are refitted.

    Attributes:
        errors: For each of the `sparsities`, the squared error of the model's outputs, divided by
            the squared norm of the dense model's outputs.
    """

    name: str
    layers: tuple[str, ...]
    unit: str
    size: int
    sparsities: tuple[float, ...]
    errors: tuple[float, ...]


@dataclass(frozen=True, repr=False)
class Sensitivity(Rows[Curve]):
    """The `Curve` of each group or layer. It prints as a table, and iterating yields the curves."""

    curves: tuple[Curve, ...]

    def __repr__(self) -> str:
        if any(curve.unit == _BITS for curve in self):
            rows = [[c.name, *(f"{error:.1e}" for error in c.errors[1:])] for c in self]
            return format_table(["layer", "error at 8 bits", "error at 4 bits"], rows, "<>>")
        rows = []
        for curve in self:
            errors = np.interp(_SHOWN, curve.sparsities, curve.errors, right=np.nan)
            cells = ["" if np.isnan(error) else f"{error:.1e}" for error in errors]
            rows.append([curve.name, f"{curve.size:,} {curve.unit}", *cells])
        header = ["layers", "of", *(f"error at {share:.0%}" for share in _SHOWN)]
        return format_table(header, rows, "<>" + ">" * len(_SHOWN))

    def plot(self, path: PathLike | None = None) -> Any:
        """Return a matplotlib figure of the curves, and save it to `path` if that is given."""
        matplotlib = require("matplotlib", extra="report", purpose="a plot")
        from matplotlib.figure import Figure

        figure = Figure((9, 5), layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel="share cut", ylabel="squared error of the outputs, relative", yscale="log")
        ranked = sorted(self, key=lambda curve: -np.interp(0.5, curve.sparsities, curve.errors))
        lines = []
        for index, curve in enumerate(ranked):
            colour = matplotlib.colormaps["tab20"](index) if index < _LABELLED else "lightgrey"
            lines += axes.plot(curve.sparsities[1:], curve.errors[1:], color=colour, zorder=-index)
        names = [curve.name for curve in ranked[:_LABELLED]]
        legend = figure.legend(lines[:_LABELLED], names, loc="outside right upper", fontsize=8)
        for text in legend.get_texts():
            text.set_parse_math(False)
        if path is not None:
            with atomic_write(path) as temporary:
                figure.savefig(temporary, format=temporary.suffix[1:] or "png")
        return figure


@entry_point("measuring sensitivity")
def sensitivity(
    model: nn.Module,
    dummy_input: Any,
    calibration: Iterable[Any],
    *,
    forward: Forward | None = None,
    config_list: ConfigList | None = None,
    unstructured: bool = False,
    bits: bool = False,
) -> Sensitivity:
    """Return error curves like those by which `auto_compress` divides a budget, from trials.

    The model is not changed.

    Args:
        calibration: Batches, as for `Pruner.compress`. They need no labels.
        config_list: Selects the layers to analyse.
        unstructured: If true, prune individual weights from each layer instead of channels and
            heads from each group.
        bits: If true, round each layer's weights to 8 and to 4 bits instead of pruning them. A
            curve's `sparsities` are then the shares of its 32 bits that are saved.

    Examples:
        >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))
        >>> batches = list(torch.randn(256, 8).split(32))
        >>> [(row.name, row.size) for row in nc.sensitivity(model, batches[0], batches)]
        [('0', 64)]
    """
    calibration_data = Calibration(calibration, forward, dummy_input=dummy_input).in_memory()
    refuse_quantized(unwrap(model), "this analysis")
    twin = Surgery(weight_folds(unwrap(model))).on_copy(unwrap(model))
    if bits:
        return Sensitivity(tuple(_rounding_curves(twin, calibration_data, config_list)))
    space = (
        weight_space(twin, config_list)
        if unstructured
        else filter_space(twin, dummy_input, config_list)
    )
    meter = CurveMeter(space, ErrorMeter(twin, calibration_data), by_trials=True)
    meter.measure(space.free)
    curves, measured = [], meter.curves()
    for dimension in space.free:
        curve = measured[dimension]
        points = np.unique(np.linspace(0, len(curve.cuts) - 1, _POINTS).round().astype(int))
        shares = (curve.cuts[points] / dimension.size).tolist()
        errors = curve.errors[points].tolist()
        names = tuple(wrapper.label for wrapper in dimension.wrappers)
        curves.append(
            Curve(
                dimension.name, names, dimension.unit, dimension.size, tuple(shares), tuple(errors)
            )
        )
    return Sensitivity(tuple(curves))


def _rounding_curves(
    model: nn.Module, calibration: Calibration, config_list: ConfigList | None
) -> Iterator[Curve]:
    meter = ErrorMeter(model, calibration)
    for target in progress(
        find_targets(model, check_config(config_list), [Int4]), "rounding", "layer"
    ):
        layer, errors = target.layer, [0.0]
        for each in (replace(target, format=Int8()), target):
            plan = Plan()
            plan.values[layer.ref] = each.nearest_values()
            errors.append(meter.error(plan))
        yield Curve(layer.label, (layer.label,), _BITS, 32, _SAVED, tuple(errors))
