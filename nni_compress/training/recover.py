"""Recovering accuracy after pruning, using only unlabelled batches."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from nni_compress.calibration.data import Calibration
from nni_compress.config import values
from nni_compress.errors import ConfigError
from nni_compress.execution.batches import Forward, device_of, map_tensors, to_device
from nni_compress.execution.models import clean_copy, unwrap
from nni_compress.execution.modes import entry_point, evaluating, keeping_random_state
from nni_compress.execution.tensors import index_tensors
from nni_compress.execution.watching import hooked
from nni_compress.layers.adapter import kind_of
from nni_compress.layers.layout import Kind
from nni_compress.layers.obstacles import refuse_quantized
from nni_compress.support.interrupts import uninterrupted
from nni_compress.training.distillation import Lesson, distilled_output
from nni_compress.training.student import Course, better_copy, to_float32

_Model = TypeVar("_Model", bound=nn.Module)


@entry_point("recovering")
def recover(
    model: _Model,
    calibration: Iterable[Any],
    *,
    teacher: nn.Module | None = None,
    steps: int = 0,
    forward: Forward | None = None,
) -> _Model:
    """Re-estimate BatchNorm statistics, and optionally distil from a teacher, in place.

    Weights that are zero stay zero. The work is done on a copy, in at least float32, so an error or
    Ctrl-C leaves the model as it was.

    Args:
        calibration: Batches, as for `Pruner.compress`. They need no labels.
        teacher: The dense model. The model learns to imitate its logits, or its first output if it
            has no logits. Changes are kept only if they bring the model closer to the teacher on
            held-out batches. With fewer than four batches, none is held out and all are used for
            this check.
        steps: The number of optimizer steps of distillation.

    Returns:
        The model that was passed in.

    Examples:
        >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))
        >>> batches = list(torch.randn(256, 8).split(32))
        >>> small = nc.auto_compress(model, batches[0], batches, macs=0.25).model
        >>> nc.recover(small, batches, teacher=model, steps=20) is small
        True
    """
    refuse_quantized(original := unwrap(model), "training")
    if (values.check(steps, values.integer(0), "steps") > 0) != (teacher is not None):
        raise ConfigError("distillation needs both teacher=... and steps=...; give both or neither")
    if teacher is not None and unwrap(teacher, "teacher") is original:
        raise ConfigError("the teacher is the model itself; deepcopy the model before pruning it")
    if any(parameter.is_inference() for parameter in original.parameters()):
        raise ConfigError("the model was created in torch.inference_mode; recover a deepcopy")
    calibration_data = Calibration(calibration, forward)
    batches, run = calibration_data.batches_on(device_of(model)), calibration_data.run

    student, widened = clean_copy(original), batches
    if any(parameter.itemsize < 4 for parameter in student.parameters()):
        student, widened = student.float(), map_tensors(to_float32, batches)
    with keeping_random_state(student.parameters()):
        if teacher is None:
            _estimate_norms(student.eval(), widened, run)
        else:
            with evaluating(teacher), torch.no_grad():
                targets = [
                    distilled_output(run(teacher, to_device(b, device_of(teacher))))[1].cpu()
                    for b in batches
                ]
            course = Course(widened, run, lambda index: Lesson(targets[index]))
            # A refit may have folded a bias correction into a BatchNorm's running mean, so
            # re-estimated statistics aren't always better.
            estimated = clean_copy(student.eval())
            _estimate_norms(estimated, [widened[index] for index in course.training], run)
            student = better_copy(min(student, estimated, key=course.distance), course, steps)

    before, after = index_tensors(original), index_tensors(student)
    results = {ref: after[name].tensor.detach().to(ref.tensor) for name, ref in before.items()}
    for ref, value in results.items():
        if not value.isfinite().all() and ref.tensor.isfinite().all():
            raise ConfigError(
                f"{ref.name!r} would become NaN or infinite; look for those in the data"
            )
    with uninterrupted():
        for ref, value in results.items():
            if value.shape == ref.tensor.shape and not value.equal(ref.tensor):
                ref.tensor.detach().copy_(value)
    return model


@torch.no_grad()
def _estimate_norms(model: nn.Module, batches: Sequence[Any], run: Forward) -> None:
    """Re-estimate each BatchNorm's running statistics, weighting each batch by its size."""
    seen: dict[nn.Module, int] = {}

    def set_momentum(norm: nn.Module, args: tuple[Tensor, ...], _: Any) -> None:
        count = args[0].numel() // args[0].shape[1]
        norm.training = count > 1  # a single sample has no variance
        if norm.training:
            seen[norm] = seen.get(norm, 0) + count
            norm.momentum = count / seen[norm]  # type: ignore[assignment]

    norms = [m for m in model.modules() if kind_of(m) is Kind.SCALE]
    with hooked(norms, set_momentum):
        for batch in batches if norms else ():
            run(model, batch)
    model.eval()
