"""Sparsity schedules, and the conversion of a sparsity into a number of units to cut.

Time is counted in epochs or in steps. An *update* is a time at which the target sparsity changes.
"""

from __future__ import annotations

import math


def cut_count(units: int, sparsity: float) -> int:
    """Return how many of `units` to cut: `units * sparsity`, rounded down.

    A tiny tolerance absorbs floating-point error, so that 0.29 of 100 is 29 and not 28.
    """
    return min(units, math.floor(units * (sparsity + 1e-12)))


def latest_update(time: int, start: int, frequency: int) -> int:
    """Return the last of `start, start + frequency, ...` that isn't after `time`."""
    return start + (time - start) // frequency * frequency


def final_update(start: int, end: int, frequency: int) -> int:
    """Return the time of the last update before `end`, so that `range(end)` includes it.

    If there is none, return `start`.
    """
    return max(start, latest_update(end - 1, start, frequency))


def cubic(
    time: int, *, initial: float, final: float, start: int, end: int, frequency: int = 1
) -> float:
    """Return the target sparsity at `time` on the gradual schedule of Zhu and Gupta (2017).

    The target rises fast at first and gently near the end. At each update it becomes `final +
    (initial - final) * (1 - progress) ** 3`, and it stays there until the next. It is 0 before
    `start`.
    """
    if time < start:
        return 0.0
    span = final_update(start, end, frequency) - start
    elapsed = latest_update(time, start, frequency) - start
    if elapsed >= span:
        return final
    if elapsed == 0:
        return initial
    return final + (initial - final) * (1 - elapsed / span) ** 3


def geometric(round_index: int, rounds: int, final: float) -> float:
    """Return the sparsity after `round_index` rounds, if each cuts the same share of what is left.

    That is `1 - (1 - final) ** (round_index / rounds)`.
    """
    if round_index >= rounds:
        return final
    return 1 - math.pow(1 - final, round_index / rounds)
