"""The task of an experiment: the loss to train with, and the metric to evaluate with."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nni_compress.calibration.data import Calibration
from nni_compress.errors import ConfigError
from nni_compress.execution.batches import Loss, call_model, device_of, split_labels, to_device
from nni_compress.execution.modes import evaluating
from nni_compress.execution.outputs import LOGITS, predictions
from nni_compress.execution.padding import IGNORED
from nni_compress.profiling.fidelity import distance_of, measure_fidelity

Metric = Callable[[nn.Module, Iterable[Any]], float]


def _only_prediction(outputs: Any) -> Tensor:
    found = predictions(outputs)
    if len(found) != 1:
        raise ValueError(f"it has {len(found)} floating-point outputs, and none is called 'logits'")
    return next(iter(found.values()))


def class_axis(labels: Tensor) -> int | None:
    """Return the axis along which the labels are class probabilities, or None if there is none."""
    if labels.ndim < 2 or (labels < 0).any():
        return None
    axes = (2, 1) if labels.ndim == 3 else (1,)
    return next((axis for axis in axes if ((labels.sum(axis) - 1).abs() < 0.02).all()), None)


def labelled(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return `[samples, classes]` logits and `[samples]` labels, for positions with a label.

    The class dimension is the last for `[batch, time, classes]` logits, and the second otherwise.
    Labels with the same shape as the logits are class probabilities, and become
    `[samples, classes]` too.
    """
    if labels.shape == logits.shape:
        if (axis := class_axis(labels)) is None:
            return logits, labels
        logits, labels = (each.movedim(axis, -1).flatten(0, -2) for each in (logits, labels))
        return logits, labels if labels.is_floating_point() else labels.float()
    if logits.ndim != 3 or logits.shape[:2] != labels.shape:
        logits = logits.movedim(1, -1)
    if logits.shape[:-1] != labels.shape:
        raise ValueError(
            f"labels of {list(labels.shape)} don't fit outputs of {list(logits.shape)}"
        )
    return logits[labels != IGNORED], labels[labels != IGNORED]


def tallies(model: nn.Module, batches: Iterable[Any], *, of_hits: bool) -> Tensor:
    """Return `[2, samples]`: each sample's right answers or summed loss, and its labels' number."""
    found = [torch.zeros(2, 0, dtype=torch.float64)]
    for batch in batches:
        inputs, labels = split_labels(batch)
        logits, truth = labelled(_only_prediction(call_model(model, inputs)), labels)
        if truth.shape == logits.shape and class_axis(truth) is None:
            raise ConfigError("the labels are neither classes nor probabilities; set a `metric`")
        if of_hits:
            values = logits.argmax(1) == (truth.argmax(1) if truth.ndim == 2 else truth)
        else:
            values = F.cross_entropy(logits.float(), truth, reduction="none")
        if truth.ndim == 2:  # probabilities, of which none is ignored
            counts = torch.full([len(labels)], len(truth) // max(len(labels), 1))
        else:
            counts = torch.atleast_1d(labels != IGNORED).unsqueeze(-1).flatten(1).sum(1).cpu()
        sums = torch.zeros(len(counts), dtype=torch.float64)
        sums.index_add_(0, torch.repeat_interleave(counts), values.cpu().double())
        found.append(torch.stack([sums, counts.double()])[:, counts > 0])
    if not (joined := torch.cat(found, 1)).numel():
        raise ConfigError("the data to evaluate on has no samples")
    return joined


def value_of(sums: Tensor, counts: Tensor, *, of_hits: bool) -> float:
    mean = float(sums.sum() / counts.sum())
    return mean if of_hits else math.exp(min(mean, 700))  # capped so that `exp` doesn't overflow


def accuracy(model: nn.Module, batches: Iterable[Any]) -> float:
    """Return the top-1 accuracy, as a fraction. Of probabilities, the likeliest class is right."""
    return value_of(*tallies(model, batches, of_hits=True), of_hits=True)


def perplexity(model: nn.Module, batches: Iterable[Any]) -> float:
    return value_of(*tallies(model, batches, of_hits=False), of_hits=False)


METRICS: dict[str, Metric] = {"accuracy": accuracy, "perplexity": perplexity}
ERROR = "error"  # the name of the metric `error_from`


def _run_unlabelled(model: nn.Module, batch: Any) -> Any:
    return call_model(model, split_labels(batch)[0])


def error_from(original: nn.Module, model: nn.Module, batches: Iterable[Any]) -> float:
    """Return how far a model's outputs are from the original's. That needs no labels."""
    data = Calibration(batches, _run_unlabelled)
    return distance_of(measure_fidelity(model, original, data, "the data"))


@dataclass(frozen=True)
class _OnDevice:
    batches: Iterable[Any]
    device: torch.device

    def __iter__(self) -> Iterator[Any]:
        return (to_device(batch, self.device) for batch in self.batches)

    def __len__(self) -> int:
        return len(self.batches)  # type: ignore[arg-type]


def run_metric(metric: Callable[..., Any], model: nn.Module, batches: Iterable[Any]) -> Any:
    with evaluating(model), torch.no_grad():
        return metric(model, _OnDevice(batches, device_of(model)))


@dataclass(frozen=True)
class Task:
    """A named metric and a loss. The loss is cross-entropy unless `own_loss` is given."""

    name: str
    metric: Metric
    higher_is_better: bool
    own_loss: Loss | None = None
    has_labels: bool = True

    def forward(self, model: nn.Module, batch: Any) -> Any:
        """Run the model on a labelled batch, and return the first argument for `loss`.

        This is normally the logits. With `own_loss`, it is the model's unchanged outputs, unless
        they have a `logits` attribute, as the outputs of Hugging Face transformers do.
        """
        outputs = call_model(model, split_labels(batch)[0])
        is_passed_whole = self.own_loss is not None and not hasattr(outputs, LOGITS)
        is_passed_whole |= not self.has_labels
        return outputs if is_passed_whole else _only_prediction(outputs)

    def named_outputs(self, model: nn.Module, batch: Any) -> Any:
        """Return the result of `forward` in a dict, as `logits` or, with `own_loss`, `outputs`."""
        if not self.has_labels:
            return self.forward(model, batch)
        return {LOGITS if self.own_loss is None else "outputs": self.forward(model, batch)}

    def loss(self, logits: Tensor, batch: Any, label_smoothing: float = 0.0) -> Tensor:
        if self.own_loss is not None:
            return self.own_loss(logits, batch)
        if not self.has_labels:
            raise ConfigError("this needs the gradient of a loss, and the data has no labels")
        pair = labelled(logits, split_labels(batch)[1])
        return F.cross_entropy(*pair, label_smoothing=label_smoothing)

    def evaluate(self, model: nn.Module, batches: Iterable[Any]) -> float:
        score = run_metric(self.metric, model, batches)
        try:
            return float(score)
        except (TypeError, ValueError, RuntimeError):
            raise ConfigError(
                f"the metric returned {score!r:.60}, but must return a number"
            ) from None
