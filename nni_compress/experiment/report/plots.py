"""The plots in `report.html`.

Each is embedded as an SVG image in a data URL, not as inline SVG, so that no text in a plot can
affect the page around it.
"""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable
from typing import Any

from nni_compress.experiment.reading.sections import Spec
from nni_compress.experiment.report.comparison import TITLES
from nni_compress.support.extras import require

_BLUE, _ORANGE, _GREY = "#2563eb", "#ea580c", "#9ca3af"
_STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.hashsalt": "report",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#eeeeee",
    "axes.axisbelow": True,
}


def _picture(draw: Callable[[Any], None]) -> str:
    """Call `draw` with a new matplotlib figure, and return the figure as an SVG data URL."""
    matplotlib = require("matplotlib", extra="report", purpose="it")
    from matplotlib.figure import Figure

    with (
        matplotlib.rc_context(_STYLE),
        warnings.catch_warnings(action="ignore"),
    ):  # matplotlib warns of characters that the font lacks
        draw(figure := Figure((9, 3.2), layout="constrained"))
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _metric_axis(axis: Any, result: Spec) -> None:
    from matplotlib.ticker import PercentFormatter

    axis.set_label_text(f"{result['watched']} {result['metric']}")
    if result["metric"] == "accuracy":
        axis.set_major_formatter(PercentFormatter(1))


def over_time(result: Spec) -> str:
    """Plot the metric and the sparsity by epoch, or by stage if nothing was trained."""

    def draw(figure: Any) -> None:
        from matplotlib.ticker import MaxNLocator, PercentFormatter

        points, (left, right) = result["history"], figure.subplots(1, 2)
        is_trained = points[-1]["epoch"] > 0
        times = [point["epoch"] if is_trained else index for index, point in enumerate(points)]
        gone = [1 - point["nonzeros"] / result["dense"]["params"] for point in points]
        left.plot(times, [point["metric"] for point in points], ".-", color=_BLUE)
        right.plot(times, gone, ".-", color=_ORANGE)
        _metric_axis(left.yaxis, result)
        right.set(ylabel="parameters that are zero or gone", ylim=(-0.02, 1))
        right.yaxis.set_major_formatter(PercentFormatter(1))
        for axes in (left, right):
            if is_trained:
                axes.set_xlabel("epoch")
                axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            else:
                axes.set_xticks(times, [point["title"] for point in points])

    return _picture(draw)


def budgets(stage: Spec) -> str:
    """Plot an `auto` stage's fidelity against its cost, among the estimates for other budgets."""

    def draw(figure: Any) -> None:
        from matplotlib.ticker import PercentFormatter

        axes, kind = figure.subplots(), stage["neighbours"][0]["kind"]
        own = stage["reached"][kind], stage["fidelity"]["value"]
        points = sorted([own, *((each["cost"], each["fidelity"]) for each in stage["neighbours"])])
        axes.plot(*zip(*points, strict=True), ".--", color=_BLUE, label="other budgets, estimated")
        axes.plot(*own, "*", color=_ORANGE, markersize=16, label="this model")
        if plain := stage["plain_int8"]:
            axes.plot(plain["costs"][kind], plain["fidelity"], "s", color=_GREY, label="plain int8")
        axes.set(xlabel=f"{kind}, of the dense model's", ylabel=stage["fidelity"]["measure"])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(frameon=False)

    return _picture(draw)


def trials(result: Spec) -> str:
    """Plot each trial's metric against its cost, with the Pareto front.

    For a search without a cost, the metric is plotted against the trial's number.
    """

    def draw(figure: Any) -> None:
        search, axes = result["search"], figure.subplots()
        cost = search.get("cost", "number")
        done = sorted((t for t in search["trials"] if "metric" in t), key=lambda t: t[cost])

        def points(numbers: Any) -> list[list[float]]:
            return [[t[key] for t in done if t["number"] in numbers] for key in (cost, "metric")]

        axes.plot(*points([trial["number"] for trial in done]), "o", color=_GREY, label="trials")
        if "cost" in search:
            style = {"color": _BLUE, "drawstyle": "steps-post", "label": "Pareto front"}
            axes.plot(*points(search["front"]), "o-", **style)
        axes.plot(*points([search["best"]]), "*", color=_ORANGE, markersize=16, label="chosen")
        axes.set_xlabel(TITLES.get(cost, "trial"))
        _metric_axis(axes.yaxis, result)
        axes.legend(frameon=False)

    return _picture(draw)
