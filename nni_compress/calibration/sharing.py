"""Calibrating on several ranks, which each run a share of the batches and add up statistics."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from nni_compress.calibration.data import Calibration, Split
from nni_compress.calibration.statistic import Statistic
from nni_compress.execution.batches import tensors_in
from nni_compress.execution.ranks import Ranks, portable
from nni_compress.layers.weight import LayerWeight
from nni_compress.support.hashing import sha256


def pooled_batches(given: Any, ranks: Ranks) -> Any:
    """Return the batches of all ranks, in order. If all were given the same, those count once."""
    if ranks.size == 1 or given is None:
        return given
    batches = portable(list(Calibration(given).read()))
    if len(set(ranks.gather(sha256(tensors_in(batches))))) == 1:
        return batches
    return [batch for own in ranks.gather(batches) for batch in own]


def shared(data: Split, ranks: Ranks) -> Split:
    return data._replace(fitted=replace(data.fitted, ranks=ranks))


def added_up(own: Statistic, kind: Callable[[LayerWeight], Statistic], ranks: Ranks) -> Statistic:
    """Merge the ranks' statistics in their order, so that all get the same bits.

    A Hessian is too large to pickle, so the tensors are broadcast, one rank's at a time.
    """
    state, total = own.state_dict(), kind(own.wrapper)
    forms = ranks.gather({name: (each.shape, each.dtype) for name, each in state.items()})
    for rank, form in enumerate(forms):
        blank = {n: torch.empty(s, dtype=d, device=ranks.device) for n, (s, d) in form.items()}
        for name in blank if rank == ranks.rank else ():
            blank[name].copy_(state[name])
        ranks.gather(None)  # a rank that has run out of memory says so here, and not in a broadcast
        if sent := {name: ranks.broadcast(each, rank) for name, each in blank.items()}:
            part = kind(own.wrapper)
            part.load_state_dict(sent)
            total.merge(part)
    return total
