"""Choosing a cut for each knob: the least summed error that meets the limits.

Cut where it costs the least error for what it saves, until all limits are met. The last cut
overshoots, so then give back, in the finest steps, whatever still fits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nni_compress.search.costs import CostModel
from nni_compress.search.knobs import Floats

_STRIDE = 1 / 64  # the least share of a knob that goes at a time, on the way down

Limits = Sequence[tuple[CostModel, float]]


@dataclass(frozen=True)
class Options:
    """One knob's choices: shares cut, from 0 up, and the error of each."""

    shares: Floats
    errors: Floats

    def best_move(self, index: int) -> tuple[int, float]:
        """The deeper choice that adds the least error for each share cut, and that rate."""
        last = len(self.shares) - 1
        if index == last:
            return last, np.inf
        first = min(last, int(np.searchsorted(self.shares, self.shares[index] + _STRIDE)))
        gained = self.shares[first:] - self.shares[index]
        rates = (self.errors[first:] - self.errors[index]) / gained
        return first + int(rates.argmin()), float(rates.min())


def allocate(options: Sequence[Options], limits: Limits) -> list[int]:
    """The index of each knob's choice. Limits that can't be met give the deepest useful cut."""
    chosen, cut = [0] * len(options), np.zeros(len(options))
    moves = [knob.best_move(0) for knob in options]
    while unmet := [(cost, limit) for cost, limit in limits if cost.share(cut) > limit]:
        savings = _savings(unmet, cut)
        rates = np.array([rate for _, rate in moves])
        prices = np.where(savings > 0, rates / np.maximum(savings, 1e-300), np.inf)
        if not np.isfinite(prices).any():
            return chosen
        knob = int(prices.argmin())
        chosen[knob] = moves[knob][0]
        cut[knob], moves[knob] = (
            options[knob].shares[chosen[knob]],
            options[knob].best_move(chosen[knob]),
        )

    growing = {knob for knob, index in enumerate(chosen) if index}
    while growing:
        savings = np.maximum(_savings(limits, cut), 1e-300)

        def worth(knob: int, savings: Floats = savings) -> float:
            pair = slice(chosen[knob] - 1, chosen[knob] + 1)
            rate = np.diff(options[knob].errors[pair]) / np.diff(options[knob].shares[pair])
            return float(rate[0] / savings[knob])

        knob, wider = max(sorted(growing), key=worth), cut.copy()
        wider[knob] = options[knob].shares[chosen[knob] - 1]
        fits = all(cost.share(wider) <= limit for cost, limit in limits)
        if fits:
            chosen[knob], cut = chosen[knob] - 1, wider
        if not fits or not chosen[knob]:
            growing.remove(knob)
    return chosen


def _savings(limits: Limits, cut: Floats) -> Floats:
    return np.asarray(sum(cost.savings(cut) / max(limit, 1e-9) for cost, limit in limits))
