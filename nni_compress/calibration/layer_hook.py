"""The hooks that feed one layer's statistics."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from nni_compress.calibration.statistic import Source, Statistic, StatisticKinds
from nni_compress.execution.models import LocalHook
from nni_compress.execution.precision import at_least_float32, full_precision
from nni_compress.execution.torch_private import (
    is_in_backward,
    version_of,
)
from nni_compress.layers.adapter import (
    adapter_for,
    host_of,
)
from nni_compress.layers.calls import ModuleCall
from nni_compress.layers.weight import Wrapper


class LayerHook:
    """Collects the statistics of one wrapper.

    What it sees is staged, and counts only once `commit` closes the batch or the optimizer step.

    Args:
        training: Whether the data comes from the user's own loop, where validation and
            recomputed passes must be told from training ones.
        on_pass: Called when a forward pass, other than a recomputed one, reaches the layer.
    """

    def __init__(
        self,
        model: nn.Module,
        wrapper: Wrapper,
        kinds: StatisticKinds,
        *,
        training: bool,
        on_pass: Callable[[], None],
    ) -> None:
        self.wrapper = wrapper
        self.totals = {name: kind(wrapper) for name, kind in kinds.items()}
        self.sources = {statistic.observes for statistic in self.totals.values()}
        self.batches = 0
        self._model, self._kinds, self._training = model, kinds, training
        self._on_pass = on_pass
        # Passes in eval mode are staged apart: they count only in a step that had no others.
        self._staged: dict[str, dict[bool, Statistic]] = {}
        self._seen_outside_backward = False
        self._latest_output: tuple[weakref.ref[Tensor], int] | None = None
        self._has_norm = False

    def attach(self) -> RemovableHandle | None:
        """Hook the layer, if any statistic needs its activations."""
        if self.sources <= {"gradient"}:
            return None
        host = host_of(self._model, self.wrapper.name)
        return host.register_forward_hook(LocalHook(self._on_forward), with_kwargs=True)

    def observe_gradient(self, gradient: Tensor) -> None:
        """Take in the unscaled gradient, shaped as the parameter is stored."""
        self._stage("gradient", self.wrapper.outputs_first(gradient.to_dense()))

    def observe_norm(self, norm: nn.Module, received: Tensor, output: Tensor) -> None:
        """Take in a BatchNorm's output, if it received this layer's own, unchanged."""
        if self._latest_output is None:
            return
        latest, version = self._latest_output
        if latest() is not received or version_of(received) != version:
            return
        if not self._has_norm:
            self._has_norm = True
            for name in self._names("normalized_outputs"):
                self._staged.pop(name, None)  # what was taken before the norm was known
        self._stage("normalized_outputs", adapter_for(norm).channels_last(output.detach()))

    def take_staged(self) -> dict[str, Statistic]:
        staged = {name: by_mode[max(by_mode)] for name, by_mode in self._staged.items()}
        self.discard()
        return staged

    def commit(self, batch: Mapping[str, Statistic]) -> None:
        """Count what was staged as one batch."""
        for name, statistic in batch.items():
            self.totals[name].merge(statistic)
        self.batches += batch.keys() == self.totals.keys()

    def merged(self, states: Sequence[Mapping[str, Any]]) -> dict[str, Statistic]:
        """The statistics of all ranks together, from their `state_dict`s by name."""
        merged: dict[str, Statistic] = {}
        for name, state in (item for by_name in states for item in by_name.items() if item[1]):
            part = self._kinds[name](self.wrapper)
            part.load_state_dict(state)
            if name not in merged:
                merged[name] = part
            elif not (self._training and part.observes == "gradient"):  # it is averaged already
                merged[name].merge(part)
        return merged

    def discard(self) -> None:
        """Forget what is staged."""
        self._staged = {}
        self._seen_outside_backward = False

    def _counts(self) -> bool:
        if not self._training:
            return True
        if not is_in_backward():
            self._on_pass()
        if not torch.is_grad_enabled():
            return False
        # Activation checkpointing runs a layer again during backward. The reentrant kind has
        # gradients enabled only then, the other kind both times.
        if is_in_backward():
            return not self._seen_outside_backward
        self._seen_outside_backward = True
        return True

    def _on_forward(
        self, host: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        self._latest_output = None
        if not self._counts():
            return

        adapter, call = adapter_for(host), ModuleCall(args, kwargs, result)
        attribute = self.wrapper.place.attribute

        @torch.no_grad()
        def activation(side: str) -> Tensor:
            if side == "outputs":
                return adapter.channels_last(adapter.output_of(attribute, call))
            if side == "inputs":
                return adapter.channels_last(adapter.input_of(attribute, call).tensor)
            view, leading = adapter.input_of(attribute, call).patches()
            return view.flatten(leading).flatten(0, leading - 1)

        for source in ("inputs", "patches"):
            if source in self.sources:
                self._stage(source, activation(source))
        if "outputs" in self.sources:
            self._stage("outputs", activation("outputs"))
        if "normalized_outputs" in self.sources:
            if not self._has_norm:
                self._stage("normalized_outputs", activation("outputs"))
            if isinstance(result, Tensor):
                self._latest_output = weakref.ref(result), version_of(result)

    def _names(self, source: Source) -> list[str]:
        return [name for name, total in self.totals.items() if total.observes == source]

    def _stage(self, source: Source, value: Tensor) -> None:
        mode = self._model.training
        with torch.no_grad(), full_precision(value.device):
            for name in self._names(source):
                by_mode = self._staged.setdefault(name, {})
                if mode not in by_mode:
                    by_mode[mode] = self._kinds[name](self.wrapper)
                by_mode[mode].update(at_least_float32(value.detach()))
