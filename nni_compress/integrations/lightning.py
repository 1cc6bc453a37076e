"""Pruning under Lightning's `Trainer`."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

from nni_compress.config.entries import SELECTORS
from nni_compress.integrations.driver import PrunerDriver
from nni_compress.support.extras import require

__all__ = ["PruningCallback"]

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    # It is published under two names, and each trainer takes only its own package's callbacks.
    _NAMES = ("lightning.pytorch", "pytorch_lightning")
    _FOUND = [name for name in _NAMES if importlib.util.find_spec(name.partition(".")[0])]
    _PACKAGES = [require(n, extra="lightning", purpose="this callback") for n in _FOUND or _NAMES]
    Callback = type("Callback", tuple(package.Callback for package in _PACKAGES), {})


class PruningCallback(PrunerDriver, Callback):
    """Prunes during `Trainer.fit`, logs the sparsity, and keeps its state in the checkpoints.

    `PruningCallback(pruner_class, config_list, *, finalize=True, **pruner_kwargs)`
    """

    @property
    def state_key(self) -> str:
        layers = [{key: e[key] for key in SELECTORS if key in e} for e in self._config_list]
        return self._generate_state_key(layers=layers)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":  # a checkpoint's state is loaded after this
            self._stored = (self._state() or None) if trainer.global_step else None
            self.pruner = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._begin(pl_module, trainer.optimizers, schedulers)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin_epoch(trainer.current_epoch)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        # A run that resumes from an epoch's last step isn't told when the next epoch starts.
        self._begin_epoch(trainer.current_epoch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pl_module.log_dict(self._figures(), reduce_fx="max", sync_dist=True)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end()

    def state_dict(self) -> dict[str, Any]:
        return self._state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stored = state_dict or None

    def __getstate__(self) -> dict[str, Any]:
        """A pruner belongs to its own process, so a spawned one gets its state instead."""
        return vars(self) | {"pruner": None, "_stored": self._state() or None}
