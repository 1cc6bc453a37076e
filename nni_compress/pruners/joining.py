"""Support for torch's `Join` context manager, for ranks with uneven numbers of batches."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Joinable, JoinHook

from nni_compress.pruners.watcher import TrainingWatcher


class JoinablePruner(Joinable, JoinHook):
    """Lets a rank that has run out of batches take part in the pruner's collective operations.

    `Join` calls `main_hook` on such a rank once for each step that the other ranks still make.
    """

    def __init__(self, watcher: TrainingWatcher) -> None:
        super().__init__()
        self._watcher = watcher

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return self

    def main_hook(self) -> None:
        self._watcher.follow_step()

    @property
    def join_device(self) -> torch.device:
        return self._watcher.ranks.device

    @property
    def join_process_group(self) -> Any:
        return self._watcher.ranks.group or dist.group.WORLD
