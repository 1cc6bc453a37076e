"""A model's score on the test data, with the number of samples and a 95% confidence interval."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError
from nni_compress.execution.batches import split_labels
from nni_compress.experiment.data.splits import Batches
from nni_compress.training.task import METRICS, Task, accuracy, run_metric, tallies, value_of

_Z = NormalDist().inv_cdf(0.975)
_FIRST_T = (12.7062, 4.3027, 3.1824, 2.7764)  # Student's quantiles where the series is too coarse


@dataclass(frozen=True)
class Score:
    """A metric's value, and its interval if the metric is built in and there are enough samples."""

    value: float
    interval: list[float] | None = None


def score(task: Task, model: nn.Module, batches: Iterable[Any]) -> Score:
    """Evaluate a model, running it once on each batch."""
    if task.metric not in METRICS.values():
        return Score(task.evaluate(model, batches))
    is_accuracy = task.metric is accuracy
    sums, counts = run_metric(partial(tallies, of_hits=is_accuracy), model, batches)
    value = value_of(sums, counts, of_hits=is_accuracy)
    interval = accuracy_interval if is_accuracy else perplexity_interval
    return Score(value, interval(sums, counts) if math.isfinite(value) else None)


def count_samples(batches: Iterable[Any]) -> int | None:
    """Return the number of samples, or None if the batches have a form that only the user knows."""
    if isinstance(batches, Batches):
        return len(batches.indices)
    try:
        return sum(len(torch.atleast_1d(split_labels(batch)[1])) for batch in batches)
    except (ConfigError, TypeError):
        return None


def _mean_and_variance(sums: Tensor, counts: Tensor) -> tuple[float, float]:
    """Return the mean over all labels, and the variance of that mean.

    The labels of one sample, such as the tokens of a text, aren't independent. So the variance is
    that of a ratio of two sums over samples.
    """
    mean, samples = float(sums.sum() / counts.sum()), len(sums)
    spread = float((sums - mean * counts).square().sum() / counts.sum() ** 2)
    return mean, spread * samples / max(samples - 1, 1)


def accuracy_interval(hits: Tensor, counts: Tensor) -> list[float]:
    """Return Wilson's interval, from each sample's numbers of right labels and of all labels.

    If samples have several labels, they count as that number of independent ones which would give
    the same variance.
    """
    share, variance = _mean_and_variance(hits, counts)
    effective = share * (1 - share) / variance if variance else 0
    n = min(max(effective, len(counts)), float(counts.sum()))
    centre, scale = share + _Z**2 / (2 * n), 1 + _Z**2 / n
    reach = _Z * math.sqrt(share * (1 - share) / n + (_Z / (2 * n)) ** 2)
    return [max((centre - reach) / scale, 0.0), min((centre + reach) / scale, 1.0)]


def perplexity_interval(losses: Tensor, counts: Tensor) -> list[float] | None:
    """Return Student's interval of the mean loss, exponentiated, or None for a single sample."""
    if len(losses) < 2:
        return None
    mean, variance = _mean_and_variance(losses, counts)
    reach = _student_quantile(len(losses) - 1) * math.sqrt(variance)
    return [math.exp(min(max(bound, 0), 700)) for bound in (mean - reach, mean + reach)]


def _student_quantile(degrees: int) -> float:
    """Return the 97.5% quantile of Student's t to about 0.1%, by the Cornish-Fisher series."""
    if degrees <= len(_FIRST_T):
        return _FIRST_T[degrees - 1]
    terms = [
        _Z,
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    ]
    return math.fsum(term / degrees**power for power, term in enumerate(terms))
