"""Measuring latency in a way that stays comparable when the machine's speed drifts."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from nni_compress.execution.batches import device_of, fresh_example, run_example
from nni_compress.execution.modes import evaluating

_MIN_ROUNDS = 5


def clock(device: torch.device) -> float:
    """Wait for the device to finish its queued work, and return the time in seconds."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def median_seconds(
    calls: Sequence[Callable[[], object]], seconds: float, device: torch.device
) -> list[float]:
    """Return the median duration of each call, in seconds.

    The calls are interleaved, so that a drift in the machine's speed affects them all alike. After
    two warm-up rounds, they are repeated for about `seconds` in total, and at least `_MIN_ROUNDS`
    times each.
    """

    def timed(call: Callable[[], object]) -> float:
        start = clock(device)
        call()
        return clock(device) - start

    for _ in range(2):
        one_round = sum(map(timed, calls))
    rounds = [list(map(timed, calls)) for _ in range(max(_MIN_ROUNDS, int(seconds / one_round)))]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def latencies_ms(
    models: Sequence[nn.Module], dummy_input: Any, seconds: float = 0.3
) -> list[float]:
    """Return the median time of each model's forward pass in eval mode, in milliseconds."""
    calls = [partial(run_example, model, fresh_example(model, dummy_input)) for model in models]
    with ExitStack() as stack:
        for model in models:
            stack.enter_context(evaluating(model, eagerly=False))
        return [1000 * each for each in median_seconds(calls, seconds, device_of(models[0]))]
