"""The training loop, with support for mixed precision and data parallelism."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from nni_compress.errors import ConfigError
from nni_compress.execution.batches import device_of, to_device
from nni_compress.execution.ranks import ALONE, Ranks
from nni_compress.support.progress import progress


class DivergedError(RuntimeError):
    """The training loss became NaN or infinite."""


@dataclass
class Trainer:
    """Trains a model one epoch at a time.

    Attributes:
        loss_of: `loss_of(model, batch)` returns the loss of a batch, which is already on the
            model's device.
        schedules_steps: If true, the scheduler advances after each step; otherwise, after each
            epoch.
        precision: The dtype for autocast, or None for no autocast. With float16, loss scaling is
            used as well.
        ranks: The processes that train together. If there are several, each must pass its own shard
            of every batch.
    """

    model: nn.Module
    loss_of: Callable[[nn.Module, Any], Tensor]
    optimizer: Optimizer
    scheduler: LRScheduler | None = None
    schedules_steps: bool = False
    precision: torch.dtype | None = None
    ranks: Ranks = ALONE

    def __post_init__(self) -> None:
        self._device = device_of(self.model)
        is_scaled = self.precision is torch.float16
        if is_scaled and isinstance(self.optimizer, torch.optim.LBFGS):
            raise ConfigError("LBFGS can't work with a scaled loss; use precision bf16 or fp32")
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=is_scaled)

    @cached_property
    def _parallel(self) -> nn.Module:
        return nn.parallel.DistributedDataParallel(self.model, find_unused_parameters=True)

    def run_epoch(self, batches: Iterable[Any], title: str) -> float:
        """Take one optimizer step on each batch, and return the mean loss."""
        model, losses = self._parallel if self.ranks.size > 1 else self.model, []
        for batch in progress(batches, title) if self.ranks.rank == 0 else batches:
            losses.append(self._step(model, to_device(batch, self._device)))
            if self.schedules_steps:
                self._advance_scheduler(losses[-1])
        if self.ranks.size > 1:
            # DDP broadcasts rank 0's buffers only before a forward pass, so the last pass may have
            # left them different on each rank.
            for buffer in self.model.buffers():
                buffer.copy_(self.ranks.broadcast(buffer, 0))
        mean = torch.stack(losses).float().mean()
        if not math.isfinite(mean):
            raise DivergedError(f"{title}: the loss is {float(mean)}; lower the learning rate")
        if not self.schedules_steps:
            self._advance_scheduler(mean)
        return float(mean)

    def _step(self, model: nn.Module, batch: Any) -> Tensor:
        losses = []

        # LBFGS requires a closure, and every other optimizer accepts one.
        def closure() -> Any:
            self.optimizer.zero_grad()
            with torch.autocast(self._device.type, self.precision, self.precision is not None):
                loss = self.loss_of(model, batch)
            self._scaler.scale(loss).backward()
            # The loss is averaged over the ranks, so that they all make the same decisions from it
            # (in a line search, a plateau scheduler or the check for divergence).
            losses.append(self.ranks.mean(loss.detach()))
            return losses[-1]

        if self._scaler.is_enabled():
            closure()
            self._scaler.step(self.optimizer)
            self._scaler.update()
        else:
            self.optimizer.step(closure)
        return losses[0]

    def _parts(self) -> dict[str, Any]:
        parts = {"optimizer": self.optimizer, "scheduler": self.scheduler, "scaler": self._scaler}
        return {name: part for name, part in parts.items() if part is not None}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])

    def _advance_scheduler(self, loss: Tensor) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(float(loss))
        elif self.scheduler is not None:
            self.scheduler.step()
