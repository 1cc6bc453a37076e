import copy
import itertools
import json
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import nni_compress as nc
from nni_compress.search.budgeting.allocation import Options, allocate
from nni_compress.search.budgeting.costs import CostModel
from nni_compress.search.budgeting.meter import CostMeter
from tests import zoo
from tests.support import assert_same, mlp, named, snapshot, traces_of_pruning
from tests.surgery.support import Net


def redundant():
    """`spare` has eight distinct neurons, each eight times. `vital` needs all of its own."""
    model = named(
        spare=nn.Linear(32, 64),
        relu1=nn.ReLU(),
        vital=nn.Linear(64, 64),
        relu2=nn.ReLU(),
        head=nn.Linear(64, 32),
    )
    for tensor in model.spare.parameters():
        tensor.detach().copy_(torch.cat([tensor[:8]] * 8))
    return model.eval()


DATA = list(torch.randn(1024, 32, generator=torch.Generator().manual_seed(1)).split(256))
X = DATA[0][:2]


def error(model, dense, inputs):
    with torch.no_grad():
        expected = zoo.run(dense, inputs)
        return float((zoo.run(model, inputs) - expected).square().mean() / expected.var())


def from_zoo(name):
    dense = zoo.build(name)
    batches = [zoo.inputs_for(dense, batch=8, length=20, size=16) for _ in range(5)]
    return zoo.enliven(dense, batches[0]), batches


def test_the_cut_goes_where_it_costs_nothing():
    dense = redundant()
    before = snapshot(dense)
    result = nc.auto_compress(dense, X, DATA, macs=0.5)
    assert result.model.vital.out_features == 64
    assert error(result.model, dense, torch.randn(99, 32)) < 1e-3
    assert "macs: 49.6% of the dense model's (budget 50.0%)" in str(result)
    assert_same(dense.state_dict(), before)
    assert traces_of_pruning(dense) == traces_of_pruning(result.model) == []


@pytest.mark.parametrize(
    ("name", "budgets"),
    [
        ("unet", {"macs": 0.4}),
        ("unet", {"params": 0.3}),
        ("unet", {"macs": 0.6, "params": 0.3}),
        ("llama", {"macs": 0.5}),
        ("t5", {"params": 0.7}),
        ("gpt2", {"nonzeros": 0.7}),
    ],
)
def test_budgets_are_used_up_and_the_config_list_reproduces_the_model(name, budgets):
    dense, batches = from_zoo(name)
    result = nc.auto_compress(dense, batches[0], batches, **budgets)
    before, after = (nc.profile(model, batches[0]) for model in (dense, result.model))
    used = max(getattr(after, k) / getattr(before, k) / budget for k, budget in budgets.items())
    assert 0.97 <= used <= 1

    config_list = json.loads(json.dumps(result.config_list))
    algorithm = result.report.pruning_algorithm
    again = nc.OneshotPruner(dense, config_list, algorithm, dummy_input=batches[0]).compress(
        batches
    )
    again = again if "nonzeros" in budgets else nc.shrink(again, batches[0]).model
    assert_same(again.state_dict(), result.model.state_dict())


def test_a_common_shift_of_the_logits_changes_no_curve():
    model = redundant()
    plain = nc.sensitivity(model, X, DATA).curves[1].errors
    model.head.bias.detach().add_(-8)
    assert nc.sensitivity(model, X, DATA).curves[1].errors == pytest.approx(
        plain, rel=0.01, abs=1e-6
    )


def test_uneven_sparsity_beats_even():
    dense = redundant()
    result = nc.auto_compress(dense, X, DATA, nonzeros=0.3)
    even = [{"op_types": ["default"], "sparsity": 0.7}]
    uniform = nc.OneshotPruner(copy.deepcopy(dense), even, "refit").compress(DATA)
    fresh = torch.randn(999, 32)
    assert error(result.model, dense, fresh) < 0.7 * error(uniform, dense, fresh)


def test_a_latency_budget_is_corrected_by_measurement(monkeypatch):
    """On a made-up machine, where time has a large fixed part that no layer's timing shows."""
    share = CostMeter.share

    def made_up(self, model, kind, *_):
        return (
            0.4 + 0.6 * share(self, model, "macs")
            if kind == "latency"
            else share(self, model, kind)
        )

    monkeypatch.setattr(CostMeter, "share", made_up)
    monkeypatch.setattr("nni_compress.search.budgeting.costs.TIMED_SECONDS", 0)
    dense, batches = from_zoo("unet")
    reached = nc.auto_compress(dense, batches[0], batches, latency=0.7).report.reached
    assert 0.63 <= reached["latency"] <= 0.7


@pytest.mark.parametrize("higher_is_better", [True, False])
def test_max_drop_finds_a_small_model_that_passes(higher_is_better):
    dense, fresh = redundant(), torch.randn(999, 32)

    def evaluator(model):
        return error(model, dense, fresh) * (-1 if higher_is_better else 1)

    arguments = {"evaluator": evaluator, "higher_is_better": higher_is_better}
    strict, loose = (
        nc.auto_compress(dense, X, DATA, max_drop=d, **arguments) for d in (1e-4, 0.05)
    )
    assert abs(evaluator(strict.model)) <= 1e-4 < abs(evaluator(loose.model)) <= 0.05
    assert zoo.parameters(loose.model) < zoo.parameters(strict.model) < 0.4 * zoo.parameters(dense)
    assert strict.report.scores == {"dense": 0, "compressed": evaluator(strict.model)}


def test_config_list_and_round_to_limit_the_choice():
    limits = [{"op_names": ["spare"], "sparsity": 0.25}, {"op_names": ["vital"]}]
    model = nc.auto_compress(redundant(), X, DATA, macs=0.6, config_list=limits, round_to=6).model
    assert model.spare.out_features == 48
    assert model.vital.out_features % 6 == 0
    without = [{"op_names": ["spare"], "exclude": True}]
    assert (
        nc.auto_compress(redundant(), X, DATA, macs=0.6, config_list=without).model[0].out_features
        == 64
    )


def test_what_cannot_shrink_or_is_never_reached_is_left_out():
    def forward(m, x):
        hidden = m.b(m.a(x).relu().view(-1, 64)).relu()
        return (m.c(hidden), m.aux2(m.aux1(hidden).relu())) if m.training else m.c(hidden)

    sizes = {"a": (32, 64), "b": (64, 64), "c": (64, 8), "aux1": (64, 16), "aux2": (16, 8)}
    dense = Net(forward, **{name: nn.Linear(*size) for name, size in sizes.items()}).eval()
    result = nc.auto_compress(dense, X, DATA, macs=0.6)
    assert 0.58 < result.report.reached["macs"] <= 0.6
    assert "view" in result.report.pinned["a"]
    assert "never reaches" in result.report.pinned["aux1"]


@pytest.mark.filterwarnings("ignore:.*only 40 samples")
def test_a_budget_that_cannot_be_met_names_the_smallest_that_can():
    dense, batches = from_zoo("bert")
    with pytest.raises(nc.ConfigError, match="Most of that is in '.*embeddings.*stay: ") as raised:
        nc.auto_compress(dense, batches[0], batches, params=0.05)
    smallest = float(re.search(r"reached is params=([\d.]+)\. ", str(raised.value))[1])
    result = nc.auto_compress(dense, batches[0], batches, params=smallest)
    assert result.report.reached["params"] == pytest.approx(smallest, abs=1e-3)


def test_a_whole_budget_gives_a_copy():
    dense = redundant()
    assert_same(
        nc.auto_compress(dense, X, iter(DATA), macs=1).model.state_dict(), dense.state_dict()
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "there is no budget"),
        ({"macs": 50}, "did you mean 0.5"),
        ({"macs": 0.5, "nonzeros": 0.5}, "nonzeros and macs contradict"),
        ({"nonzeros": 0.5, "round_to": 8}, "nonzeros and round_to contradict"),
        ({"macs": 0.5, "max_drop": 1, "evaluator": len}, "max_drop and macs contradict"),
        ({"max_drop": 1}, "evaluator is None"),
        ({"max_drop": 1, "evaluator": lambda model: 1 / 0}, "dense model with ZeroDivisionError"),
        ({"max_drop": 1, "evaluator": lambda model: float("nan")}, "returned nan"),
        ({"max_drop": 1, "evaluator": lambda model: {"accuracy": 1}}, "one finite number"),
        ({"macs": 0.5, "config_list": [{"op_names": ["vital"], "pattern": "2:4"}]}, "'pattern'"),
        ({"macs": 0.5, "config_list": [{"op_names": ["vitl"]}]}, "did you mean 'vital'"),
        ({"macs": 0.5, "config_list": [{"op_names": ["head"]}]}, "macs=1. .*'head' stay"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(nc.ConfigError, match=message):
        nc.auto_compress(redundant(), X, DATA, **arguments)


def test_sensitivity_agrees_with_a_real_cut_and_plots(tmp_path):
    dense = redundant()
    curves = nc.sensitivity(dense, X, DATA)
    spare, vital = curves
    assert (spare.name, spare.size, spare.unit) == ("spare", 64, "filters")
    assert np.interp(0.8, spare.sparsities, spare.errors) < 1e-4
    config_list = [{"op_names": ["vital"], "sparsity": 0.7}]
    cut = nc.OneshotPruner(copy.deepcopy(dense), config_list, "refit_filter", dummy_input=X)
    inputs = torch.randn(2000, 32)
    actual, wanted = (y - y.mean(1, True) for y in (cut.compress(DATA)(inputs), dense(inputs)))
    real = (actual - wanted).square().sum() / wanted.square().sum()
    assert np.interp(0.7, vital.sparsities, vital.errors) == pytest.approx(real.item(), rel=0.2)
    curves.plot(tmp_path / "curves.svg")
    assert "vital" in (tmp_path / "curves.svg").read_text()
    assert [c.unit for c in nc.sensitivity(dense, X, DATA, unstructured=True)] == ["weights"] * 3


def test_coarse_steps_are_traded_to_use_the_limit_up():
    shares = np.linspace(0, 0.75, 4)
    options = [Options(shares, shares**2), Options(shares, 3 * shares**2)]
    limits = [(CostModel(np.array([0.6, 0.4]), np.eye(2)[:, None]), 0.801)]
    assert (allocate(options, limits), allocate(options, limits, 0.97)) == ([2, 0], [0, 2])


@given(st.integers(0, 10**6), st.floats(0.2, 0.9))
def test_the_allocation_is_within_the_limit_and_near_the_best(seed, limit):
    random, shares = np.random.default_rng(seed), np.linspace(0, 0.95, 20)
    options = [Options(shares, random.uniform(0.1, 1) * shares**2) for _ in range(3)]
    chain = np.array([[[1, 0, 0], [0, 0, 0]], [[1, 0, 0], [0, 1, 0]], [[0, 1, 0], [0, 0, 1]]])
    cost = CostModel(random.dirichlet([5, 5, 5]), chain.astype(float))
    chosen = allocate(options, [(cost, limit)])
    assert cost.share(shares[chosen]) <= limit

    every = np.array(list(itertools.product(range(20), repeat=3)))
    costs = (1 - np.einsum("tak,nk->nta", chain, shares[every])).prod(2) @ cost.weights
    errors = sum(knob.errors[every[:, index]] for index, knob in enumerate(options))
    ours = sum(knob.errors[index] for knob, index in zip(options, chosen, strict=True))
    assert ours <= 1.25 * errors[costs <= limit].min() + 0.005


def test_the_search_reports_to_the_packages_logger(caplog):
    model, batches = mlp(), list(torch.randn(64, 8).split(16))
    with caplog.at_level("INFO", logger="nni_compress"):
        nc.auto_compress(model, batches[0], batches, macs=0.5)
    assert "updated the masks of 'fc1' at step 0" in caplog.messages
    assert "built a refitted model with macs 50.0%" in caplog.messages
