"""Classification: a batch's loss, and a model's accuracy."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nni_compress.batches import device_of, to_device
from nni_compress.errors import ConfigError
from nni_compress.model_state import evaluating


def split_batch(batch: Any) -> tuple[Any, Tensor]:
    """A batch's inputs, in the form of a `dummy_input`, and its labels."""
    if isinstance(batch, Mapping) and "labels" in batch:
        return {key: value for key, value in batch.items() if key != "labels"}, batch["labels"]
    if isinstance(batch, tuple | list) and len(batch) > 1 and isinstance(batch[-1], Tensor):
        return batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
    raise ConfigError(
        f"a batch is a {type(batch).__name__} without labels; it must be (inputs, labels), or a "
        "mapping of the model's keyword arguments and 'labels'"
    )


def forward(model: nn.Module, batch: Any) -> Tensor:
    """The model's logits for a labelled batch."""
    inputs, _ = split_batch(batch)
    if isinstance(inputs, Mapping):
        outputs = model(**inputs)
    else:
        outputs = model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)
    logits: Tensor = getattr(outputs, "logits", outputs)
    return logits


def loss(logits: Tensor, batch: Any, label_smoothing: float = 0.0) -> Tensor:
    return F.cross_entropy(logits, split_batch(batch)[1], label_smoothing=label_smoothing)


def accuracy(model: nn.Module, batches: Iterable[Any]) -> float:
    """The share of samples whose highest logit is their label's."""
    correct = total = 0
    with evaluating(model), torch.no_grad():
        for given in batches:
            batch = to_device(given, device_of(model))
            hits = forward(model, batch).argmax(1) == split_batch(batch)[1]
            correct, total = correct + int(hits.sum()), total + hits.numel()
    if total == 0:
        raise ConfigError("the data to evaluate on has no samples")
    return correct / total
