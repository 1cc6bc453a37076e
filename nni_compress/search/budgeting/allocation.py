"""Choosing a sparsity for each search dimension, to minimise the total error within cost limits.

The method is greedy. It repeatedly prunes the dimension that adds the least error per unit of cost
saved, until all limits are met. The last step usually overshoots, so it then restores units, in the
smallest steps available, for as long as the limits still hold. A whole block can't be restored in
part, so a second run counts only as much of each step's saving as is still needed.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from nni_compress.search.budgeting.costs import CostModel
from nni_compress.search.methods.base import Floats

_STRIDE = 1 / 64  # the smallest fraction of a dimension that one greedy step prunes

# Cost models, each with its limit as a fraction of the dense model's cost.
Limits = Sequence[tuple[CostModel, float]]


@dataclass(frozen=True)
class Options:
    """The sparsities that one dimension may take, ascending from 0, and the error at each."""

    shares: Floats
    errors: Floats

    def rate_before(self, index: int) -> float:
        """Return the error added per unit of sparsity between the previous choice and this one."""
        pair = slice(index - 1, index + 1)
        return float(np.diff(self.errors[pair])[0] / np.diff(self.shares[pair])[0])

    def best_move(self, index: int) -> tuple[int, float]:
        """Return the sparser choice that adds the least error per unit of sparsity, and that rate.

        The rate is infinite if there is no sparser choice.
        """
        last = len(self.shares) - 1
        if index == last:
            return last, np.inf
        first = min(last, int(np.searchsorted(self.shares, self.shares[index] + _STRIDE)))
        gained = self.shares[first:] - self.shares[index]
        rates = (self.errors[first:] - self.errors[index]) / gained
        return first + int(rates.argmin()), float(rates.min())


def allocate(options: Sequence[Options], limits: Limits, least: float = 0.0) -> list[int]:
    """Return the index of the chosen option for each dimension.

    If the limits can't be met, every dimension that reduces an exceeded cost is pruned as far as it
    can be.

    Args:
        least: The fraction of the tightest limit that the result should use if possible, even if
            that increases the error.
    """
    runs = [_descend(options, limits, counts_excess) for counts_excess in (True, False)]
    if not (fitting := [run for run in runs if _used(options, limits, run) <= 1]):
        return runs[0]
    chosen = min(
        (_give_back(options, limits, run) for run in fitting), key=partial(_error, options)
    )
    is_close = _used(options, limits, chosen) >= least
    return chosen if is_close else _use_up(options, limits, chosen, least)


def _descend(options: Sequence[Options], limits: Limits, counts_excess: bool) -> list[int]:
    """Take the cheapest steps until the limits are met, or no step helps."""
    chosen, cut = [0] * len(options), np.zeros(len(options))
    moves = [dimension.best_move(0) for dimension in options]
    while unmet := [(cost, limit) for cost, limit in limits if cost.share(cut) > limit]:
        savings = _savings(unmet, cut)
        if not counts_excess:
            needed = sum((cost.share(cut) - limit) / max(limit, 1e-9) for cost, limit in unmet)
            strides = _shares(options, [index for index, _ in moves]) - cut
            savings = np.minimum(savings, needed / np.maximum(strides, 1e-9))
        rates = np.array([rate for _, rate in moves])
        prices = np.where(savings > 0, rates / np.maximum(savings, 1e-300), np.inf)
        if not np.isfinite(prices).any():
            break
        dimension = int(prices.argmin())
        chosen[dimension] = moves[dimension][0]
        cut[dimension] = options[dimension].shares[chosen[dimension]]
        moves[dimension] = options[dimension].best_move(chosen[dimension])
    return chosen


def _give_back(
    options: Sequence[Options], limits: Limits, start: Sequence[int], fixed: int | None = None
) -> list[int]:
    """Restore units while the limits hold, first where that removes the most error per cost.

    The dimension with the index `fixed` is left unchanged.
    """
    chosen = list(start)
    growing = {dimension for dimension, index in enumerate(chosen) if index} - {fixed}
    while growing:
        savings = np.maximum(_savings(limits, _shares(options, chosen)), 1e-300)
        worth = {k: options[k].rate_before(chosen[k]) / savings[k] for k in sorted(growing)}
        dimension = max(worth, key=worth.__getitem__)
        chosen[dimension] -= 1
        fits = _used(options, limits, chosen) <= 1
        if not fits:
            chosen[dimension] += 1
        if not fits or not chosen[dimension]:
            growing.remove(dimension)
    return chosen


def _use_up(
    options: Sequence[Options], limits: Limits, chosen: list[int], least: float
) -> list[int]:
    """Try to use at least `least` of the tightest limit, by trading between dimensions.

    Each trade prunes one dimension by up to three more steps and restores units in the others. Of
    the trades that use enough and stay within the limits, the one with the least error is returned.
    If there is none, `chosen` is returned.
    """
    trades = [chosen]
    for dimension, steps in itertools.product(range(len(options)), (1, 2, 3)):
        deeper = list(chosen)
        deeper[dimension] += steps
        if deeper[dimension] < len(options[dimension].shares):
            trades.append(_give_back(options, limits, deeper, dimension))
    close = [trade for trade in trades if least <= _used(options, limits, trade) <= 1]
    return min(close or [chosen], key=partial(_error, options))


def _error(options: Sequence[Options], chosen: Sequence[int]) -> float:
    return float(sum(each.errors[index] for each, index in zip(options, chosen, strict=True)))


def _shares(options: Sequence[Options], chosen: Sequence[int]) -> Floats:
    return np.array(
        [dimension.shares[index] for dimension, index in zip(options, chosen, strict=True)]
    )


def _used(options: Sequence[Options], limits: Limits, chosen: Sequence[int]) -> float:
    """Return the largest ratio of a predicted cost to its limit."""
    cut = _shares(options, chosen)
    return max(cost.share(cut) / max(limit, 1e-9) for cost, limit in limits)


def _savings(limits: Limits, cut: Floats) -> Floats:
    """Return each dimension's marginal saving, summed over the costs relative to their limits."""
    return np.asarray(sum(cost.savings(cut) / max(limit, 1e-9) for cost, limit in limits))
