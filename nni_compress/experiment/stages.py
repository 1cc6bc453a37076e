"""What each kind of stage does, through the same interface that Python users have."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from nni_compress.deploy.shrink import shrink
from nni_compress.errors import ConfigError, suggest
from nni_compress.experiment import user_code
from nni_compress.experiment.data import Data
from nni_compress.experiment.log import RunLog
from nni_compress.experiment.optimizers import make_trainer
from nni_compress.experiment.spec import PRUNER_ARGUMENTS, Spec, inside
from nni_compress.model_state import clean_copy
from nni_compress.pruners import oneshot
from nni_compress.pruners.agp import AGPPruner
from nni_compress.pruners.base import Pruner
from nni_compress.pruners.lottery import LotteryTicketPruner
from nni_compress.pruners.mask_set import finalize, guarded_names, hold_zeros
from nni_compress.pruners.slim import SlimPruner
from nni_compress.training import task
from nni_compress.training.loop import Trainer
from nni_compress.training.recover import recover

PRUNERS: dict[str, type[Pruner]] = {
    "oneshot": oneshot.OneshotPruner,
    "agp": AGPPruner,
    "lottery": LotteryTicketPruner,
    "level": oneshot.LevelPruner,
    "l1": oneshot.L1FilterPruner,
    "l2": oneshot.L2FilterPruner,
    "fpgm": oneshot.FPGMPruner,
    "slim": SlimPruner,
    "taylorfo": oneshot.TaylorFOWeightFilterPruner,
    "apoz": oneshot.ActivationAPoZRankFilterPruner,
    "mean_activation": oneshot.ActivationMeanRankFilterPruner,
}
_OWN_ARGUMENTS = {"regrow": "agp", "schedule": "agp", "penalty": "slim", "reset_weights": "lottery"}


@dataclass
class Job:
    """What the stages of a run work on."""

    model: nn.Module
    data: Data
    dummy_input: Any
    seed: int
    pruner: Pruner | None = None  # the latest, whose masks hold through later training
    dense: nn.Module | None = None  # a copy from before the first cut, if a stage will distil

    def trainer(self, settings: Spec) -> Trainer:
        return make_trainer(self.model, settings, self.data.steps_per_epoch())

    def metric(self) -> float:
        """The accuracy to watch during a run: on the validation data, if there is any."""
        data = self.data
        return task.accuracy(self.model, data.test if data.validation is None else data.validation)

    def train_epoch(self, trainer: Trainer, title: str, log: RunLog) -> None:
        self.model.train()
        figures = {"loss": trainer.run_epoch(self.data.train, title), "metric": self.metric()}
        log.epoch(title, figures, self.pruner.report() if self.pruner else None)


class TrainStage:
    """Making a stage checks its settings against the model, and changes nothing."""

    compresses = False

    def __init__(self, job: Job, settings: Spec) -> None:
        self.job, self.epochs = job, settings["epochs"]
        self.trainer = job.trainer(settings)

    def titles(self, name: str) -> Iterable[str]:
        return (f"{name} epoch {epoch + 1}/{self.epochs}" for epoch in range(self.epochs))

    def run(self, log: RunLog, name: str = "train") -> Spec:
        for title in self.titles(name):
            self.job.train_epoch(self.trainer, title, log)
        return {}


class PruneStage:
    compresses = True

    def __init__(self, job: Job, settings: Spec) -> None:
        self.job, self.settings = job, settings
        self.pretraining, self.training = self._training("pretrain"), self._training("train")
        kind = _find_pruner(settings["pruner"])
        if self.training is None and issubclass(kind, AGPPruner | LotteryTicketPruner):
            raise ConfigError("this pruner cuts during training; add train: {epochs: ...} to it")
        self.pruner = kind(job.model, settings["config_list"], **self._arguments(kind))

    def _training(self, key: str) -> TrainStage | None:
        with inside(key):
            return TrainStage(self.job, self.settings[key]) if key in self.settings else None

    def _arguments(self, kind: type[Pruner]) -> Spec:
        arguments = {key: self.settings[key] for key in PRUNER_ARGUMENTS if key in self.settings}
        for key, owner in _OWN_ARGUMENTS.items():
            if key in arguments and key not in inspect.signature(kind).parameters:
                raise ConfigError(f"{key!r} is only for `pruner: {owner}`; remove it")
        if arguments.get("penalty") and self.pretraining is None:
            raise ConfigError("'penalty' acts before the cut; add pretrain: {epochs: ...} for it")
        for key in ("pruning_algorithm", "schedule"):
            if isinstance(arguments.get(key), str) and ":" in arguments[key]:
                arguments[key] = user_code.import_attribute(arguments[key])
        trainer = self.training.trainer if self.training else None
        if trainer and issubclass(kind, LotteryTicketPruner):
            arguments["lr_scheduler"] = trainer.scheduler
        given = {"optimizer": trainer and trainer.optimizer, "dummy_input": self.job.dummy_input}
        return given | {"seed": self.job.seed} | arguments

    def run(self, log: RunLog) -> Spec:
        job, pruner = self.job, self.pruner
        if self.pretraining:
            self.pretraining.run(log, "pretrain")
        pruner.compress(self._calibration(), forward=task.forward, loss=task.loss)
        job.pruner = pruner
        figures = {"metric_before_training": job.metric()}
        log.sparsity(pruner.report())

        if self.training and isinstance(pruner, LotteryTicketPruner):
            for index in pruner.get_prune_iterations():
                pruner.prune_iteration_start()
                self.training.run(log, f"round {index}")
        elif self.training:
            for epoch, title in enumerate(self.training.titles("prune")):
                pruner.update_epoch(epoch)
                job.train_epoch(self.training.trainer, title, log)
        log.say(f"\n{pruner.report()}\n")
        return figures

    def _calibration(self) -> list[Any] | None:
        """Batches, if they were asked for, or if no training will bring the statistics."""
        count = self.settings.get("calibration")
        if count is None and not (self.training and self.training.epochs):
            count = self.pruner.statistics_batch_num
        if count is None or not self.pruner.masker.statistics:
            return None
        return list(itertools.islice(self.job.data.train, count))


class ShrinkStage:
    compresses = True

    def __init__(self, job: Job, settings: Spec) -> None:
        self.job, self.settings = job, settings

    def run(self, log: RunLog) -> Spec:
        job = self.job
        masked = guarded_names(job.model)
        result = shrink(finalize(job.model), job.dummy_input, **self.settings)
        job.model, job.pruner = result.model, None
        hold_zeros(job.model, masked)  # or later training would fill in those that are left
        log.say(f"{result.report}\n")
        return {}


class RecoverStage:
    compresses = False

    def __init__(self, job: Job, settings: Spec) -> None:
        self.job, self.settings = job, settings

    def run(self, log: RunLog) -> Spec:
        job, steps = self.job, self.settings["steps"]
        batches = itertools.islice(job.data.train, self.settings["calibration"])
        teacher = (job.dense or clean_copy(job.model)) if steps else None
        recover(job.model, batches, teacher=teacher, steps=steps, forward=task.forward)
        log.say(f"recover  metric {job.metric():.4f}\n")
        return {}


def _find_pruner(name: str) -> type[Pruner]:
    if ":" in name:
        kind = user_code.import_attribute(name)
        if isinstance(kind, type) and issubclass(kind, Pruner):
            return kind
        raise ConfigError(f"'pruner' is {name!r}, which is no subclass of Pruner")
    known = PRUNERS | {kind.__name__: kind for kind in PRUNERS.values()}
    if name not in known:
        raise ConfigError(f"'pruner' is {name!r}, which isn't one; {suggest(name, known)}")
    return known[name]


STAGES: dict[str, type[TrainStage | PruneStage | ShrinkStage | RecoverStage]] = {
    "train": TrainStage,
    "prune": PruneStage,
    "shrink": ShrinkStage,
    "recover": RecoverStage,
}
