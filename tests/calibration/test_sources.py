"""However the batches arrive, they give the result that a plain list of them gives."""

import copy
import itertools
import threading

import pytest
import torch
from torch import nn

import nni_compress as nc
from nni_compress.calibration import data, merging
from tests.support import assert_same, default, mlp, snapshot

CALLS = {
    "auto": lambda model, batches: (
        nc.auto_compress(model, torch.ones(2, 8), batches, macs=0.5).model
    ),
    "refit": lambda model, batches: nc.OneshotPruner(model, default(0.5), "refit").compress(
        batches
    ),
    "apoz": lambda model, batches: nc.OneshotPruner(
        model, default(0.5), "apoz", dummy_input=torch.ones(2, 8)
    ).compress(batches),
    "recover": lambda model, batches: nc.recover(model.append(nn.BatchNorm1d(4)), batches),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
class TestEveryCall:
    def test_a_generator_may_refill_one_buffer(self, call):
        model, batches, buffer = mlp(), list(torch.randn(256, 8).split(16)), torch.empty(16, 8)
        expected = snapshot(call(copy.deepcopy(model), batches))
        assert_same(snapshot(call(model, (buffer.copy_(x) for x in batches))), expected)

    @pytest.mark.parametrize("limit", [("_MAX_BATCHES", 50), ("_MAX_GIB", 0)])
    def test_an_endless_source_is_refused(self, call, limit, monkeypatch):
        monkeypatch.setattr(data, *limit)
        with pytest.raises(nc.ConfigError, match="no length.*islice"):
            call(mlp(), itertools.cycle([torch.randn(4, 8)]))


def refitted(model, batches):
    """Return the refitted weights, and the most threads that were added. One shows progress."""
    before, counts = threading.active_count(), []

    def forward(model, batch):
        counts.append(threading.active_count() - before)
        return model(batch)

    config = [{"op_types": ["Linear"], "sparsity": 0.5}]
    nc.OneshotPruner(model := copy.deepcopy(model), config, "refit").compress(
        batches, forward=forward
    )
    return snapshot(model), max(counts)


def test_many_small_batches_are_joined_and_all_used():
    model = mlp()
    # Batches of one length are joined, so only in this order are the same first rows held out.
    batches = [torch.randn(1, 2 + index // 500, 8) for index in range(1500)]
    weights, threads = refitted(model, batches)
    assert threads <= 2 * merging.MAX_BATCHES + 1
    expected, _ = refitted(model, [torch.cat([batch[0] for batch in batches])])
    torch.testing.assert_close(weights, expected, atol=1e-3, rtol=0)


def test_batches_whose_first_axis_is_a_sequence_are_not_joined():
    model = nn.TransformerEncoderLayer(8, 2, 16).eval()
    with pytest.warns(UserWarning, match="uses 256 of them"):
        assert refitted(model, list(torch.randn(300, 3, 2, 8)))[1] <= 2 * merging.MAX_BATCHES + 1
