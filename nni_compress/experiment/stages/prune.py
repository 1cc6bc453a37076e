"""The `prune` stage, which runs a pruner with optional training before and during pruning."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from nni_compress.errors import ConfigError, inside, suggest
from nni_compress.experiment.job import Job
from nni_compress.experiment.reading import user_code
from nni_compress.experiment.reading.sections import Spec
from nni_compress.experiment.stages.base import Stage
from nni_compress.experiment.stages.log import RunLog
from nni_compress.experiment.stages.settings import PRUNER_ARGUMENTS
from nni_compress.experiment.stages.train import TrainStage
from nni_compress.pruners import oneshot
from nni_compress.pruners.agp import AGPPruner
from nni_compress.pruners.base import Pruner
from nni_compress.pruners.lottery import LotteryTicketPruner
from nni_compress.pruners.mask_set import finalize, held_masks, hold
from nni_compress.pruners.slim import SlimPruner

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


class PruneStage(Stage):
    def __init__(self, job: Job, settings: Spec) -> None:
        super().__init__(job, settings)
        self.pretraining, self.training = self._training("pretrain"), self._training("train")
        kind = _find_pruner(settings["pruner"])
        if self.training is None and issubclass(kind, AGPPruner | LotteryTicketPruner):
            raise ConfigError("this pruner cuts during training; add train: {epochs: ...} to it")
        self.pruner = kind(job.model, settings["config_list"], **self._arguments(kind))
        self.parts = {"pretrain": self.pretraining, "train": self.training, "pruner": self.pruner}

    def _training(self, key: str) -> TrainStage | None:
        with inside(key):
            return TrainStage(self.job, self.settings[key]) if key in self.settings else None

    def _arguments(self, kind: type[Pruner]) -> Spec:
        arguments = {key: self.settings[key] for key in PRUNER_ARGUMENTS if key in self.settings}
        for key, owner in _OWN_ARGUMENTS.items():
            if key in arguments and key not in inspect.signature(kind).parameters:
                raise ConfigError(f"{key!r} is only for `pruner: {owner}`; remove it", path=(key,))
        if arguments.get("penalty") and self.pretraining is None:
            raise ConfigError(
                "'penalty' acts before the cut; add pretrain: {epochs: ...} for it",
                path=("penalty",),
            )
        for key in ("pruning_algorithm", "schedule"):
            if isinstance(arguments.get(key), str) and ":" in arguments[key]:
                arguments[key] = user_code.import_attribute(arguments[key])
        trainer = self.training.trainer if self.training else None
        if trainer and issubclass(kind, LotteryTicketPruner):
            arguments["lr_scheduler"] = trainer.scheduler
        given = {"optimizer": trainer and trainer.optimizer, "dummy_input": self.job.dummy_input}
        return given | {"seed": self.job.seed} | arguments

    def run(self, log: RunLog) -> Iterator[None]:
        job, pruner, training = self.job, self.pruner, self.training
        # A lottery ticket pruner trains the dense model in round 0, so its copy is saved later.
        if not isinstance(pruner, LotteryTicketPruner):
            job.keep_dense()
        if self.pretraining:
            yield from self.pretraining.train_until(self.pretraining.epochs, log, "pretrain")
        pruner.compress(self._calibration(), forward=job.task.forward, loss=job.task.loss)
        if "metric_before_training" not in self.figures:
            self.figures["metric_before_training"] = job.shared_metric()
            log.sparsity(pruner.report())
            yield

        if training and isinstance(pruner, LotteryTicketPruner):
            waiting = pruner.get_prune_iterations()
            # Start one round early, because a resumed run may not have finished that round.
            for index in range(max(0, waiting.start - 1), waiting.stop):
                if index > 0:
                    job.keep_dense()
                if index in waiting:
                    pruner.prune_iteration_start()
                end = (index + 1) * training.epochs
                yield from training.train_until(end, log, f"round {index}", pruner)
        elif training:
            yield from training.train_until(
                training.epochs, log, "prune", pruner, pruner.update_epoch
            )

        self.record(pruner.report(), log)
        masks = held_masks(job.model) | pruner.masks
        # End the pruner's schedule, but keep its masks enforced in later stages.
        hold(finalize(job.model), masks)

    def _calibration(self) -> list[Any] | None:
        """Return this rank's calibration batches, or None if none are needed.

        They are needed if the masker uses statistics, and either the settings ask for calibration
        or there is no training to collect the statistics from.
        """
        count, job = self.settings.get("calibration"), self.job
        if count is None and not (self.training and self.training.epochs):
            count = self.settings.get("statistics_batch_num", 8)
        if count is None or not self.pruner.masker.statistics:
            return None
        return job.data.sample(count, job.seed)[job.ranks.rank :: job.ranks.size]


def _find_pruner(name: str) -> type[Pruner]:
    if ":" in name:
        kind = user_code.import_attribute(name)
        if isinstance(kind, type) and issubclass(kind, Pruner):
            return kind
        raise ConfigError(f"'pruner' is {name!r}, which is no subclass of Pruner", path=("pruner",))
    known = PRUNERS | {kind.__name__: kind for kind in PRUNERS.values()}
    if name not in known:
        raise ConfigError(
            f"'pruner' is {name!r}, which isn't one; {suggest(name, known)}", path=("pruner",)
        )
    return known[name]
