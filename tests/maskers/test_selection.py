import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nni_compress.maskers import selection
from nni_compress.maskers.selection import Candidates, Source, select, select_in_rows

DRAWS = {
    "distinct": torch.randn,
    "few values": lambda n: torch.randint(3, (n,)).float(),
    "equal": torch.ones,
    "sorted": lambda n: torch.arange(n).float(),
    "infinite": lambda n: torch.tensor([-math.inf, -0.0, 0.0, math.inf])[torch.randint(4, (n,))],
}


def by_sorting(scores, eligible, count):
    order = scores.sort(stable=True).indices
    keep = torch.ones_like(eligible)
    keep[order[eligible[order]][:count]] = False
    return keep


def sources(scores, eligible):
    pairs = zip(scores, eligible, strict=True)
    return [Source(len(s), lambda s=s, e=e: Candidates(s, e)) for s, e in pairs]


@given(
    sizes=st.lists(st.sampled_from([0, 1, 7, 300, 9000, 40_000]), min_size=1, max_size=4),
    draw=st.sampled_from(list(DRAWS)),
    share=st.floats(0, 1.1),
    eligible_share=st.sampled_from([None, 0, 0.01, 0.5]),
    with_numpy=st.booleans(),
    seed=st.integers(0, 99),
)
def test_select_equals_a_stable_sort(sizes, draw, share, eligible_share, with_numpy, seed):
    torch.manual_seed(seed)
    scores = [DRAWS[draw](size) for size in sizes]
    flags = [torch.rand(size) < (2 if eligible_share is None else eligible_share) for size in sizes]
    count = int(share * sum(int(f.sum()) for f in flags))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "_CHUNK", 7001)
        if not with_numpy:  # as on any other device
            patch.setattr(selection, "_array", lambda tensor: tensor)
        given = sources(scores, [None if eligible_share is None else f for f in flags])
        masks = list(select(given, count, low_memory=count % 2 == 1))
    assert torch.equal(torch.cat(masks), by_sorting(torch.cat(scores), torch.cat(flags), count))


@pytest.mark.parametrize("offset", [-100, 100])
def test_a_misleading_sample_changes_nothing(monkeypatch, offset):
    scores = torch.randn(50_000)
    sample = np.linspace(offset, offset + 1, 1400), np.arange(1400)
    monkeypatch.setattr(selection, "_sample", lambda *_: sample)
    (mask,) = select(sources([scores], [None]), 20_000)
    assert torch.equal(mask, by_sorting(scores, torch.ones(50_000, dtype=torch.bool), 20_000))


def test_the_count_is_exact_even_if_scores_change_between_passes():
    fickle = Source(30_000, lambda: Candidates(torch.rand(30_000)))
    assert sum(int((~mask).sum()) for mask in select([fickle, fickle], 12_345)) == 12_345


@given(
    width=st.integers(1, 40),
    draw=st.sampled_from(list(DRAWS)),
    share=st.floats(0, 1),
    has_cuts=st.booleans(),
    with_numpy=st.booleans(),
)
def test_rows_equal_a_stable_sort(width, draw, share, has_cuts, with_numpy):
    scores, count = DRAWS[draw](9 * width).view(9, width), int(share * width)
    kept = torch.rand(9, width) > (0.3 if has_cuts else -1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "_CHUNK", 50)
        if not with_numpy:
            patch.setattr(selection, "_array", lambda tensor: tensor)
        mask = select_in_rows(scores, count, kept if has_cuts else None)
    for row, alive, chosen in zip(scores, kept, mask, strict=True):
        more = max(0, count - int((~alive).sum()))
        assert torch.equal(chosen, by_sorting(row, alive, more) & alive)
