"""Timing calls on a machine whose speed drifts."""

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
    """The time in seconds, once the device has done its work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def median_seconds(
    calls: Sequence[Callable[[], object]], seconds: float, device: torch.device
) -> list[float]:
    """The time of each call, after two to warm up. They take turns for about so many seconds."""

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
    """The median time of a call of each model, in eval mode."""
    calls = [partial(run_example, model, fresh_example(model, dummy_input)) for model in models]
    with ExitStack() as stack:
        for model in models:
            stack.enter_context(evaluating(model, eagerly=False))
        return [1000 * each for each in median_seconds(calls, seconds, device_of(models[0]))]
