"""What some cuts would cost, by arithmetic and by cost models."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import nn

from nni_compress.execution.tensors import index_tensors
from nni_compress.profiling.by_layer import LayerCosts, macs_by_layer
from nni_compress.profiling.profile import count_nonzeros
from nni_compress.runtimes import find_runtime
from nni_compress.search.budgeting.costs import CostModel, by_layer, by_size
from nni_compress.search.budgeting.counting import stored_sizes
from nni_compress.search.budgeting.meter import CostMeter
from nni_compress.search.goal import Shares
from nni_compress.search.methods.base import Cuts, Floats, Method, Subject

_DOUBT = 0.02  # a count of bytes may be this much too high
_EXACT = 1e-3


class Predictor:
    """Knows the cost of any cuts of the methods' dimensions.

    Attributes:
        models: One for each kind of cost, once `fit` has been called.
    """

    def __init__(self, subject: Subject, methods: Sequence[Method], meter: CostMeter) -> None:
        self._subject, self._methods, self._meter = subject, methods, meter
        self._owners = {each: method for method in methods for each in method.dimensions()}
        self.dimensions = list(self._owners)
        self.models: dict[str, CostModel] = {}
        self._times: LayerCosts | None = None
        self._is_trusted = True

    def fit(self, uncut: Shares, draft: nn.Module | None) -> None:
        """Make the cost models. For latency, the layers of a draft without cuts are timed."""
        for kind, scale in uncut.items():
            self.models[kind] = replace(self._model_of(kind, draft), scale=scale)

    def predicted(self, cuts: Cuts) -> Shares:
        return {kind: model.share(self._shares(cuts)) for kind, model in self.models.items()}

    def counted(self, cuts: Cuts) -> Shares | None:
        """Return the costs by arithmetic, or None if only a draft can tell them."""
        subject, costs = self._subject, dict(self.predicted(cuts))
        kinds, runtime = subject.goal.kinds, find_runtime(subject.goal.runtime)
        is_sure = self._is_trusted and all(each.is_counted(cuts) for each in self._methods)
        if "bytes" in kinds:
            sizes = stored_sizes(subject.dense, self._methods, cuts).values()
            certain, possible = map(sum, zip(*sizes, strict=True))
            costs["bytes"] = (certain + possible) / self._meter.dense_total("bytes")
            is_sure &= possible < _DOUBT * certain and runtime.stores_as_saved
        if "latency" in kinds or not ((is_sure and not self._has_zeros) or subject.on_disk):
            return None
        return dict.fromkeys(kinds, 1.0) | costs

    def verify(self, model: nn.Module, cuts: Cuts) -> None:
        """Compare the arithmetic with a float model. If they differ, drafts are built after all."""
        for kind in self.models.keys() & {"macs", "params"}:
            expected = self.predicted(cuts)[kind] / self.models[kind].scale
            self._is_trusted &= abs(self._meter.share(model, kind) - expected) < _EXACT

    def learn_times(
        self, draft: nn.Module, cuts: Cuts, latency: float, rename: Callable[[str], str | None]
    ) -> None:
        """Fit each layer's time through the first draft that has cuts, as well as the uncut one."""
        if (before := self._times) is None or not cuts:
            return
        model, after, self._times = self.models["latency"], self._meter.by_layer(draft), None
        # The machine's speed drifts between two profiles, but not within the timing of a latency.
        unit = latency / model.scale / after.total

        def saved(layer: str) -> float | None:
            name = rename(layer)
            return None if name is None else before.of(layer) / before.total - unit * after.of(name)

        self.models["latency"] = model.through(self._shares(cuts), saved)

    @cached_property
    def _has_zeros(self) -> bool:
        """Whether the model is sparse already, so that sizes don't tell its bytes or non-zeros."""
        if {"bytes", "nonzeros"}.isdisjoint(self._subject.goal.kinds) or self._subject.on_disk:
            return False
        parameters = list(self._subject.dense.parameters())
        return sum(map(count_nonzeros, parameters)) < (1 - _EXACT) * sum(
            p.numel() for p in parameters
        )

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
            stored = stored_sizes(dense, self._methods, {})
            sizes = {name: each.certain for name, each in stored.items()}
            return by_size(axes, sizes, sum(map(sum, stored.values())))
        refs = (
            ref for ref in index_tensors(dense).values() if isinstance(ref.tensor, nn.Parameter)
        )
        return by_size(
            axes, {r.name: r.tensor.numel() for r in refs}, self._meter.dense_total(kind)
        )
