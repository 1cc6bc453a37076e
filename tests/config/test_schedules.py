import pytest
from hypothesis import given
from hypothesis import strategies as st

from nni_compress.config.schedules import cubic, cut_count, geometric


@given(st.integers(0, 10_000), st.integers(0, 1000))
def test_the_count_is_the_floor_of_the_exact_product(units, thousandths):
    assert cut_count(units, thousandths / 1000) == units * thousandths // 1000


def test_the_cubic_by_hand():
    targets = [cubic(t, initial=0.0, final=0.8, start=1, end=6, frequency=2) for t in range(7)]
    assert targets == pytest.approx([0, 0, 0, 0.7, 0.7, 0.8, 0.8])


@given(
    st.lists(st.floats(0, 1), min_size=2, max_size=2).map(sorted),
    st.integers(0, 10),
    st.integers(0, 30),
    st.integers(1, 40),
)
def test_the_cubic_rises_on_its_grid_and_ends_in_time(bounds, start, length, frequency):
    initial, final = bounds
    end = start + length
    settings = {"initial": initial, "final": final, "start": start, "end": end}
    targets = [cubic(time, **settings, frequency=frequency) for time in range(end + 50)]

    assert targets[:start] == [0] * start
    assert targets == sorted(targets)
    assert set(targets[max(start, end - 1) :]) == {final}
    span = (end - start - 1) // frequency * frequency
    for time in range(start, end if span > 0 else 0):
        progress = min((time - start) // frequency * frequency / span, 1)
        assert targets[time] == pytest.approx(final + (initial - final) * (1 - progress) ** 3)


def test_each_geometric_round_cuts_the_same_share_of_the_rest():
    assert [geometric(i, 3, 0.875) for i in range(4)] == pytest.approx([0, 0.5, 0.75, 0.875])
