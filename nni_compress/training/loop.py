"""One epoch of training."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from nni_compress.batches import device_of, to_device
from nni_compress.progress import progress


class DivergedError(RuntimeError):
    """The loss stopped being a number."""


@dataclass
class Trainer:
    """A model with what trains it.

    Attributes:
        loss_of: `loss_of(model, batch)`, for a batch that is on the model's device.
        schedules_steps: Whether the scheduler advances after each step, or after each epoch.
    """

    model: nn.Module
    loss_of: Callable[[nn.Module, Any], Tensor]
    optimizer: Optimizer
    scheduler: LRScheduler | None = None
    schedules_steps: bool = False

    def run_epoch(self, batches: Iterable[Any], title: str) -> float:
        """Take one step on each batch, and return the mean loss."""
        device = device_of(self.model)
        losses = []
        for batch in progress(batches, title):
            losses.append(self._step(to_device(batch, device)))
            if self.schedules_steps:
                self._advance_scheduler(losses[-1])
        mean = torch.stack(losses).float().mean()
        if not math.isfinite(mean):
            raise DivergedError(f"{title}: the loss is {float(mean)}; lower the learning rate")
        if not self.schedules_steps:
            self._advance_scheduler(mean)
        return float(mean)

    def _step(self, batch: Any) -> Tensor:
        losses = []

        def closure() -> Any:  # LBFGS needs one, and every other optimizer takes one
            self.optimizer.zero_grad()
            loss = self.loss_of(self.model, batch)
            loss.backward()
            losses.append(loss.detach())
            return loss

        self.optimizer.step(closure)
        return losses[0]

    def _advance_scheduler(self, loss: Tensor) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(float(loss))
        elif self.scheduler is not None:
            self.scheduler.step()
