"""Pruning under Lightning's `Trainer`."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from nni_compress.config.entries import SELECTORS
from nni_compress.integrations.driver import PrunerDriver
from nni_compress.pruners.guard import zero_cut
from nni_compress.quantizers.qat import QATQuantizer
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

_SWAPPING = {"WeightAveraging"}  # its average is also what is validated and saved
_AVERAGING = {*_SWAPPING, "StochasticWeightAveraging"}


def _is_a(callback: Any, kinds: set[str]) -> bool:
    return any(kind.__name__ in kinds for kind in type(callback).__mro__)


class PruningCallback(PrunerDriver, Callback):
    """Prunes during `Trainer.fit`, logs the sparsity, and keeps its state in the checkpoints.

    `PruningCallback(pruner_class, config_list, *, finalize=True, **pruner_kwargs)`
    """

    @property
    def state_key(self) -> str:
        layers = [{key: e[key] for key in SELECTORS if key in e} for e in self._config_list]
        kind = {"quantizer": True} if issubclass(self._class, QATQuantizer) else {}
        return self._generate_state_key(layers=layers, **kind)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":  # a checkpoint's state is loaded after this
            self._stored = (self._state() or None) if trainer.global_step else None
            self.pruner = None
        # Weight averaging must act first, so that its result can be masked.
        trainer.callbacks = sorted(trainer.callbacks, key=lambda c: not _is_a(c, _AVERAGING))  # type: ignore[attr-defined]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._begin(pl_module, trainer.optimizers, schedulers)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._mask_average(trainer, _AVERAGING)  # for the epoch that updates BatchNorm's statistics
        self._begin_epoch(trainer.current_epoch)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        # A run that resumes from an epoch's last step isn't told when the next epoch starts.
        self._begin_epoch(trainer.current_epoch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pl_module.log_dict(self._figures(), reduce_fx="max", sync_dist=True)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._mask_average(trainer, _SWAPPING)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._mask_average(trainer, _AVERAGING)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._mask_average(trainer, _SWAPPING, checkpoint["state_dict"])

    def _mask_average(
        self, trainer: Trainer, kinds: set[str], weights: Mapping[str, Tensor] | None = None
    ) -> None:
        """Zero the cut weights, if a callback of these kinds may have put an average in place.

        An average remembers weights from before they were cut. It is in the model, or in `weights`.
        """
        is_averaged = any(_is_a(callback, kinds) for callback in trainer.callbacks)  # type: ignore[attr-defined]
        if is_averaged and (state := self._state()):
            weights = trainer.lightning_module.state_dict() if weights is None else weights
            for name, mask in state.get("masks", {}).items():
                if name in weights and name not in state["regrowing"]:
                    zero_cut(weights[name], mask.to(weights[name].device))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end()

    def state_dict(self) -> dict[str, Any]:
        return self._state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict and self.pruner is not None and self._stored is None:
            self.pruner.load_state_dict(state_dict)  # a tuner undoes its trial steps during a fit
        else:
            self._stored = state_dict or None

    def __getstate__(self) -> dict[str, Any]:
        """A pruner belongs to its own process, so a spawned one gets its state instead."""
        return vars(self) | {"pruner": None, "_stored": self._state() or None}
