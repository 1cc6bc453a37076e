"""Choose an exact number of the lowest scores, with ties broken by position.

Every masker that computes scores uses this module to decide what to cut. `select` ranks the scores
of one or more tensors together, and `select_in_rows` ranks within each row of a matrix. The masks
that they return are False for what is chosen, and True for what is kept.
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
_SAMPLE_ABOVE = 1 << 14  # up to this many candidates are all ranked, without sampling
_PAIRWISE_UP_TO = 16  # rows this short are ranked by comparing every pair


class Scores(Protocol):
    """A flat sequence of float scores: a tensor, or an object that computes them when indexed."""

    @property
    def device(self) -> torch.device: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: slice | Tensor, /) -> Tensor: ...


class Candidates(NamedTuple):
    """Scores, and a flag for each that says whether it may be chosen. None means that all may."""

    scores: Scores
    eligible: Tensor | None = None


@dataclass(frozen=True)
class Source:
    """A layer's candidates, computed on demand so that only one layer's are in memory at a time."""

    size: int
    compute: Callable[[], Candidates]


class _Bound(NamedTuple):
    """A bound on the cut-off. Candidates are ordered by score and then position, so none tie.

    Positions count through all the sources, as if they were concatenated.
    """

    score: float
    position: float


_BOTTOM, _TOP = _Bound(-math.inf, -1), _Bound(math.inf, math.inf)


def select(sources: Sequence[Source], count: int, *, low_memory: bool = False) -> Iterator[Tensor]:
    """Choose the `count` lowest eligible scores over all sources, or all if there are fewer.

    The cut-off score is first estimated from a random sample, as a lower and an upper bound. One
    pass then chooses everything below the lower bound and keeps everything above the upper one, so
    only the few scores in between have to be ranked (after Floyd and Rivest, 1975). The result
    doesn't depend on the sample: if the cut-off isn't between the bounds, wider ones are tried.

    Args:
        low_memory: Keep only one source's mask in memory at a time, at the cost of another pass.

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
            _Bound(float(scores[low]), int(positions[low])) if low >= 0 else _BOTTOM,
            _Bound(float(scores[high]), int(positions[high])) if high < len(scores) else _TOP,
            low_memory,
        )
        if masks is not None:
            return masks
        margin *= 4


def _sample(sources: Sequence[Source], stride: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the scores and positions of about one in `stride` eligible candidates, by score."""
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
    sources: Sequence[Source], count: int, low: _Bound, high: _Bound, low_memory: bool
) -> Iterator[Tensor] | None:
    """Do the work of `select` if the cut-off lies between the two bounds, or else return None."""
    offsets = [0, *itertools.accumulate(source.size for source in sources)]
    masks, bands, band_scores = {}, [], []

    def split(index: int) -> tuple[Tensor, Tensor, Tensor]:
        return _split(sources[index].compute(), offsets[index], low, high)

    for index in range(len(sources)):
        mask, band, scores = split(index)
        count -= len(mask) - count_true(mask)
        if not low_memory:
            masks[index] = mask
        bands.append(band)
        band_scores.append(scores.cpu().numpy())

    undecided = np.concatenate(band_scores)
    if count < 0 or (count > len(undecided) and high is not _TOP):
        return None
    chosen = torch.from_numpy(_lowest(undecided, count)).split([len(band) for band in bands])

    def finish(index: int) -> Tensor:
        mask, band = split(index)[0] if low_memory else masks.pop(index), bands[index]
        mask[band[chosen[index].to(band.device)]] = False
        return mask

    return map(finish, range(len(sources)))


def _split(
    candidates: Candidates, offset: int, low: _Bound, high: _Bound
) -> tuple[Tensor, Tensor, Tensor]:
    """Divide one source's eligible candidates at the two bounds.

    Args:
        offset: The position of the source's first score among those of all sources.

    Returns:
        A mask that is False for the candidates up to and including `low`. Then the indices and the
        scores of the undecided ones, which come after `low` but not after `high`.
    """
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


def _after(scores: Tensor, offset: int, bound: _Bound) -> Any:
    """Return which scores come after the bound. `offset` is the position of the first score."""
    values = _array(scores)
    ties_from = bound.position + 1 - offset
    if ties_from <= 0:
        return values >= bound.score
    after = values > bound.score
    if ties_from < len(values):
        after[int(ties_from) :] = values[int(ties_from) :] >= bound.score
    return after


def _lowest(scores: NDArray[Any], count: int) -> NDArray[np.bool_]:
    """Return flags that are True for the `count` lowest scores, taking equal ones in order."""
    if count == 0 or count >= len(scores):
        return np.full(len(scores), count > 0)
    threshold = np.partition(scores, count - 1)[count - 1]
    chosen: NDArray[np.bool_] = scores < threshold
    chosen[np.flatnonzero(scores == threshold)[: count - np.count_nonzero(chosen)]] = True
    return chosen


def select_in_rows(scores: Tensor, count: int, kept: Tensor | None = None) -> Tensor:
    """Choose the `count` lowest scores in each row of a matrix.

    Args:
        kept: An existing mask. The positions that it has already cut are chosen first.

    Returns:
        A mask that is False where chosen, and wherever `kept` is False.
    """
    width = scores.shape[1]
    mask = torch.ones_like(scores, dtype=torch.bool, memory_format=torch.contiguous_format)
    if count == 0:
        return mask if kept is None else mask.logical_and_(kept)
    choose = _by_pairs if width <= _PAIRWISE_UP_TO else _by_threshold
    step = max(1, _CHUNK // width)
    for start in range(0, len(scores), step):
        rows = slice(start, start + step)
        chunk = scores[rows]
        if kept is not None:
            chunk = torch.where(
                kept[rows], chunk.clamp(min=torch.finfo(chunk.dtype).min), -math.inf
            )
        choose(chunk, count, mask[rows])
    return mask if kept is None else mask.logical_and_(kept)


def _by_pairs(scores: Tensor, count: int, mask: Tensor) -> None:
    """Fill in `mask` for short rows, ranking each row by comparing every pair of columns."""
    width = scores.shape[1]
    columns = [_array(column.contiguous()) for column in scores.unbind(1)]
    # Start from the ranks of an ascending row, then correct them for each pair out of order.
    order = torch.arange(width, dtype=torch.uint8, device=scores.device)
    ranks = list(_array(order[:, None].repeat(1, len(scores))))
    for earlier, later in itertools.combinations(range(width), 2):
        swapped = (columns[earlier] > columns[later]).view(ranks[0].dtype)
        ranks[earlier] += swapped
        ranks[later] -= swapped
    for column, rank in enumerate(ranks):
        _array(mask)[:, column] = rank >= count


def _by_threshold(scores: Tensor, count: int, mask: Tensor) -> None:
    """Fill in `mask` for long rows, by comparing each row with its `count`-th lowest score."""
    threshold = scores.kthvalue(count, dim=1, keepdim=True).values
    tied = scores == threshold
    ties_to_cut = count - (scores < threshold).sum(1, keepdim=True)
    mask.copy_((scores > threshold) | (tied & (tied.cumsum(1) > ties_to_cut)))


def count_true(mask: Tensor) -> int:
    return int(np.count_nonzero(mask.numpy()) if mask.is_cpu else mask.count_nonzero())


def _array(tensor: Tensor) -> Any:
    """Return a NumPy view of a CPU tensor, or the tensor itself if it is on another device.

    NumPy's comparisons are vectorised, and about four times as fast as torch's on the CPU. The
    code above uses only operators that the two share.
    """
    return tensor.numpy() if tensor.is_cpu else tensor
