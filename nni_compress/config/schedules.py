"""Pure functions from time to sparsity, and from sparsity to a count."""

from __future__ import annotations

import math


def cut_count(units: int, sparsity: float) -> int:
    """How many of `units` go: the floor, nudged so that 0.29 of 100 is 29 and not 28."""
    return min(units, math.floor(units * (sparsity + 1e-12)))


def latest_update(time: int, start: int, frequency: int) -> int:
    """The last of `start, start + frequency, ...` that isn't after `time`."""
    return start + (time - start) // frequency * frequency


def final_update(start: int, end: int, frequency: int) -> int:
    """The last update before `end`, so that a loop over `range(end)` sees it."""
    return max(start, latest_update(end - 1, start, frequency))


def cubic(
    time: int, *, initial: float, final: float, start: int, end: int, frequency: int = 1
) -> float:
    """The gradual schedule of Zhu and Gupta (2017): fast at first, gentle near the end.

    At each update the target is `final + (initial - final) * (1 - progress) ** 3`, and it holds
    until the next. It is 0 before `start`.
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
    """Each round cuts the same share of what is left: `1 - (1 - final) ** (index / rounds)`."""
    if round_index >= rounds:
        return final
    return 1 - math.pow(1 - final, round_index / rounds)
