"""What a model is trained for: a batch's loss, and the metric."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nni_compress.errors import ConfigError
from nni_compress.execution.batches import Loss, device_of, to_device
from nni_compress.execution.modes import evaluating

IGNORED = -100  # the label of a position that has none
Metric = Callable[[nn.Module, Iterable[Any]], float]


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


def labelled(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """`[samples, classes]` and `[samples]`, for the positions that have a label.

    Classes come last for a sequence, and second for anything else, as in torch.
    """
    if labels.shape == logits.shape:  # probabilities
        return logits, labels
    if logits.ndim != 3 or logits.shape[:2] != labels.shape:
        logits = logits.movedim(1, -1)
    if logits.shape[:-1] != labels.shape:
        raise ValueError(
            f"labels of {list(labels.shape)} don't fit outputs of {list(logits.shape)}"
        )
    return logits[labels != IGNORED], labels[labels != IGNORED]


def _predictions(model: nn.Module, batches: Iterable[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    return (labelled(forward(model, batch), split_batch(batch)[1]) for batch in batches)


def _mean(values: Iterable[Tensor]) -> float:
    sums = [(float(each.double().sum()), len(each)) for each in values]
    if not any(count for _, count in sums):
        raise ConfigError("the data to evaluate on has no samples")
    return sum(total for total, _ in sums) / sum(count for _, count in sums)


def accuracy(model: nn.Module, batches: Iterable[Any]) -> float:
    """The share of samples whose highest logit is their label's."""
    return _mean(x.argmax(1) == labels for x, labels in _predictions(model, batches))


def perplexity(model: nn.Module, batches: Iterable[Any]) -> float:
    pairs = _predictions(model, batches)
    entropy = _mean(F.cross_entropy(x.float(), labels, reduction="none") for x, labels in pairs)
    return math.exp(min(entropy, 700))


METRICS: dict[str, Metric] = {"accuracy": accuracy, "perplexity": perplexity}


@dataclass(frozen=True)
class _OnDevice:
    batches: Iterable[Any]
    device: torch.device

    def __iter__(self) -> Iterator[Any]:
        return (to_device(batch, self.device) for batch in self.batches)

    def __len__(self) -> int:
        return len(self.batches)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Task:
    """A metric with its name, and the user's loss in place of cross-entropy, if there is one."""

    name: str
    metric: Metric
    higher_is_better: bool
    own_loss: Loss | None = None

    def loss(self, logits: Tensor, batch: Any, label_smoothing: float = 0.0) -> Tensor:
        if self.own_loss is not None:
            return self.own_loss(logits, batch)
        pair = labelled(logits, split_batch(batch)[1])
        return F.cross_entropy(*pair, label_smoothing=label_smoothing)

    def evaluate(self, model: nn.Module, batches: Iterable[Any]) -> float:
        with evaluating(model), torch.no_grad():
            score = self.metric(model, _OnDevice(batches, device_of(model)))
        try:
            return float(score)
        except (TypeError, ValueError, RuntimeError):
            raise ConfigError(
                f"the metric returned {score!r:.60}, but must return a number"
            ) from None


def kd_loss(logits: Tensor, wanted: Tensor, temperature: float = 1.0) -> Tensor:
    """The distillation loss of Hinton et al. (2015), with the classes last."""
    own, other = (
        (x.float() / temperature).log_softmax(-1).flatten(0, -2) for x in (logits, wanted)
    )
    return F.kl_div(own, other, reduction="batchmean", log_target=True) * temperature**2
