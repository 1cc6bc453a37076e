import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.distributed.workers import call, join_group


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    """Calls `function(rank, *args)` in two gloo processes, and returns both results."""
    store, context = (
        tmp_path_factory.mktemp("ranks") / "store",
        multiprocessing.get_context("spawn"),
    )
    pools = [ProcessPoolExecutor(1, context, join_group, (rank, store)) for rank in range(2)]

    def run(function, *args):
        calls = [pool.submit(call, function, rank, *args) for rank, pool in enumerate(pools)]
        return [each.result() for each in calls]

    yield run
    for pool in pools:
        pool.shutdown()
