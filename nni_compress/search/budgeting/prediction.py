"""What some cuts would cost, by arithmetic and by cost models."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from torch import nn

from nni_compress.execution.tensors import index_tensors
from nni_compress.profiling.by_layer import LayerCosts, macs_by_layer
from nni_compress.search.budgeting.costs import CostModel, by_layer, by_size
from nni_compress.search.budgeting.counting import Tally
from nni_compress.search.budgeting.meter import CostMeter
from nni_compress.search.goal import Shares
from nni_compress.search.methods.base import Cuts, Floats, Method, Subject


class Predictor:
    """Knows the cost of any cuts of the methods' dimensions.

    Attributes:
        models: One for each kind of cost, once `fit` has been called.
    """

    def __init__(self, subject: Subject, methods: Sequence[Method], meter: CostMeter) -> None:
        self._subject, self._meter = subject, meter
        self._owners = {each: method for method in methods for each in method.dimensions()}
        self.dimensions = list(self._owners)
        self.models: dict[str, CostModel] = {}
        self._times: LayerCosts | None = None
        self._tally, self._misses = Tally(subject.dense, methods), dict[str, float]()

    def fit(self, uncut: Shares, draft: nn.Module | None) -> None:
        """Make the cost models. For latency, the layers of a draft without cuts are timed."""
        for kind, scale in uncut.items():
            self.models[kind] = replace(self._model_of(kind, draft), scale=scale)

    def predicted(self, cuts: Cuts) -> Shares:
        return {kind: model.share(self._shares(cuts)) for kind, model in self.models.items()}

    def counted(self, cuts: Cuts, *, at_least: bool = False) -> Shares:
        """Return the costs by arithmetic. A latency can't be counted.

        Args:
            at_least: Leave out the bytes that a file only may need, such as those of its header.
        """
        kinds, total = self._subject.goal.kinds, self._meter.dense_total
        costs = dict.fromkeys(kinds, 1.0) | dict(self.predicted(cuts))
        if "nonzeros" in kinds:
            costs["nonzeros"] = sum(self._tally.nonzeros(cuts).values()) / total("nonzeros")
        if "bytes" in kinds:
            certain, possible = map(sum, zip(*self._tally.stored(cuts).values(), strict=True))
            costs["bytes"] = (certain + possible * (not at_least)) / total("bytes")
        return {kind: cost + self._misses.get(kind, 0) for kind, cost in costs.items()}

    def correct(self, cuts: Cuts, costs: Shares) -> None:
        """Make the counts agree with a real model's costs."""
        for kind, count in self.counted(cuts).items():
            self._misses[kind] = self._misses.get(kind, 0) + costs[kind] - count
        if (model := self.models.get("bytes")) and model.scale != 1:  # that was a count too
            self.models["bytes"] = replace(model, scale=self.counted({})["bytes"])

    def learn_times(
        self, draft: nn.Module, cuts: Cuts, latency: float, rename: Callable[[str], str | None]
    ) -> None:
        """Fit each layer's time through the first model that has cuts, as well as the uncut one."""
        if (before := self._times) is None or not cuts:
            return
        model, after, self._times = self.models["latency"], self._meter.by_layer(draft), None
        # The machine's speed drifts between two profiles, but not within the timing of a latency.
        unit = latency / model.scale / after.total

        def saved(layer: str) -> float | None:
            name = rename(layer)
            return None if name is None else before.of(layer) / before.total - unit * after.of(name)

        self.models["latency"] = model.through(self._shares(cuts), saved)

    def _shares(self, cuts: Cuts) -> Floats:
        return np.array([d.shares(np.array(cuts[d])) if d in cuts else 0 for d in self.dimensions])

    def _model_of(self, kind: str, draft: nn.Module | None) -> CostModel:
        dense = self._subject.dense
        axes = [list(d.axes()) if kind in self._owners[d].saves else [] for d in self.dimensions]
        if kind == "macs":
            return by_layer(axes, dense, macs_by_layer(dense, self._subject.dummy_input))
        if kind == "latency":
            self._times = self._meter.by_layer(draft or dense)
            return by_layer(axes, dense, self._times)
        if kind == "bytes":
            stored = self._tally.stored({})
            sizes = {name: each.certain for name, each in stored.items()}
            return by_size(axes, sizes, sum(map(sum, stored.values())))
        if kind == "nonzeros":
            return by_size(axes, self._tally.nonzeros({}), self._meter.dense_total(kind))
        refs = (
            ref for ref in index_tensors(dense).values() if isinstance(ref.tensor, nn.Parameter)
        )
        return by_size(
            axes, {r.name: r.tensor.numel() for r in refs}, self._meter.dense_total(kind)
        )
