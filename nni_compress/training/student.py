"""Training a copy of a model without labels, and keeping it only if it is better."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from nni_compress.calibration.data import Calibration
from nni_compress.errors import ConfigError
from nni_compress.execution.batches import device_of, map_tensors
from nni_compress.execution.models import clean_copy
from nni_compress.execution.modes import evaluating, gradients_in_eval_mode, keeping_random_state
from nni_compress.execution.tensors import index_tensors
from nni_compress.pruners.mask_set import finalize, hold_zeros
from nni_compress.training.distillation import distillation_loss, hidden_errors, hidden_states
from nni_compress.training.loop import DivergedError, Trainer

_Item = TypeVar("_Item")
# Learning rates, relative to each parameter's root mean square. The second is tried only if the
# first diverges or brings no improvement.
_RATES: Sequence[float] = (2e-3, 2e-4)
_TRIAL, _SHORTEST_TRIAL = 8, 20  # a trial has one step in so many, and is made only if it has these
_HELD_OUT = 8  # one batch in this many is held out for validation
_ENOUGH_HELD_OUT = 16


def hold_out(batches: Sequence[_Item]) -> tuple[Sequence[_Item], Sequence[_Item]]:
    """Return the batches to train on, and those to judge on. A few must serve for both."""
    if len(batches) < _HELD_OUT // 2:
        return batches, batches
    step = max(_HELD_OUT, len(batches) // _ENOUGH_HELD_OUT)
    return [each for index, each in enumerate(batches) if index % step != 1], batches[1::step]


def to_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def better_copy(
    start: nn.Module,
    batches: Sequence[Any],
    loss_of: Callable[[nn.Module, Any], Tensor],
    steps: int,
    distance: Callable[[nn.Module], float],
) -> nn.Module:
    """Return a trained copy that has a smaller `distance`, or else `start` itself."""
    before = distance(start)

    def attempt(count: int, rate: float) -> nn.Module | None:
        with suppress(DivergedError):
            student = _distil(start, batches, loss_of, count, rate)
            return student if distance(student) < before else None
        return None

    # A model that is close already is only disturbed by the first rate. A short trial shows that.
    trial, rates = steps // _TRIAL, _RATES
    if trial >= _SHORTEST_TRIAL and attempt(trial, rates[0]) is None:
        rates = rates[1:]
    students = (attempt(steps, rate) for rate in rates)
    return next((student for student in students if student is not None), start)


def _distil(
    start: nn.Module,
    batches: Sequence[Any],
    loss_of: Callable[[nn.Module, Any], Tensor],
    steps: int,
    rate: float,
) -> nn.Module:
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
            order = list(itertools.islice(itertools.cycle(batches), steps))
            Trainer(student, loss_of, optimizer, scheduler, schedules_steps=True).run_epoch(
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
    training, held = hold_out(data.batches_on(device_of(model)))

    def losses(student: nn.Module, batch: Any) -> tuple[Tensor, list[Tensor]]:
        with torch.no_grad(), hidden_states(teacher, blocks.values()) as theirs:
            wanted = data.run(teacher, batch)
        with hidden_states(student, blocks) as ours:
            outputs = data.run(student, map_tensors(to_float32, batch))
        return distillation_loss(outputs, wanted, batch), hidden_errors(ours, theirs, blocks, batch)

    def loss_of(student: nn.Module, batch: Any) -> Tensor:
        at_outputs, inside = losses(student, batch)
        return at_outputs + sum(inside)

    @torch.no_grad()
    def distance(student: nn.Module) -> float:
        return sum(float(losses(student, batch)[0]) for batch in held)

    start = clean_copy(model).float().eval().requires_grad_()
    for table in (module for module in start.modules() if isinstance(module, nn.Embedding)):
        table.requires_grad_(False)
    with evaluating(teacher), keeping_random_state(start.parameters()):
        order = torch.randperm(len(training), generator=torch.Generator().manual_seed(0)).tolist()
        best = better_copy(start, [training[i] for i in order], loss_of, steps, distance)
    if best is start:
        return model
    result, learnt = clean_copy(model), index_tensors(best)
    for name, parameter in result.named_parameters():
        parameter.detach().copy_(learnt[name].tensor.detach())
    return result
