"""Checks that an experiment's model, loss and metric are compatible with its data.

On a GPU, an index that is out of range triggers a device-side assert, which doesn't name the cause
and leaves the GPU unusable for the process. So tokens, positions and labels are checked before use.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError
from nni_compress.execution.batches import split_labels
from nni_compress.execution.modes import evaluating
from nni_compress.execution.padding import IGNORED
from nni_compress.execution.watching import hooked
from nni_compress.training.task import METRICS, Task, class_axis, labelled


def check_fit(model: nn.Module, task: Task, batch: Any, class_count: int | None) -> None:
    """Run one batch, and raise a `ConfigError` if the model, loss or metric doesn't suit it.

    Args:
        class_count: The number of classes in the whole data set, if it is known.
    """
    labels = split_labels(batch)[1]
    tables = {
        (name, m.num_embeddings): m for name, m in model.named_modules() if type(m) is nn.Embedding
    }
    with evaluating(model), torch.no_grad(), hooked(tables, _check_rows):
        try:
            outputs = task.forward(model, batch)
            if not task.has_labels:
                return
            has_one_output = isinstance(outputs, Tensor) and outputs.numel() == len(labels)
            if task.own_loss is None and not has_one_output:
                _check_labels(*labelled(outputs, labels), class_count)
                task.loss(outputs, batch)
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
            cause = error if isinstance(error, ConfigError) else f"a batch fails with: {error}"
            raise ConfigError(f"the model doesn't fit the data: {cause}") from error
        if task.own_loss is not None:
            _check_own_loss(task, outputs, batch)
    if task.own_loss is None and has_one_output:
        raise ConfigError("the model has one output, so cross-entropy is always 0; set a `loss`")
    has_no_classes = labels.is_floating_point() and class_axis(labels) is None
    if task.metric in METRICS.values() and (has_one_output or has_no_classes):
        raise ConfigError(f"{task.name} needs classes as labels and outputs; set a `metric`")


def _check_rows(table: tuple[str, int], args: Any, _: Any) -> None:
    name, rows = table
    if not args or not args[0].numel():
        return
    if (lowest := int(args[0].min())) < 0:
        raise ConfigError(
            f"a batch asks {name!r} for row {lowest}; count from 0, and pad inputs with a real "
            f"token, since {IGNORED} is only for labels"
        )
    if (highest := int(args[0].max())) >= rows:
        raise ConfigError(
            f"{name!r} has {rows} rows, and a batch asks for row {highest}; lower "
            "data.max_length if they are positions, or else use the model's own tokenizer"
        )


def _check_labels(logits: Tensor, labels: Tensor, class_count: int | None) -> None:
    if labels.is_floating_point() or not labels.numel():
        return
    if (lowest := int(labels.min())) < 0:
        raise ConfigError(f"a label is {lowest}; count from 0, and mark a missing one {IGNORED}")
    if (highest := max(int(labels.max()), (class_count or 0) - 1)) >= logits.shape[1]:
        raise ConfigError(f"it has {logits.shape[1]} outputs, and the labels go up to {highest}")


def _check_own_loss(task: Task, outputs: Any, batch: Any) -> None:
    form = "it is called as function(outputs, batch), with the whole batch, and returns one number"
    try:
        loss = task.loss(outputs, batch)
    except Exception as error:
        raise ConfigError(
            f"loss: it fails with {type(error).__name__}: {error}; {form}", path=("loss",)
        ) from error
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ConfigError(f"loss: it returned {loss!r:.60}; {form}, as a tensor", path=("loss",))
