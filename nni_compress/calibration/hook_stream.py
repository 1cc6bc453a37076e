"""Collecting statistics for many layers at once, through hooks on an ordinary forward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from nni_compress.calibration.collector import has_data, unreached_error
from nni_compress.calibration.data import Calibration, require_batches
from nni_compress.calibration.dropped_steps import LatestGradients
from nni_compress.calibration.layer_hook import LayerHook
from nni_compress.calibration.statistic import Statistic, StatisticKinds
from nni_compress.execution.batches import device_of, to_device
from nni_compress.execution.eager import hold_eager_mode
from nni_compress.execution.models import LocalHook
from nni_compress.execution.modes import evaluating, gradients_in_eval_mode, unfused_attention
from nni_compress.execution.padding import named_arguments
from nni_compress.execution.ranks import ALONE, Ranks, portable
from nni_compress.layers.adapter import kind_of
from nni_compress.layers.layout import Kind
from nni_compress.layers.weight import LayerWeight


class HookStream:
    """The hooks of all the layers that are waiting for statistics.

    Args:
        training: Whether the passes come from the user's training loop, and not from `calibrate`.

    Attributes:
        arguments: The arguments of the model's latest call, which may hold a padding mask.
    """

    def __init__(self, model: nn.Module, kinds: StatisticKinds, *, training: bool) -> None:
        self.hooks: dict[LayerWeight, LayerHook] = {}
        self.arguments: dict[str, Any] = {}
        self._model, self._kinds, self._training = model, kinds, training
        self._handles: list[RemovableHandle] = []
        self._gradients = LatestGradients()
        self._end_eager_mode: Callable[[], object] | None = None

    def start(self, layers: Iterable[LayerWeight]) -> None:
        """Begin fresh statistics for each of the layers that isn't hooked already."""
        new = [layer for layer in dict.fromkeys(layers) if layer not in self.hooks]
        for layer in new:
            self.hooks[layer] = LayerHook(
                self._model,
                layer,
                self._kinds,
                self.arguments,
                training=self._training,
                on_pass=self._on_pass,
            )
            layer.statistics = dict(self.hooks[layer].totals)
        if new:
            self._reattach()

    def stop(self, layers: Iterable[LayerWeight]) -> None:
        """Remove the layers' hooks. Their statistics stay readable."""
        hooked = self.hooks.keys() & set(layers)
        for layer in hooked:
            del self.hooks[layer]
        if hooked:
            self._reattach()

    def observing(self, source: str) -> list[LayerHook]:
        return [hook for hook in self.hooks.values() if source in hook.sources]

    def commit(self, ranks: Ranks = ALONE) -> bool:
        """End a batch, of which each rank ran a part. Return whether any layer saw anything."""
        self._gradients.forget()
        self.arguments.clear()
        batches = self.merge_ranks([hook.take_staged() for hook in self.hooks.values()], ranks)
        for hook, batch in zip(self.hooks.values(), batches, strict=True):
            hook.commit(batch)
        return any(batches)

    def merge_ranks(
        self, own: list[dict[str, Statistic]], ranks: Ranks
    ) -> list[dict[str, Statistic]]:
        """Merge this rank's statistics for each hook with those of the other ranks."""
        if ranks.size == 1 or not own:
            return own
        states = [{name: s.state_dict() for name, s in by_name.items()} for by_name in own]
        by_hook = zip(*ranks.gather(portable(states)), strict=True)
        return list(map(LayerHook.merged, self.hooks.values(), by_hook))

    def discard(self) -> None:
        """Forget the batch that is under way."""
        self._gradients.forget()
        for hook in self.hooks.values():
            hook.discard()

    def _reattach(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = [handle for hook in self.hooks.values() for handle in hook.attach()]
        is_hooked_in_training = self._training and bool(self._handles)
        previous = self._end_eager_mode
        self._end_eager_mode = hold_eager_mode(self) if is_hooked_in_training else None
        if previous is not None:
            previous()

        if self._handles:
            on_call = LocalHook(self._on_call)
            self._handles.append(self._model.register_forward_pre_hook(on_call, with_kwargs=True))
        if is_hooked_in_training:
            self._handles += self._gradients.attach(self._model)
        if self.observing("normalized_outputs"):
            self._handles += [
                module.register_forward_hook(LocalHook(self._on_norm))
                for module in self._model.modules()
                if kind_of(module) is Kind.SCALE
            ]

    def _on_call(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._training:  # one step may hold several batches, not all of which have a mask
            self.arguments.clear()
        self.arguments.update(named_arguments(model, args, kwargs))

    def _on_pass(self) -> None:
        if self._gradients.were_dropped():
            self.discard()

    def _on_norm(self, norm: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        if args:
            for hook in self.hooks.values():
                hook.observe_norm(norm, args[0], output)


def calibrate(
    model: nn.Module,
    layers: Sequence[LayerWeight],
    kinds: StatisticKinds,
    calibration: Calibration,
    ranks: Ranks = ALONE,
    *,
    must_reach: bool = True,
) -> None:
    """Fill each layer's `statistics` from all the batches of all the ranks, in eval mode.

    The model's modes, buffers and gradients are left as they were.
    """
    stream = HookStream(model, kinds, training=False)
    stream.start(layers)
    gradient_hooks = stream.observing("gradient")
    weights = [hook.layer.ref.tensor for hook in gradient_hooks]
    device, count = device_of(model), 0
    try:
        with evaluating(model), unfused_attention(), _differentiating(model, weights):
            for given in calibration.read():
                batch = to_device(given, device)
                if isinstance(batch, Mapping):  # a user's `forward` may not call the whole model
                    stream.arguments.update(batch)
                outputs = calibration.run(model, batch)
                if weights:
                    loss = calibration.loss_of(outputs, batch)
                    gradients = torch.autograd.grad(loss, weights, allow_unused=True)
                    for hook, gradient in zip(gradient_hooks, gradients, strict=True):
                        if gradient is not None:
                            hook.observe_gradient(gradient)
                stream.commit()
                count += 1
        totals = stream.merge_ranks([hook.totals for hook in stream.hooks.values()], ranks)
        for layer, statistics in zip(stream.hooks, totals, strict=True):
            layer.statistics = statistics
    finally:
        stream.stop(layers)
    require_batches(sum(ranks.gather(count)))
    unreached = [layer.label for layer in layers if not has_data(layer.statistics, kinds)]
    if unreached and must_reach:
        raise unreached_error(unreached)


@contextmanager
def _differentiating(model: nn.Module, weights: Sequence[Tensor]) -> Iterator[None]:
    """Enable gradients only if there are weights to differentiate, and unfreeze those weights."""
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
