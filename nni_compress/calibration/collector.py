"""Turning what a layer sees into updates of its statistics.

Both streams, hooks and lockstep, feed this one class. So a statistic gets the same rows from
either: without padding, detached, and in float32 or better.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.calibration.regression import Regression
from nni_compress.calibration.statistic import Source, Statistic, StatisticKinds
from nni_compress.calibration.targets import take_samples
from nni_compress.errors import ConfigError, listing
from nni_compress.execution.padding import real_indices
from nni_compress.execution.precision import at_least_float32, full_precision
from nni_compress.layers.attention import is_batch_first
from nni_compress.layers.calls import LayerInput
from nni_compress.layers.weight import LayerWeight

# Further arguments of `Regression.update`, such as the targets, with a row for each sample.
Extras = Mapping[str, Tensor]
Rows = tuple[Tensor, Extras]


class Collector:
    """A fresh set of one layer's statistics, and the means to fill it.

    Methods that take `arguments` look in those of the model's call for a padding mask.

    Args:
        chunk_rows: About how many samples to pass to `update` at a time. Then `flush` must be
            called at the end. With None, each call of the layer is one update.
        max_positions: The most positions to take from one call of a convolution.
        inside_attention: Whether an attention layer's inputs come from inside its `forward`.
    """

    def __init__(
        self,
        model: nn.Module,
        layer: LayerWeight,
        kinds: StatisticKinds,
        *,
        chunk_rows: int | None = None,
        max_positions: int | None = None,
        inside_attention: bool = False,
    ) -> None:
        self.statistics = {name: kind(layer) for name, kind in kinds.items()}
        self.sources = {statistic.observes for statistic in self.statistics.values()}
        self.updated: set[str] = set()  # the names of the statistics that have seen something
        self._layer, self._kinds = layer, kinds
        self._chunk_rows, self._max_positions = chunk_rows, max_positions
        self._pending: dict[Source, list[Rows]] = {}
        self._is_batch_first = cache(
            partial(is_batch_first, model, layer.name, inside_attention=inside_attention)
        )

    def add_input(
        self,
        received: LayerInput,
        arguments: Mapping[str, Any],
        extras: Callable[[Tensor], Extras] | None = None,
    ) -> None:
        """Take in the input of one call. `extras` is given the flat indices of the samples."""
        for source in self.sources & {"inputs", "patches"}:
            view, leading = received.patches()
            if source == "inputs" and received.window is not None:
                view, leading = received.channels_last(received.tensor), 1
            shape = view.shape[:leading]
            if received.window is None:
                chosen = self.real_samples(shape, arguments)
            else:
                chosen = self._some_positions(math.prod(shape))
            for rows in self._chunks(view, shape, chosen, extras if source == "patches" else None):
                self._add(source, rows)

    def add_output(self, source: Source, output: Tensor, arguments: Mapping[str, Any]) -> None:
        """Take in the output of one call, with its channels last."""
        if source in self.sources:
            view = torch.atleast_2d(output)
            shape = view.shape[:-1]
            for rows in self._chunks(view, shape, self.real_samples(shape, arguments), None):
                self._add(source, rows)

    def add_gradient(self, gradient: Tensor) -> None:
        """Take in the unscaled gradient of the weight, in the layout in which that is stored."""
        self._update("gradient", (self._layer.outputs_first(gradient.to_dense()), {}))

    def reset(self, source: Source) -> None:
        """Start the statistics that observe `source` afresh."""
        for name, statistic in self.statistics.items():
            if statistic.observes == source:
                self.statistics[name] = self._kinds[name](self._layer)
                self.updated.discard(name)

    def flush(self) -> None:
        """Pass on the samples that are still waiting for their chunk to fill."""
        for source in list(self._pending):
            self._flush(source)

    def real_samples(self, shape: torch.Size, arguments: Mapping[str, Any]) -> Tensor | None:
        """Return the flat indices of the tokens that aren't padding, or None for all of them."""
        return real_indices(arguments, self._layer.name, shape, self._is_batch_first)

    def _some_positions(self, count: int) -> Tensor | None:
        if self._max_positions is None or count <= self._max_positions:
            return None
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        return order[: self._max_positions].sort().values

    def _chunks(
        self,
        view: Tensor,
        shape: torch.Size,
        chosen: Tensor | None,
        extras: Callable[[Tensor], Extras] | None,
    ) -> Iterator[Rows]:
        """Copy samples out of a view whose leading dimensions, `shape`, run over the samples.

        Args:
            chosen: The flat indices of the samples to take, or None for all.
        """
        view = view.detach()
        if chosen is None and self._chunk_rows is None and extras is None:
            yield view.flatten(len(shape)).flatten(0, -2), {}
            return
        everything = partial(torch.arange, shape.numel(), device=view.device)
        chosen = everything() if chosen is None else chosen.to(view.device)
        if len(chosen):
            own, size = extras(chosen) if extras else {}, self._chunk_rows or len(chosen)
            for part in (slice(start, start + size) for start in range(0, len(chosen), size)):
                samples = take_samples(view, shape, chosen[part]).flatten(1)
                yield samples, {name: each[part] for name, each in own.items()}

    def _add(self, source: Source, rows: Rows) -> None:
        if self._chunk_rows is None:
            self._update(source, rows)
            return
        # Small chunks are joined, since one large product is much faster than many small ones.
        if pending := self._pending.get(source):
            is_full = sum(len(each[0]) for each in pending) >= self._chunk_rows // 2
            if is_full or rows[1].keys() != pending[0][1].keys():
                self._flush(source)
        self._pending.setdefault(source, []).append(rows)

    def _flush(self, source: Source) -> None:
        samples, extras = zip(*self._pending.pop(source), strict=True)
        joined = {name: torch.cat([each[name] for each in extras]) for name in extras[0]}
        self._update(source, (torch.cat(samples), joined))

    def _update(self, source: Source, rows: Rows) -> None:
        samples = at_least_float32(rows[0].detach())
        extras = {name: at_least_float32(each.detach()) for name, each in rows[1].items()}
        with torch.no_grad(), full_precision(samples.device):
            for name, statistic in self.statistics.items():
                if statistic.observes == source:
                    statistic.update(samples, **(extras if takes_targets(statistic) else {}))
                    self.updated.add(name)


def takes_targets(statistic: Statistic) -> bool:
    return isinstance(statistic, Regression)


def has_data(statistics: Mapping[str, Statistic], kinds: StatisticKinds) -> bool:
    """Tell whether each of the statistics that were asked for has seen something."""
    return all(name in statistics and statistics[name].state_dict() for name in kinds)


def unreached_error(names: Sequence[str]) -> ConfigError:
    return ConfigError(
        f"the calibration data never reached {listing(names)}; pass batches that do, or add "
        f"{{'op_names': {list(names)}, 'exclude': True}} to the config_list"
    )
