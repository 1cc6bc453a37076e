import gc

import pytest
import torch
from hypothesis import settings

from nni_compress.profiling import timing
from nni_compress.sparse import compile as compiling

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    # The libraries' objects live to the end. Scanning them takes a second in each full collection.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _brief_timings():
    """Most reports time a model for up to a second, and no test asserts such a time."""
    measure = timing.median_seconds
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "median_seconds", lambda calls, _, device: measure(calls, 0, device))
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def sparse_wins(monkeypatch):
    """Made-up times, so that tiny layers are chosen, and the same ones on every machine."""
    times = {"layer": [2.0, 1.0], "model": [2.0, 1.0]}

    def layer_seconds(calls, *_):
        assert [call() for call in calls]
        return times["layer"]

    monkeypatch.setattr(compiling, "median_seconds", layer_seconds)
    monkeypatch.setattr(compiling, "latencies_ms", lambda *_: times["model"])
    return times
