"""Choosing the lowest scores: an exact count, with ties broken by position.

Every masker that scores ends up here. `select` ranks over one or many tensors, and
`select_in_rows` within each row of one.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_CHUNK = 1 << 19  # elements handled at a time, so that temporaries stay in the cache
_SAMPLE_ABOVE = 1 << 14  # fewer candidates than this are ranked outright
_PAIRWISE_UP_TO = 16  # rows this short are ranked by comparing every pair


class Scores(Protocol):
    """Flat float scores: a tensor, or something that computes just the ones asked for."""

    @property
    def device(self) -> torch.device: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: slice | Tensor, /) -> Tensor: ...


class Candidates(NamedTuple):
    """Scores, and which of them may be chosen (None: all)."""

    scores: Scores
    eligible: Tensor | None = None


@dataclass(frozen=True)
class Source:
    """Candidates that are computed when needed, so that one layer's are in memory at a time."""

    size: int
    compute: Callable[[], Candidates]


class _Pivot(NamedTuple):
    """A point in the order by score and then by position, in which there are no ties."""

    score: float
    position: float


_BOTTOM, _TOP = _Pivot(-math.inf, -1), _Pivot(math.inf, math.inf)


def select(sources: Sequence[Source], count: int, *, frugal: bool = False) -> Iterator[Tensor]:
    """Choose the `count` lowest eligible scores over all sources, or all if there are fewer.

    A sample brackets the threshold, one pass settles everything outside the bracket, and only the
    few scores inside it are ranked (after Floyd and Rivest, 1975). The result doesn't depend on
    the sample: if the bracket misses, a wider one is tried.

    Args:
        frugal: Hold only one source's mask at a time, for the price of another pass.

    Returns:
        For each source, a flat mask that is False where chosen.
    """
    if len(sources) == 1:
        sources = [Source(sources[0].size, functools.cache(sources[0].compute))]
    total = sum(source.size for source in sources)
    if total <= _SAMPLE_ABOVE:
        scores, positions, stride = np.empty(0), np.empty(0, dtype=np.int64), 1
    else:
        stride = round(total ** (1 / 3))
        scores, positions = _sample(sources, stride)

    rank, margin = count // stride, 2 * math.isqrt(len(scores)) + 1
    while True:
        low, high = min(rank, len(scores)) - margin, rank + margin
        masks = _select_between(
            sources,
            count,
            _Pivot(float(scores[low]), int(positions[low])) if low >= 0 else _BOTTOM,
            _Pivot(float(scores[high]), int(positions[high])) if high < len(scores) else _TOP,
            frugal,
        )
        if masks is not None:
            return masks
        margin *= 4


def _sample(sources: Sequence[Source], stride: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The scores and positions of about one in `stride` eligible candidates, in order."""
    generator = np.random.default_rng(0)
    all_scores, all_positions, offset = [], [], 0
    for source in sources:
        scores, eligible = source.compute()
        starts = np.arange(0, source.size, stride)
        drawn = starts + generator.integers(stride, size=len(starts))
        picks = torch.from_numpy(drawn[drawn < source.size]).to(scores.device)
        if eligible is not None:
            picks = picks[eligible[picks]]
        all_scores.append(scores[picks].cpu().numpy())
        all_positions.append(picks.cpu().numpy() + offset)
        offset += source.size
        del scores, eligible
    sample = np.concatenate(all_scores)
    order = np.argsort(sample, kind="stable")
    return sample[order], np.concatenate(all_positions)[order]


def _select_between(
    sources: Sequence[Source], count: int, low: _Pivot, high: _Pivot, frugal: bool
) -> Iterator[Tensor] | None:
    """`select`, given that the threshold lies between two pivots. None if it doesn't."""
    offsets = [0, *itertools.accumulate(source.size for source in sources)]
    masks, bands, band_scores = {}, [], []

    def split(index: int) -> tuple[Tensor, Tensor, Tensor]:
        return _split(sources[index].compute(), offsets[index], low, high)

    for index in range(len(sources)):
        mask, band, scores = split(index)
        count -= len(mask) - count_true(mask)
        if not frugal:
            masks[index] = mask
        bands.append(band)
        band_scores.append(scores.cpu().numpy())

    undecided = np.concatenate(band_scores)
    if count < 0 or (count > len(undecided) and high is not _TOP):
        return None
    chosen = torch.from_numpy(_lowest(undecided, count)).split([len(band) for band in bands])

    def finish(index: int) -> Tensor:
        mask, band = split(index)[0] if frugal else masks.pop(index), bands[index]
        mask[band[chosen[index].to(band.device)]] = False
        return mask

    return map(finish, range(len(sources)))


def _split(
    candidates: Candidates, offset: int, low: _Pivot, high: _Pivot
) -> tuple[Tensor, Tensor, Tensor]:
    """A mask that is False up to `low`, and the positions and scores from there to `high`."""
    scores, eligible = candidates
    mask = torch.empty(len(scores), dtype=torch.bool, device=scores.device)
    band = [mask.new_empty(0, dtype=torch.long)]
    for start in range(0, len(scores), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        values = scores[chunk]
        above_low = _after(values, offset + start, low)
        inside = above_low & ~_after(values, offset + start, high)
        if eligible is not None:
            allowed = _array(eligible[chunk])
            inside &= allowed
            above_low |= ~allowed
        _array(mask)[chunk] = above_low
        found = inside.nonzero()
        band.append(torch.as_tensor(found[0] if isinstance(found, tuple) else found[:, 0]) + start)
    positions = torch.cat(band)
    return mask, positions, scores[positions]


def _after(scores: Tensor, offset: int, pivot: _Pivot) -> Any:
    """Which of the scores, the first of them at position `offset`, come after the pivot."""
    values = _array(scores)
    ties_from = pivot.position + 1 - offset
    if ties_from <= 0:
        return values >= pivot.score
    after = values > pivot.score
    if ties_from < len(values):
        after[int(ties_from) :] = values[int(ties_from) :] >= pivot.score
    return after


def _lowest(scores: NDArray[Any], count: int) -> NDArray[np.bool_]:
    if count == 0 or count >= len(scores):
        return np.full(len(scores), count > 0)
    threshold = np.partition(scores, count - 1)[count - 1]
    chosen: NDArray[np.bool_] = scores < threshold
    chosen[np.flatnonzero(scores == threshold)[: count - np.count_nonzero(chosen)]] = True
    return chosen


def select_in_rows(scores: Tensor, count: int, kept: Tensor | None = None) -> Tensor:
    """Choose the `count` lowest in each row of a matrix, what `kept` has already cut first.

    Returns:
        A mask that is False where chosen, and wherever `kept` is.
    """
    width = scores.shape[1]
    mask = torch.ones_like(scores, dtype=torch.bool, memory_format=torch.contiguous_format)
    choose = _by_pairs if width <= _PAIRWISE_UP_TO else _by_threshold
    step = max(1, _CHUNK // width)
    for start in range(0, len(scores) if count else 0, step):
        rows = slice(start, start + step)
        chunk = scores[rows]
        if kept is not None:
            chunk = torch.where(
                kept[rows], chunk.clamp(min=torch.finfo(chunk.dtype).min), -math.inf
            )
        choose(chunk, count, mask[rows])
    return mask if kept is None else mask.logical_and_(kept)


def _by_pairs(scores: Tensor, count: int, mask: Tensor) -> None:
    width = scores.shape[1]
    columns = [_array(column.contiguous()) for column in scores.unbind(1)]
    # Start from the rank that each would have if it beat all earlier ones and no later one.
    order = torch.arange(width, dtype=torch.uint8, device=scores.device)
    ranks = list(_array(order[:, None].repeat(1, len(scores))))
    for earlier, later in itertools.combinations(range(width), 2):
        swapped = (columns[earlier] > columns[later]).view(ranks[0].dtype)
        ranks[earlier] += swapped
        ranks[later] -= swapped
    for column, rank in enumerate(ranks):
        _array(mask)[:, column] = rank >= count


def _by_threshold(scores: Tensor, count: int, mask: Tensor) -> None:
    threshold = scores.kthvalue(count, dim=1, keepdim=True).values
    tied = scores == threshold
    ties_to_cut = count - (scores < threshold).sum(1, keepdim=True)
    mask.copy_((scores > threshold) | (tied & (tied.cumsum(1) > ties_to_cut)))


def count_true(mask: Tensor) -> int:
    return int(np.count_nonzero(mask.numpy()) if mask.is_cpu else mask.count_nonzero())


def _array(tensor: Tensor) -> Any:
    """The same memory, as a NumPy array where that is possible.

    NumPy's comparisons are vectorised, and about four times as fast as torch's on the CPU. The
    code above uses only operators that the two share.
    """
    return tensor.numpy() if tensor.is_cpu else tensor
