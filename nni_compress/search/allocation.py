"""Choosing a cut for each dimension: the least summed error that meets the limits.

Cut where it costs the least error for what it saves, until all limits are met. The last cut
overshoots, so then give back, in the finest steps, whatever still fits.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nni_compress.search.costs import CostModel
from nni_compress.search.dimensions import Floats

_STRIDE = 1 / 64  # the least share of a dimension that goes at a time, on the way down

Limits = Sequence[tuple[CostModel, float]]


@dataclass(frozen=True)
class Options:
    """One dimension's choices: shares cut, from 0 up, and the error of each."""

    shares: Floats
    errors: Floats

    def rate_before(self, index: int) -> float:
        """The error for each share cut, over the last step to this choice."""
        pair = slice(index - 1, index + 1)
        return float(np.diff(self.errors[pair])[0] / np.diff(self.shares[pair])[0])

    def best_move(self, index: int) -> tuple[int, float]:
        """The deeper choice that adds the least error for each share cut, and that rate."""
        last = len(self.shares) - 1
        if index == last:
            return last, np.inf
        first = min(last, int(np.searchsorted(self.shares, self.shares[index] + _STRIDE)))
        gained = self.shares[first:] - self.shares[index]
        rates = (self.errors[first:] - self.errors[index]) / gained
        return first + int(rates.argmin()), float(rates.min())


def allocate(options: Sequence[Options], limits: Limits, least: float = 0.0) -> list[int]:
    """The index of each dimension's choice. Limits that can't be met give the deepest useful cut.

    Args:
        least: The share of a limit to use up, even at the price of more error.
    """
    chosen, cut = [0] * len(options), np.zeros(len(options))
    moves = [dimension.best_move(0) for dimension in options]
    while unmet := [(cost, limit) for cost, limit in limits if cost.share(cut) > limit]:
        savings = _savings(unmet, cut)
        rates = np.array([rate for _, rate in moves])
        prices = np.where(savings > 0, rates / np.maximum(savings, 1e-300), np.inf)
        if not np.isfinite(prices).any():
            return chosen
        dimension = int(prices.argmin())
        chosen[dimension] = moves[dimension][0]
        cut[dimension], moves[dimension] = (
            options[dimension].shares[chosen[dimension]],
            options[dimension].best_move(chosen[dimension]),
        )
    chosen = _give_back(options, limits, chosen)
    is_close = _used(options, limits, chosen) >= least
    return chosen if is_close else _use_up(options, limits, chosen, least)


def _give_back(
    options: Sequence[Options], limits: Limits, start: Sequence[int], fixed: int | None = None
) -> list[int]:
    chosen = list(start)
    growing = {dimension for dimension, index in enumerate(chosen) if index} - {fixed}
    while growing:
        savings = np.maximum(_savings(limits, _shares(options, chosen)), 1e-300)
        worth = {k: options[k].rate_before(chosen[k]) / savings[k] for k in sorted(growing)}
        dimension = max(worth, key=worth.__getitem__)
        chosen[dimension] -= 1
        fits = _used(options, limits, chosen) <= 1
        chosen[dimension] += not fits
        if not fits or not chosen[dimension]:
            growing.remove(dimension)
    return chosen


def _use_up(
    options: Sequence[Options], limits: Limits, chosen: list[int], least: float
) -> list[int]:
    """Cut deeper in one dimension and less in others, if that uses at least `least` of a limit."""
    trades = [chosen]
    for dimension, steps in itertools.product(range(len(options)), (1, 2, 3)):
        deeper = [index + steps * (other == dimension) for other, index in enumerate(chosen)]
        if deeper[dimension] < len(options[dimension].shares):
            trades.append(_give_back(options, limits, deeper, dimension))
    close = [trade for trade in trades if least <= _used(options, limits, trade) <= 1]
    return min(
        close or [chosen], key=lambda t: sum(o.errors[i] for o, i in zip(options, t, strict=True))
    )


def _shares(options: Sequence[Options], chosen: Sequence[int]) -> Floats:
    return np.array(
        [dimension.shares[index] for dimension, index in zip(options, chosen, strict=True)]
    )


def _used(options: Sequence[Options], limits: Limits, chosen: Sequence[int]) -> float:
    cut = _shares(options, chosen)
    return max(cost.share(cut) / max(limit, 1e-9) for cost, limit in limits)


def _savings(limits: Limits, cut: Floats) -> Floats:
    return np.asarray(sum(cost.savings(cut) / max(limit, 1e-9) for cost, limit in limits))
