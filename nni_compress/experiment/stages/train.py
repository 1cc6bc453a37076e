"""Training, by itself or as a part of pruning."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from operator import length_hint
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError, inside
from nni_compress.execution.batches import split_labels
from nni_compress.execution.outputs import LOGITS
from nni_compress.experiment.job import Job
from nni_compress.experiment.reading.sections import Spec
from nni_compress.experiment.stages.base import Stage
from nni_compress.experiment.stages.log import RunLog
from nni_compress.experiment.stages.optimizers import (
    make_optimizer,
    make_scheduler,
    steps_per_batch,
)
from nni_compress.layers.blocks import outermost_stacks
from nni_compress.pruners.base import Pruner
from nni_compress.training.distillation import imitation_losses, lesson_of
from nni_compress.training.loop import Trainer
from nni_compress.training.task import labelled

_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class _FirstBatches:
    """At most `count` batches of each pass. Shuffled data gives other ones each time."""

    batches: Iterable[Any]
    count: int

    def __iter__(self) -> Iterator[Any]:
        return islice(self.batches, self.count)

    def __len__(self) -> int:
        return min(self.count, length_hint(self.batches, self.count))


class TrainStage(Stage):
    """Trains the model for a number of epochs.

    `done` counts the finished epochs. It can exceed `epochs`, because lottery ticket pruning
    repeats the training in each round.
    """

    def __init__(self, job: Job, settings: Spec) -> None:
        super().__init__(job, settings)
        self.epochs, self.done = settings["epochs"], 0
        self._batches = job.data.train_part(job.ranks)
        if "steps_per_epoch" in settings:
            self._batches = _FirstBatches(self._batches, settings["steps_per_epoch"])
        if len(split_labels(job.batch)[1]) < job.ranks.size:
            raise ConfigError(f"{job.ranks.size} ranks share each batch; raise data.batch_size")
        with inside("optimizer"):
            optimizer = make_optimizer(job.model, settings["optimizer"])
        precision = _PRECISIONS.get(settings.get("precision", ""))
        self.trainer = Trainer(
            job.model, self._loss, optimizer, precision=precision, ranks=job.ranks
        )
        self.parts = {"trainer": self.trainer}
        if "scheduler" in settings:
            with inside("scheduler"):
                by_step, length = steps_per_batch(settings["scheduler"]), None
                with suppress(TypeError):  # data without a length
                    steps = len(self._batches) if by_step else 1  # type: ignore[arg-type]
                    length = max(1, self.epochs) * steps
                self.trainer.scheduler = make_scheduler(optimizer, settings["scheduler"], length)
                self.trainer.schedules_steps = by_step

    @cached_property
    def _matched_blocks(self) -> list[str]:
        """The blocks that imitate their namesakes: those of the stacks that have lost none."""
        if self.job.dense is None or "hidden" not in self.settings["distill"]:
            return []
        theirs = outermost_stacks(self.job.dense)
        stacks = (stack for stack in outermost_stacks(self.job.model) if stack in theirs)
        return [name for stack in stacks for name in stack]

    def _loss(self, model: nn.Module, batch: Any) -> Tensor:
        task, dense, distill = self.job.task, self.job.dense, self.settings.get("distill")
        smoothing = self.settings.get("label_smoothing", 0.0)
        if distill is None or dense is None:
            return task.loss(task.forward(model, batch), batch, smoothing)
        blocks, (inputs, labels) = self._matched_blocks, split_labels(batch)
        ours = lesson_of(self.job.model, blocks, partial(task.forward, model, batch))
        loss = task.loss(ours.outputs, batch, smoothing)
        with torch.no_grad():
            theirs = lesson_of(dense, blocks, partial(task.forward, dense.eval(), batch))
        if task.own_loss is None:  # the outputs are logits; compare them at labelled positions
            ours, theirs = (
                each._replace(outputs={LOGITS: labelled(each.outputs, labels)[0]})
                for each in (ours, theirs)
            )
        imitation, errors = imitation_losses(ours, theirs, inputs, distill["temperature"])
        if "hidden" in distill:
            if not errors:
                raise ConfigError(
                    "distill: 'hidden' needs a stack of blocks that has kept its depth and its "
                    "width, and this model has none; remove it"
                )
            imitation = imitation + distill["hidden"] * sum(errors)
        return torch.lerp(loss, imitation.to(loss), distill["weight"])

    def run(self, log: RunLog) -> Iterator[None]:
        return self.train_until(self.epochs, log, "train")

    def train_until(
        self,
        done: int,
        log: RunLog,
        name: str,
        pruner: Pruner | None = None,
        before_epoch: Callable[[int], None] = lambda epoch: None,
    ) -> Iterator[None]:
        """Train until `done` epochs have finished in total, yielding after each epoch."""
        while self.done < done:
            epoch = self.done % self.epochs
            title = f"{name} epoch {epoch + 1}/{self.epochs}"
            before_epoch(epoch)
            self.job.model.train()
            loss = self.trainer.run_epoch(self._batches, title)
            figures = {"loss": loss, "metric": self.job.shared_metric()}
            log.epoch(title, figures, self.job.model, pruner.report() if pruner else None)
            self.done += 1
            yield

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"done": self.done}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.done = state["done"]
