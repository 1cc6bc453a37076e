"""Statistics layer by layer, as a user's own sequential masker sees them."""

import copy
import errno
import io
import signal
import tempfile
import threading

import pytest
import torch
from torch import nn

import nni_compress as nc
from nni_compress.pruners.guard import Guard
from nni_compress.pruners.mask_set import MaskSet
from nni_compress.support import tensor_store
from tests import zoo
from tests.support import assert_same, default, mlp, snapshot, traces_of_pruning, zeros
from tests.surgery.support import Net


class Mean(nc.Statistic):
    observes = "inputs"

    def update(self, inputs):
        self.add(total=inputs.sum(0), samples=len(inputs))


class Spy(nc.WeightMasker):
    sequential = True
    statistics = {"mean": Mean}

    def __init__(self, model, pruner):
        super().__init__(model, pruner)
        self.seen = {}

    def score(self, wrapper):
        assert [w for w in self.pruner.get_modules_wrapper() if w.statistics] == [wrapper]
        self.seen[wrapper.label] = wrapper.statistics["mean"].sums
        return wrapper.weight.abs()


def spy_on(model, batches, config=None, **arguments):
    pruner = nc.OneshotPruner(model, config or default(0.5), Spy)
    pruner.compress(batches, **arguments)
    return pruner.masker.seen


def test_layers_come_in_execution_order_and_see_the_pruned_ones_before():
    model = Net(
        lambda m, x: m.a(m.b(m.c(x))), a=nn.Linear(4, 4), b=nn.Linear(4, 4), c=nn.Linear(4, 4)
    )
    x = torch.randn(10, 4)
    seen = spy_on(model, x.split(3))
    assert list(seen) == ["c", "b", "a"]
    torch.testing.assert_close(seen["a"]["total"], model.b(model.c(x)).sum(0))


@pytest.mark.parametrize("masker", ["wanda", "refit"])
def test_each_layer_runs_a_fixed_number_of_times_whatever_the_depth(masker):
    def calls_of_first_layer(depth):
        model, calls = nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth))), []
        model[0].register_forward_pre_hook(lambda *_: calls.append(1))
        nc.OneshotPruner(model, default(0.5), masker).compress(torch.randn(30, 4).split(10))
        return len(calls)

    assert calls_of_first_layer(2) == calls_of_first_layer(20) <= 7


@pytest.mark.parametrize("name", ["bert", "gpt2"])
@pytest.mark.parametrize("by_keyword", [True, False])
def test_padding_does_not_count(name, by_keyword):
    model = zoo.build(name)
    batch = zoo.inputs_for(model, batch=3, length=7)  # two of its tokens are padding
    config = [{"op_partial_names": [".1."], "sparsity": 0.5}]
    if by_keyword:
        seen = spy_on(model, [batch], config)
    else:
        seen = spy_on(
            model,
            [tuple(batch.values())],
            config,
            forward=lambda m, b: m(b[0], attention_mask=b[1]),
        )
    assert {int(sums["samples"]) for sums in seen.values()} == {19}


@pytest.mark.parametrize("shrunk", [False, True])
def test_torchs_attention_is_opened_up(shrunk):
    model = nn.TransformerEncoderLayer(8, 2, 16).eval()
    x, padding = torch.randn(5, 3, 8), torch.arange(5) > torch.tensor([[4], [3], [1]])
    if shrunk:
        model = nc.shrink(nc.L1FilterPruner(model, default(0.5), dummy_input=x).compress(), x).model
    seen = spy_on(model, [{"src": x, "src_key_padding_mask": padding}])
    assert list(seen) == ["self_attn.in_proj_weight", "self_attn.out_proj", "linear1", "linear2"]
    normed = model.norm1(x + model.self_attn(x, x, x, key_padding_mask=padding)[0])
    torch.testing.assert_close(seen["linear1"]["total"], normed[~padding.T].sum(0))


def test_a_layer_that_runs_twice_is_seen_both_times():
    model = Net(lambda m, x: m.a(m.a(x)), a=nn.Linear(4, 4))
    assert spy_on(model, [torch.randn(5, 4)])["a"]["samples"] == 10


def test_batches_may_take_different_branches():
    parts = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "c": nn.Linear(4, 4)}
    model = Net(lambda m, x: m.c((m.a if len(x) > 5 else m.b)(x)), **parts)
    seen = spy_on(model, [torch.randn(4, 4), torch.randn(6, 4)])
    assert {name: int(sums["samples"]) for name, sums in seen.items()} == {"a": 6, "b": 4, "c": 10}
    with pytest.raises(nc.ConfigError, match="never reached 'b'"):
        spy_on(model, [torch.randn(6, 4)])


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ZeroDivisionError])
def test_a_failure_half_way_leaves_nothing_behind(failure):
    def forward(m, x):
        hidden = m.body.fc1(x)
        if len(x) == 21:
            raise failure
        return m.body.fc2(hidden)

    model, threads = Net(forward, body=mlp()), threading.active_count()
    before = snapshot(model)
    with pytest.raises(failure):
        nc.OneshotPruner(model, default(0.5), "refit").compress(
            [torch.randn(n, 8) for n in (20, 21, 22)]
        )
    assert_same(snapshot(model), before)
    assert (traces_of_pruning(model), threading.active_count(), model.training) == (
        [],
        threads,
        True,
    )


def test_a_batch_that_is_a_slice_is_copied_without_the_rest():
    model, sizes = mlp(), []
    model.register_forward_pre_hook(
        lambda _, args: sizes.append(args[0].untyped_storage().nbytes())
    )
    nc.OneshotPruner(model, default(0.5), "refit").compress(torch.randn(320, 8).split(32))
    assert set(sizes) == {32 * 8 * 4}


def test_ctrl_c_while_writing_waits_until_all_layers_are_written(monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    apply = Guard.apply
    monkeypatch.setattr(
        Guard, "apply", lambda self: (apply(self), signal.raise_signal(signal.SIGINT))
    )
    model = mlp()
    with pytest.raises(KeyboardInterrupt):
        nc.LevelPruner(model, default(0.5)).compress()
    assert (zeros(model.fc1.weight), zeros(model.fc2.weight)) == (64, 32)


class TestSpilling:
    """A plan that outgrows its share of memory moves to a temporary file."""

    @pytest.fixture
    def deep(self):
        layers = [part for _ in range(8) for part in (nn.Linear(16, 16), nn.Tanh())]
        return nn.Sequential(*layers).bfloat16(), torch.randn(256, 16).bfloat16().split(64)

    @pytest.mark.parametrize("algorithm", ["refit", "sparsegpt", "refit_filter"])
    def test_it_changes_no_result_and_keeps_few_tensors(self, deep, algorithm, monkeypatch):
        (model, data), held, write = deep, [], MaskSet.write

        def pruned():
            twin = copy.deepcopy(model)
            return nc.OneshotPruner(twin, default(0.5), algorithm, dummy_input=data[0]).compress(
                data
            )

        def spy(self, plan):
            held.append(sum(plan.values[ref] is plan.values[ref] for ref in plan.values))
            write(self, plan)

        monkeypatch.setattr(MaskSet, "write", spy)
        expected = snapshot(pruned())
        monkeypatch.setattr(tensor_store, "MEMORY_LIMIT", 0)
        assert_same(snapshot(pruned()), expected)
        assert held[0] >= 8
        assert held[1] == 1

    def test_a_full_disk_is_named_and_changes_nothing(self, deep, monkeypatch):
        class Full(io.BytesIO):
            def write(self, data):
                raise OSError(errno.ENOSPC, "No space left on device")

        (model, data), before = deep, snapshot(deep[0])
        monkeypatch.setattr(tensor_store, "MEMORY_LIMIT", 0)
        monkeypatch.setattr(tempfile, "TemporaryFile", Full)
        with pytest.raises(OSError, match="No space left on device; set TMPDIR"):
            nc.OneshotPruner(model, default(0.5), "refit").compress(data)
        assert_same(snapshot(model), before)
