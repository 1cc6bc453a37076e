"""Searching for the scale, and any offset, with which a group of weights rounds best.

Each trial puts the group's extremes a little inside or outside the outermost levels, rounds, and
then solves for the scale that suits those codes, by weighted least squares. The last axis runs over
a group's weights, and their importance sums to 1.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from nni_compress.number_formats.base import Format

# How far beyond the lowest and the highest level the trials put a group's extremes, in steps of
# that level. Without an offset there is one extreme, which goes to either end.
_FEW_ENDS = (-0.3, 0.1, 0.5), (0.1,)
_MANY_ENDS = (-0.9, -0.6, -0.35, -0.15, 0, 0.15, 0.35, 0.6, 0.9, 1.4), (-0.3, 0, 0.3, 0.7)
_FEW_MARGINS, _MANY_MARGINS = (-0.15, 0.2), (-0.35, -0.1, 0.15, 0.5)
_TINY = 1e-20


def best_scales(format: Format, x: Tensor, importance: Tensor, *, is_thorough: bool) -> Tensor:
    """Return each group's scale, which may be negative."""
    ends = _ends(format, is_thorough).to(x).view(-1, *[1] * (x.ndim - 1))
    least, most = x.amin(-1), x.amax(-1)
    scales = least.where(most < -least, most.clamp(min=_TINY)) / ends
    wanted = x / scales[..., None]
    levels = format.snap(wanted)
    stretch, cost = _line(levels, wanted.sub_(levels), importance)
    return _best(cost / ends.square(), scales * (1 + stretch))[0]


@cache
def _ends(format: Format, is_thorough: bool) -> Tensor:
    codes = torch.tensor([[format.low, format.low + 1], [format.high, format.high - 1]])
    pairs = zip(
        format.levels(codes).tolist(), _MANY_ENDS if is_thorough else _FEW_ENDS, strict=True
    )
    return torch.tensor([end + (end - inner) * by for (end, inner), own in pairs for by in own])


def best_ranges(
    format: Format, x: Tensor, importance: Tensor, *, is_thorough: bool
) -> tuple[Tensor, Tensor]:
    """Return each group's scale, and the value of code 0, which isn't above zero."""
    margins = x.new_tensor(_MANY_MARGINS if is_thorough else _FEW_MARGINS)
    below, above = torch.cartesian_prod(margins, margins).T.view(2, -1, *[1] * (x.ndim - 1))
    least, steps = x.amin(-1).clamp_(max=0), format.high + below + above
    scales = (x.amax(-1) - least).clamp_(min=_TINY) / steps
    offsets = least + below * scales
    wanted = (x - offsets[..., None]).div_(scales[..., None])
    levels = format.snap(wanted)
    errors = wanted.sub_(levels)
    mean_level, mean_error = (torch.linalg.vecdot(each, importance) for each in (levels, errors))
    stretch, cost = _line(
        levels.sub_(mean_level[..., None]), errors.sub_(mean_error[..., None]), importance
    )
    solved = offsets + scales * (mean_error - stretch * mean_level)
    is_legal = solved <= 0  # otherwise the trial stays as it is
    cost = cost.where(is_legal, torch.linalg.vecdot(errors, importance) + mean_error.square())
    scale, offset = _best(
        cost / steps.square(), scales * (1 + stretch * is_legal), solved.where(is_legal, offsets)
    )
    return scale.clamp(min=0), offset.clamp(max=0)


def best_trial(
    format: Format, x: Tensor, importance: Tensor, scales: Tensor, offsets: Tensor | None = None
) -> Tensor:
    """Return each group's index, along the first axis, of the scale that rounds it best."""
    wanted = (x if offsets is None else x - offsets[..., None]) / scales[..., None]
    errors = wanted.sub_(format.snap(wanted)).square_()
    costs: Tensor = torch.linalg.vecdot(errors, importance) * scales.square()
    return costs.min(0, keepdim=True).indices


def _line(levels: Tensor, errors: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """Return the slope of the errors over the levels, and the squared error that it leaves.

    The errors are squared in place.
    """
    weighted = levels * importance
    product = torch.linalg.vecdot(weighted, errors)
    slope = product / (torch.linalg.vecdot(weighted, levels) + 1e-6)
    return slope, torch.linalg.vecdot(errors.square_(), importance) - slope * product


def _best(cost: Tensor, *values: Tensor) -> list[Tensor]:
    index = cost.min(0, keepdim=True).indices
    return [each.gather(0, index)[0] for each in values]
