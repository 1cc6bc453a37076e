"""The forward hook that feeds one layer's statistics while the model runs in the ordinary way."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from nni_compress.calibration.collector import Collector
from nni_compress.calibration.statistic import Statistic, StatisticKinds
from nni_compress.execution.models import LocalHook
from nni_compress.execution.torch_private import is_in_backward, version_of
from nni_compress.execution.watching import Intercepting
from nni_compress.layers.adapter import adapter_for, has_own_forward, host_of, parse_call
from nni_compress.layers.calls import LayerInput, ModuleCall
from nni_compress.layers.weight import LayerWeight


class LayerHook:
    """Collects one layer's statistics from forward passes and gradients.

    What it sees is *staged* first, and is added to the totals only when `commit` ends the batch or
    the optimizer step. That way a step that overflowed can be left out.

    Args:
        arguments: The arguments of the model's latest call, which the caller keeps up to date.
        training: Whether the passes come from the user's own loop. Then those for validation, and
            those that activation checkpointing repeats, must not count.
        on_pass: Called when a forward pass that isn't such a repeat reaches the layer.

    Attributes:
        batches: The number of batches or steps in the totals.
    """

    def __init__(
        self,
        model: nn.Module,
        layer: LayerWeight,
        kinds: StatisticKinds,
        arguments: Mapping[str, Any],
        *,
        training: bool,
        on_pass: Callable[[], None],
    ) -> None:
        self.layer = layer
        self.totals = {name: kind(layer) for name, kind in kinds.items()}
        self.sources = {statistic.observes for statistic in self.totals.values()}
        self.batches = 0
        self._model, self._kinds, self._arguments = model, kinds, arguments
        self._training, self._on_pass = training, on_pass
        # Passes in training mode and in eval mode are staged apart, by the value of `training`.
        self._staged: dict[bool, Collector] = {}
        self._seen_outside_backward = False
        self._latest_output: tuple[weakref.ref[Tensor], int] | None = None
        self._has_norm = False
        # What the weight was applied to, and the result, in a layer whose code may change those.
        self._product: tuple[LayerInput, Tensor] | None = None

    def attach(self) -> list[RemovableHandle]:
        """Hook the layer, unless its statistics need only gradients."""
        if self.sources <= {"gradient"}:
            return []
        host = host_of(self._model, self.layer.name)
        handles = [host.register_forward_hook(LocalHook(self._on_forward), with_kwargs=True)]
        if has_own_forward(host):
            mode = ExitStack()

            def enter(*_: Any) -> None:
                mode.enter_context(Intercepting(self._note_product))

            leave = LocalHook(lambda *_: mode.close())
            handles.append(host.register_forward_pre_hook(LocalHook(enter)))
            handles.append(host.register_forward_hook(leave, prepend=True, always_call=True))
        return handles

    def observe_gradient(self, gradient: Tensor) -> None:
        self._collector().add_gradient(gradient)

    def observe_norm(self, norm: nn.Module, received: Tensor, output: Tensor) -> None:
        """Take in a BatchNorm's output, if its input was this layer's output, unchanged."""
        if self._latest_output is None:
            return
        latest, version = self._latest_output
        if latest() is not received or version_of(received) != version:
            return
        if not self._has_norm:  # what was staged before we knew of the norm wasn't normalised
            self._has_norm = True
            for collector in self._staged.values():
                collector.reset("normalized_outputs")
        output = adapter_for(norm).channels_last(output)
        self._collector().add_output("normalized_outputs", output, self._arguments)

    def take_staged(self) -> dict[str, Statistic]:
        """Remove and return what is staged. Passes in eval mode count if there were no others."""
        staged: dict[str, Statistic] = {}
        for _, collector in sorted(self._staged.items()):
            staged |= {name: collector.statistics[name] for name in sorted(collector.updated)}
        self.discard()
        return staged

    def commit(self, batch: Mapping[str, Statistic]) -> None:
        """Add one batch's statistics to the totals."""
        for name, statistic in batch.items():
            self.totals[name].merge(statistic)
        if batch.keys() == self.totals.keys():
            self.batches += 1

    def merged(self, states: Sequence[Mapping[str, Any]]) -> dict[str, Statistic]:
        """Merge the statistics of all ranks, given each rank's `state_dict`s by name."""
        merged: dict[str, Statistic] = {}
        for name, state in (item for by_name in states for item in by_name.items() if item[1]):
            part = self._kinds[name](self.layer)
            part.load_state_dict(state)
            if name not in merged:
                merged[name] = part
            elif not (self._training and part.observes == "gradient"):  # DDP has averaged those
                merged[name].merge(part)
        return merged

    def discard(self) -> None:
        """Forget what is staged."""
        self._staged = {}
        self._seen_outside_backward = False

    def _collector(self) -> Collector:
        if self._model.training not in self._staged:
            self._staged[self._model.training] = Collector(self._model, self.layer, self._kinds)
        return self._staged[self._model.training]

    def _pass_counts(self) -> bool:
        if not self._training:
            return True
        if not is_in_backward():
            self._on_pass()
        if not torch.is_grad_enabled():
            return False
        # Activation checkpointing runs a layer a second time, during backward. The reentrant kind
        # enables gradients only the second time, and the other kind both times.
        if is_in_backward():
            return not self._seen_outside_backward
        self._seen_outside_backward = True
        return True

    def _note_product(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        call = parse_call(getattr(func, "__name__", ""), args, kwargs)
        if call is not None and call.weight is self.layer.ref.tensor:
            self._product = call.input, result
        return result

    def _on_forward(
        self, host: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        self._latest_output = None
        seen, self._product = self._product, None
        if self._pass_counts():
            real_tokens = partial(self._collector().real_samples, arguments=self._arguments)
            received, result = seen or (None, result)
            self._observe_call(host, ModuleCall(args, kwargs, result, real_tokens), received)

    @torch.no_grad()
    def _observe_call(self, host: nn.Module, call: ModuleCall, received: LayerInput | None) -> None:
        adapter, attribute = adapter_for(host), self.layer.place.attribute
        collector = self._collector()
        if self.sources & {"inputs", "patches"}:
            collector.add_input(received or adapter.input_of(attribute, call), self._arguments)
        if self.sources & {"outputs", "normalized_outputs"}:
            output = adapter.channels_last(adapter.output_of(attribute, call))
            collector.add_output("outputs", output, self._arguments)
            if not self._has_norm:
                collector.add_output("normalized_outputs", output, self._arguments)
            if "normalized_outputs" in self.sources and isinstance(call.result, Tensor):
                self._latest_output = weakref.ref(call.result), version_of(call.result)
