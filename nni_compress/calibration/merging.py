"""Joining many small batches into fewer, since each batch needs threads of its own in lockstep."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nni_compress.calibration.data import evenly_spaced
from nni_compress.errors import warn
from nni_compress.execution.batches import map_tensors, tensors_in
from nni_compress.execution.closeness import are_close
from nni_compress.execution.outputs import predictions

MAX_BATCHES = 256


def at_most(limit: int, batches: Sequence[Any], run: Callable[[Any], Any]) -> list[Any]:
    """Return no more than `limit` batches, which hold the same samples if that is possible.

    Batches of one form are concatenated, provided that the model then gives the same outputs.
    Failing that, evenly spaced batches are taken, with a warning.
    """
    if len(batches) <= limit:
        return list(batches)
    by_form: dict[str, list[Any]] = {}
    for batch in batches:
        form = map_tensors(lambda tensor: (tensor.shape[1:], tensor.dtype), batch)
        by_form.setdefault(repr(form), []).append(batch)
    largest = max(by_form.values(), key=len)
    if len(by_form) < limit and _can_join(largest[:2], run):
        size = 2
        while sum(-(-len(alike) // size) for alike in by_form.values()) > limit:
            size += 1
        return [
            _joined(alike[start : start + size])
            for alike in by_form.values()
            for start in range(0, len(alike), size)
        ]
    warn(
        f"layer by layer, calibration takes at most {limit} batches, and these {len(batches):,} "
        f"can't be joined along their first axis; it uses {limit} of them, evenly spaced. Pass "
        "fewer and larger batches to use all the samples"
    )
    return evenly_spaced(batches, limit)


def _joined(batches: Sequence[Any]) -> Any:
    columns = zip(*map(tensors_in, batches), strict=True)
    return map_tensors(lambda _: torch.cat(next(columns)), batches[0])


@torch.no_grad()
def _can_join(batches: Sequence[Any], run: Callable[[Any], Any]) -> bool:
    """Tell whether the first axis runs over independent samples, by trying it."""
    apart = [predictions(run(batch)) for batch in batches]
    try:
        together = predictions(run(_joined(batches)))
        expected = _joined(apart)
    except Exception:  # the model, or the user's `forward`, doesn't take such a batch
        return False
    return bool(together) and are_close(together, expected)
