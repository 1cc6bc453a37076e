"""Telling whether two runs that should be the same differ by more than rounding.

What a lossy result has lost is measured in `profiling/`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor


def difference(actual: Tensor, expected: Tensor) -> float:
    """Return the largest error, as a share of the largest expected value."""
    if actual.shape != expected.shape:
        return float("inf")
    if not expected.is_floating_point() or not expected.numel():
        return 0.0 if torch.equal(actual, expected) else float("inf")
    error, scale = float((actual - expected).abs().max()), float(expected.abs().max())
    if not error < float("inf"):  # then compare where the expected values are finite
        finite = expected.isfinite()
        return float("inf") if finite.all() else difference(actual[finite], expected[finite])
    return error / max(scale, torch.finfo(torch.float32).eps)


def tolerance(tensor: Tensor, steps: int = 16) -> float:
    """Return the difference that rounding alone can cause in a deep network of this dtype."""
    return max(1e-3, steps * torch.finfo(tensor.dtype).eps) if tensor.is_floating_point() else 0.0


def are_close(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], slack: float = 1
) -> bool:
    """Tell whether each expected output is there, and within `slack` times its `tolerance`."""
    return all(
        path in actual
        and difference(actual[path].to(wanted.device), wanted) <= slack * tolerance(wanted)
        for path, wanted in expected.items()
    )


def relative_error(actual: Tensor, expected: Tensor, least_scale: float = 0) -> float:
    """Return the error's size over that of the values, or for integers, the share that differs.

    Unlike `difference`, it lets a few values be far off.
    """
    if actual.shape != expected.shape or not expected.numel():
        return difference(actual, expected)
    if not expected.is_floating_point():
        return float((actual != expected).float().mean())
    errors = (
        (ours.float() - wanted.float())[wanted.isfinite()]
        for ours, wanted in zip(_pieces(actual), _pieces(expected), strict=True)
    )
    return _root_mean_square(errors) / max(scale_of(expected), least_scale, 1e-30)


def scale_of(values: Tensor) -> float:
    """Return the root mean square of those that are finite."""
    return _root_mean_square(each[each.isfinite()] for each in _pieces(values))


def _pieces(values: Tensor) -> Sequence[Tensor]:
    """Selecting among a language model's logits at once would take gigabytes."""
    return torch.split(values.flatten(), 1 << 20)


def _root_mean_square(pieces: Iterable[Tensor]) -> float:
    """It is infinite if any value isn't finite."""
    squares, count = 0.0, 0
    for each in pieces:
        squares += float(each.double().square().sum().nan_to_num(torch.inf, torch.inf))
        count += len(each)
    return math.sqrt(squares / max(1, count))
