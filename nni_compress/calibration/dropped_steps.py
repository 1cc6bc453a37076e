"""Noticing that an optimizer step was skipped.

After an overflow, `GradScaler` doesn't call an ordinary optimizer at all, so no hook tells us. But
the gradients do: when the next pass begins, they aren't finite or have been set to zero.
"""

from __future__ import annotations

import weakref

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from nni_compress.execution.sharding import local_shard
from nni_compress.execution.torch_private import stored_values


class LatestGradients:
    """Holds on to the gradients of the latest backward pass, even through `zero_grad`."""

    def __init__(self) -> None:
        self._held: dict[int, Tensor] = {}

    def attach(self, model: nn.Module) -> list[RemovableHandle]:
        watcher = weakref.ref(self)  # the garbage collector can't see a cycle through these hooks

        def hold(parameter: Tensor) -> None:
            if (alive := watcher()) is not None and parameter.grad is not None:
                alive.hold(parameter, parameter.grad)

        trained = (parameter for parameter in model.parameters() if parameter.requires_grad)
        return [parameter.register_post_accumulate_grad_hook(hold) for parameter in trained]

    def hold(self, parameter: Tensor, gradient: Tensor) -> None:
        self._held[id(parameter)] = gradient

    def forget(self) -> None:
        self._held = {}

    def were_dropped(self) -> bool:
        """Tell whether the latest gradients can no longer lead to a step. All ranks agree on it."""
        parts = [local_shard(stored_values(g)) for g in self._held.values()]
        self.forget()
        peaks = [part.abs().max().float().cpu() for part in parts if part.numel()]
        return bool(peaks) and not 0 < torch.stack(peaks).max() < torch.inf
