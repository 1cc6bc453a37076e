"""Collecting statistics for many layers at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from nni_compress.calibration.data import Calibration, require_batches
from nni_compress.calibration.dropped_steps import LatestGradients
from nni_compress.calibration.layer_hook import LayerHook
from nni_compress.calibration.statistic import Statistic, StatisticKinds
from nni_compress.errors import ConfigError, listing
from nni_compress.execution.batches import device_of, to_device
from nni_compress.execution.eager import hold_eager_mode
from nni_compress.execution.models import LocalHook
from nni_compress.execution.modes import evaluating, gradients_in_eval_mode, unfused_attention
from nni_compress.execution.ranks import ALONE, Ranks, portable
from nni_compress.layers.adapter import (
    kind_of,
)
from nni_compress.layers.layout import Kind
from nni_compress.layers.weight import Wrapper


class Collector:
    """The observers of the layers that are waiting for data, and their hooks."""

    def __init__(self, model: nn.Module, kinds: StatisticKinds, *, training: bool) -> None:
        self.observers: dict[Wrapper, LayerHook] = {}
        self._model, self._kinds, self._training = model, kinds, training
        self._hooks: list[RemovableHandle] = []
        self._gradients = LatestGradients()
        self._end_eager_mode: Callable[[], object] | None = None

    def start(self, wrappers: Iterable[Wrapper]) -> None:
        """Begin afresh for each of the wrappers that isn't being observed already."""
        new = [wrapper for wrapper in dict.fromkeys(wrappers) if wrapper not in self.observers]
        for wrapper in new:
            observer = LayerHook(
                self._model, wrapper, self._kinds, training=self._training, on_pass=self._on_pass
            )
            self.observers[wrapper] = observer
            wrapper.statistics = dict(observer.totals)
        if new:
            self._rehook()

    def stop(self, wrappers: Iterable[Wrapper]) -> None:
        """Remove the wrappers' hooks. Their statistics stay readable."""
        if [self.observers.pop(wrapper) for wrapper in list(wrappers) if wrapper in self.observers]:
            self._rehook()

    def observing(self, source: str) -> list[LayerHook]:
        return [observer for observer in self.observers.values() if source in observer.sources]

    def commit(self, ranks: Ranks = ALONE) -> bool:
        """Close a batch, made up of all ranks' parts. Returns whether any layer saw anything."""
        self._gradients.forget()
        batches = self.merge_ranks([o.take_staged() for o in self.observers.values()], ranks)
        for observer, batch in zip(self.observers.values(), batches, strict=True):
            observer.commit(batch)
        return any(batches)

    def merge_ranks(
        self, own: list[dict[str, Statistic]], ranks: Ranks
    ) -> list[dict[str, Statistic]]:
        """For each observer, some statistics summed over the ranks, the same on all of them."""
        if ranks.size == 1 or not own:
            return own
        states = [{name: s.state_dict() for name, s in by_name.items()} for by_name in own]
        by_observer = zip(*ranks.gather(portable(states)), strict=True)
        return list(map(LayerHook.merged, self.observers.values(), by_observer))

    def discard(self) -> None:
        self._gradients.forget()
        for observer in self.observers.values():
            observer.discard()

    def _rehook(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = list(filter(None, map(LayerHook.attach, self.observers.values())))
        is_hooked_in_training = self._training and self._hooks
        previous = self._end_eager_mode
        self._end_eager_mode = hold_eager_mode(self) if is_hooked_in_training else None
        if previous is not None:
            previous()
        if is_hooked_in_training:
            self._hooks += self._gradients.attach(self._model)
        if self.observing("normalized_outputs"):
            self._hooks += [
                module.register_forward_hook(LocalHook(self._on_norm))
                for module in self._model.modules()
                if kind_of(module) is Kind.SCALE
            ]

    def _on_pass(self) -> None:
        if self._gradients.were_dropped():
            self.discard()

    def _on_norm(self, norm: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        if args:
            for observer in self.observers.values():
                observer.observe_norm(norm, args[0], output)


def calibrate(
    model: nn.Module,
    wrappers: Sequence[Wrapper],
    kinds: StatisticKinds,
    calibration: Calibration,
    ranks: Ranks = ALONE,
) -> None:
    """Fill each `wrapper.statistics` from all the batches of all the ranks, in eval mode.

    The model's modes, buffers and gradients are left as they were.
    """
    collector = Collector(model, kinds, training=False)
    collector.start(wrappers)
    by_gradient = collector.observing("gradient")
    weights = [observer.wrapper.ref.tensor for observer in by_gradient]
    device, count = device_of(model), 0
    try:
        with evaluating(model), unfused_attention(), _differentiating(model, weights):
            for given in calibration.batches:
                batch = to_device(given, device)
                outputs = calibration.run(model, batch)
                if weights:
                    loss = calibration.loss_of(outputs, batch)
                    gradients = torch.autograd.grad(loss, weights, allow_unused=True)
                    for observer, gradient in zip(by_gradient, gradients, strict=True):
                        if gradient is not None:
                            observer.observe_gradient(gradient)
                collector.commit()
                count += 1
        totals = collector.merge_ranks([o.totals for o in collector.observers.values()], ranks)
        unreached = []
        for wrapper, statistics in zip(collector.observers, totals, strict=True):
            wrapper.statistics = statistics
            if not all(name in statistics and statistics[name].state_dict() for name in kinds):
                unreached.append(wrapper.label)
    finally:
        collector.stop(wrappers)
    require_batches(sum(ranks.gather(count)))
    if unreached:
        raise unreached_error(unreached)


def unreached_error(names: Sequence[str]) -> ConfigError:
    return ConfigError(
        f"the calibration data never reached {listing(names)}; pass batches that do, or add "
        f"{{'op_names': {list(names)}, 'exclude': True}} to the config_list"
    )


@contextmanager
def _differentiating(model: nn.Module, weights: Sequence[Tensor]) -> Iterator[None]:
    """Record a graph only if there are weights to differentiate, be they frozen or not."""
    frozen = [weight for weight in weights if not weight.requires_grad]
    try:
        for weight in frozen:
            weight.requires_grad_(True)
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(bool(weights)),
            gradients_in_eval_mode(model),
        ):
            yield
    finally:
        for weight in frozen:
            weight.requires_grad_(False)
