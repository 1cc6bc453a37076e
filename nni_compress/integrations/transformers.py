"""Pruning under the `Trainer` of transformers."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nni_compress.errors import ConfigError
from nni_compress.integrations.driver import PrunerDriver
from nni_compress.support.extras import require
from nni_compress.support.files import read_tensors, write_tensors

__all__ = ["PruningCallback"]

if TYPE_CHECKING:
    from transformers import TrainerCallback
else:
    _transformers = require("transformers", extra="transformers", purpose="this callback")
    TrainerCallback = _transformers.TrainerCallback


class PruningCallback(PrunerDriver, TrainerCallback):
    """Prunes during `Trainer.train`, logs the sparsity, and adds `pruner.pt` to the checkpoints.

    `PruningCallback(pruner_class, config_list, *, finalize=True, **pruner_kwargs)`
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        trainer, checkpoint = _running_trainer()
        handler = trainer.callback_handler
        # Loggers normally come before users' callbacks, and would then miss what `on_log` adds.
        handler.callbacks = sorted(handler.callbacks, key=lambda c: not isinstance(c, PrunerDriver))
        index = [c for c in handler.callbacks if isinstance(c, PrunerDriver)].index(self)
        self._file = f"pruner-{index + 1}.pt" if index else "pruner.pt"

        self._stored = self._read(checkpoint) if checkpoint and state.global_step else None
        self._epoch = int((state.epoch or 0) + 1e-6)
        self._begin(parts["model"], [parts["optimizer"]], [parts["lr_scheduler"]])
        if not isinstance(trainer.save_model, _SaveWithPruners):
            trainer.save_model = _SaveWithPruners(trainer)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._begin_epoch(self._epoch)
        self._epoch += 1

    def on_log(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if figures := self._figures():
            for logs in (parts["logs"], *state.log_history[-1:]):
                logs["sparsity"] = figures["sparsity"]

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint and self.pruner:
            # Under the last masks, the best weights would be a model that was never evaluated.
            self.pruner.load_state_dict(self._read(state.best_model_checkpoint))
        self._end()

    def write_state(self, checkpoint: Path, *, is_writer: bool) -> None:
        """Add the pruner's state to a checkpoint. All ranks call it, since masks may be sharded."""
        stored = self._state()
        if is_writer and stored:
            write_tensors(checkpoint / self._file, stored)

    def _read(self, checkpoint: str) -> Any:
        if not (path := Path(checkpoint, self._file)).exists():
            raise ConfigError(
                f"{str(checkpoint)!r} has no {self._file}, so pruning can't go on from it; resume "
                "from another, or start to prune its model by loading that with from_pretrained"
            )
        return read_tensors(path)


class _SaveWithPruners:
    """Stands in for a trainer's `save_model`, and adds the pruners' states to each checkpoint.

    The callbacks' `on_save` won't do. It isn't called for a just-in-time checkpoint, and it comes
    only after the folder was pushed to the hub and older checkpoints were deleted.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._save_model = trainer, trainer.save_model

    def __call__(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        self._save_model(output_dir, *args, **kwargs)
        if output_dir and Path(output_dir).name == f"checkpoint-{trainer.state.global_step}":
            for callback in trainer.callback_handler.callbacks:
                if isinstance(callback, PruningCallback):
                    callback.write_state(Path(output_dir), is_writer=trainer.args.should_save)


def _running_trainer() -> tuple[Any, str | None]:
    """Return the trainer that is calling us, and the checkpoint that it resumes from.

    This walks the call stack, because a trainer tells its callbacks neither. The checkpoint is only
    an argument of `Trainer.train`, and to ask users for it again would let the two disagree.
    """
    frame = inspect.currentframe()
    while frame is not None:
        trainer = frame.f_locals.get("self")
        if hasattr(trainer, "callback_handler") and "resume_from_checkpoint" in frame.f_locals:
            return trainer, frame.f_locals["resume_from_checkpoint"]
        frame = frame.f_back
    raise RuntimeError("PruningCallback works only inside Trainer.train() of transformers")
