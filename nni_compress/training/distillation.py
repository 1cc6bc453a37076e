"""The losses with which a compressed model learns to imitate its teacher."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from nni_compress.errors import ConfigError
from nni_compress.execution.batches import tensors_in
from nni_compress.execution.outputs import LOGITS, predictions
from nni_compress.execution.padding import without_padding
from nni_compress.execution.watching import hooked


def kd_loss(logits: Tensor, teacher_logits: Tensor, temperature: float = 1.0) -> Tensor:
    """Return `T^2 * KL(softmax(teacher / T) || softmax(student / T))` (Hinton et al., 2015).

    The classes are the last dimension, and the result is the mean over all others.
    """
    student, teacher = (
        (x.float() / temperature).log_softmax(-1).flatten(0, -2) for x in (logits, teacher_logits)
    )
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True) * temperature**2


def distilled_output(outputs: Any) -> tuple[str, Tensor]:
    """Return the output that is imitated, with its path: the logits, or else the first."""
    for path, tensor in predictions(outputs).items():
        if tensor.ndim:
            return path, tensor
    raise ConfigError("the model has no output to distil; let forward=... return one")


def distillation_loss(
    outputs: Any, teacher_outputs: Any, batch: Any, temperature: float = 1.0
) -> Tensor:
    """Return `kd_loss` for an output called `logits`, and the mean squared error for any other.

    Padding is left out. Logits with a single column, or with the classes of an image's pixels in
    the second dimension, also get the squared error.
    """
    path, student = distilled_output(outputs)
    teacher = distilled_output(teacher_outputs)[1].to(student)
    if student.shape != teacher.shape:
        raise ConfigError(
            f"the teacher's output is {list(teacher.shape)}, and the model's {list(student.shape)}"
        )
    student, teacher = without_padding(student, batch), without_padding(teacher, batch)
    if path == LOGITS and student.ndim in (2, 3) and student.shape[-1] > 1:
        return kd_loss(student, teacher, temperature)
    return F.mse_loss(student, teacher)


class Lesson(NamedTuple):
    """What a model computed for one batch.

    Attributes:
        states: The outputs of some of its blocks, in the order in which they were named.
    """

    outputs: Any
    states: Sequence[Tensor | None] = ()


def lesson_of(model: nn.Module, blocks: Iterable[str], run: Callable[[], Any]) -> Lesson:
    """Call `run`, which runs the model, and keep what these blocks return meanwhile."""
    states: dict[str, Tensor | None] = dict.fromkeys(blocks)

    def keep(name: str, args: Any, kwargs: Any, output: Any) -> None:
        if (state := next(tensors_in(output), None)) is not None:
            states[name] = state.clone()

    with hooked({name: model.get_submodule(name) for name in states}, after=keep):
        return Lesson(run(), list(states.values()))


def imitation_losses(
    ours: Lesson, theirs: Lesson, batch: Any, temperature: float = 1.0
) -> tuple[Tensor, list[Tensor]]:
    """Return the loss at the outputs, and the relative squared error of each block.

    Padding is left out, and so is a block that has lost width.
    """
    errors = []
    for own, other in zip(ours.states, theirs.states, strict=True):
        if own is not None and other is not None and own.shape == other.shape:
            actual, wanted = (without_padding(t.float(), batch) for t in (own, other))
            errors.append((actual - wanted).square().mean() / wanted.square().mean().clamp(1e-30))
    return distillation_loss(ours.outputs, theirs.outputs, batch, temperature), errors
