"""Training a copy of a model without labels, and keeping it only if it is better."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.calibration.data import Calibration, hold_out
from nni_compress.errors import ConfigError
from nni_compress.execution.batches import Forward, device_of, map_tensors
from nni_compress.execution.models import clean_copy
from nni_compress.execution.modes import evaluating, gradients_in_eval_mode, keeping_random_state
from nni_compress.execution.tensors import index_tensors
from nni_compress.pruners.mask_set import finalize, hold_zeros
from nni_compress.training.distillation import Lesson, imitation_losses, lesson_of
from nni_compress.training.loop import DivergedError, Trainer

# Learning rates, relative to each parameter's root mean square. The second is tried only if the
# first diverges or brings no improvement.
_RATES: Sequence[float] = (2e-3, 2e-4)
_TRIAL, _SHORTEST_TRIAL = 8, 20  # a trial has one step in so many, and is made only if it has these
_ENOUGH_HELD_OUT = 16


class Course:
    """Batches on which a student imitates a teacher, of which some are held out to judge it.

    Args:
        teach: Returns the teacher's lesson for the batch with this index.
        blocks: The student's blocks that stand for the teacher's in those lessons.

    Attributes:
        training: The indices of the batches that aren't held out.
    """

    def __init__(
        self,
        batches: Sequence[Any],
        run: Forward,
        teach: Callable[[int], Lesson],
        blocks: Sequence[str] = (),
    ) -> None:
        self._batches, self._run, self._teach, self._blocks = batches, run, teach, blocks
        one_in = max(8, len(batches) // _ENOUGH_HELD_OUT)
        self.training, self._held = hold_out(range(len(batches)), one_in)

    def _losses(self, student: nn.Module, index: int) -> tuple[Tensor, list[Tensor]]:
        with torch.no_grad():
            theirs, batch = self._teach(index), self._batches[index]
        ours = lesson_of(student, self._blocks, partial(self._run, student, batch))
        return imitation_losses(ours, theirs, batch)

    def loss(self, student: nn.Module, index: int) -> Tensor:
        at_outputs, inside = self._losses(student, index)
        return at_outputs + sum(inside)

    @torch.no_grad()
    def distance(self, student: nn.Module) -> float:
        return sum(float(self._losses(student, index)[0]) for index in self._held)


def to_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def better_copy(start: nn.Module, course: Course, steps: int) -> nn.Module:
    """Return a trained copy that is closer to the teacher, or else `start` itself."""
    before = course.distance(start)

    def attempt(count: int, rate: float) -> nn.Module | None:
        with suppress(DivergedError):
            student = _distil(start, course, count, rate)
            return student if course.distance(student) < before else None
        return None

    # A model that is close already is only disturbed by the first rate. A short trial shows that.
    trial, rates = steps // _TRIAL, _RATES
    if trial >= _SHORTEST_TRIAL and attempt(trial, rates[0]) is None:
        rates = rates[1:]
    students = (attempt(steps, rate) for rate in rates)
    return next((student for student in students if student is not None), start)


def _distil(start: nn.Module, course: Course, steps: int, rate: float) -> nn.Module:
    """Return a copy of `start` trained with Adam, with a linear warm-up and a linear decay."""
    student = clean_copy(start)
    trained = {name: p for name, p in student.named_parameters() if p.requires_grad}
    if not trained:
        raise ConfigError("all of the model's parameters are frozen, so it can't be distilled")
    rates = (
        {"params": [p], "lr": rate * float(p.detach().square().mean().sqrt())}
        for p in trained.values()
    )
    optimizer = torch.optim.Adam(rates)
    warm_up = max(1, steps // 10)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, 1 - step / steps)
    )
    hold_zeros(student, trained)
    try:
        with torch.enable_grad(), gradients_in_eval_mode(student):
            order = list(itertools.islice(itertools.cycle(course.training), steps))
            Trainer(student, course.loss, optimizer, scheduler, schedules_steps=True).run_epoch(
                order, "distilling"
            )
    finally:
        finalize(student)
    return student


def imitate(
    model: nn.Module, teacher: nn.Module, blocks: Mapping[str, str], data: Calibration, steps: int
) -> nn.Module:
    """Return a copy that has learnt the teacher's outputs and hidden states, or else the model.

    Embeddings aren't trained, since a few thousand samples meet few of their rows.

    Args:
        blocks: For each block of the model, the teacher's block whose output it should give.
    """
    batches = data.batches_on(device_of(model))

    def teach(index: int) -> Lesson:
        return lesson_of(teacher, blocks.values(), partial(data.run, teacher, batches[index]))

    course = Course(map_tensors(to_float32, batches), data.run, teach, list(blocks))
    random.Random(0).shuffle(course.training)
    start = clean_copy(model).float().eval().requires_grad_()
    for table in (module for module in start.modules() if isinstance(module, nn.Embedding)):
        table.requires_grad_(False)
    with evaluating(teacher), keeping_random_state(start.parameters()):
        best = better_copy(start, course, steps)
    if best is start:
        return model
    result, learnt = clean_copy(model), index_tensors(best)
    for name, parameter in result.named_parameters():
        parameter.detach().copy_(learnt[name].tensor.detach())
    return result
