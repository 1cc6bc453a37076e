"""One budget over width, depth, sparsity and bits."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import nni_compress as nc
from nni_compress.kernels.integer import operators, skipping
from nni_compress.runtimes.torch import Torch
from nni_compress.search.budgeting import candidates
from nni_compress.search.budgeting.meter import CostMeter
from nni_compress.training import student
from tests import zoo
from tests.search.test_depth import Residual, quiet_llama
from tests.support import assert_same, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:.*(badly damaged|calibration gave it only)")
with_kernel = pytest.mark.skipif(operators.INSTRUCTIONS is None, reason="there is no kernel here")


def network():
    layers = nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 12)
    return nn.Sequential(*layers), list((torch.randn(1024, 8) @ torch.randn(8, 64)).split(128))


@pytest.fixture
def machine(monkeypatch):
    """Makes torch's latencies those of a function from a model to its share of the dense time."""
    monkeypatch.setattr("nni_compress.search.budgeting.costs.TIMED_SECONDS", 0)

    def install(share_of):
        monkeypatch.setattr(Torch, "timing", lambda *_: lambda model: lambda: [1, share_of(model)])

    return install


def time_of_network(model, *, of_integers):
    weights = [layer.weight for layer in model[::2]]
    share = sum(weight.numel() for weight in weights) / ((64 + 256 + 12) * 256)
    return share * (1 if isinstance(weights[0], torch.Tensor) else of_integers)


def saved_share(model, dense, folder):
    for name, each in (("small", model), ("dense", dense)):
        nc.save(each, folder / name)
    return (folder / "small").stat().st_size / (folder / "dense").stat().st_size


def test_where_int8_is_enough_nothing_is_cut_or_measured(monkeypatch):
    monkeypatch.setattr(candidates, "ErrorMeter", None)
    model, batches = network()
    result = nc.auto_compress(model, batches[0], batches, bytes=0.3, methods="all")
    assert [layer.weight.shape for layer in result.model[::2]] == [
        m.weight.shape for m in model[::2]
    ]
    assert [layer.weight.bits for layer in result.model[::2]] == [8, 8, 8]
    assert [each.name for each in result.report.contributions] == ["quantize"]
    assert "Nothing had to be cut" in str(result.report)


@pytest.mark.parametrize(
    ("methods", "budget"),
    [("all", 0.2), ("all", 0.07), ("quantize", 0.2), ("width", 0.5), ("sparsity", 0.4)],
)
def test_a_budget_for_bytes_is_that_of_the_saved_file(tmp_path, methods, budget):
    model, batches = network()
    before = snapshot(model)
    result = nc.auto_compress(model, batches[0], batches, bytes=budget, methods=methods)
    share = saved_share(result.model, model, tmp_path)
    assert 0.8 * budget < share == result.report.reached["bytes"] <= budget
    assert nc.load(network()[0], tmp_path / "small")(batches[0]).equal(result.model(batches[0]))
    assert_same(snapshot(model), before)


def test_four_bits_go_to_the_layer_that_matters_least():
    model, batches = nn.Sequential(Residual(), Residual()), list(torch.randn(4, 64, 8))
    for block, gain in zip(model, (3, 0.01), strict=True):
        block.inner = nn.Sequential(nn.Linear(8, 128), nn.Linear(128, 128), nn.Linear(128, 8))
        block.inner[2].weight.data *= gain
    plain = nc.auto_compress(model, batches[0], batches, bytes=1, methods="quantize").report
    budget = 0.9 * plain.reached["bytes"]
    small = nc.auto_compress(model, batches[0], batches, bytes=budget, methods="quantize").model
    assert [block.inner[1].weight.bits for block in small] == [8, 4]


def test_all_methods_meet_in_a_language_model_and_each_is_reported(tmp_path):
    model, batches = quiet_llama()
    result = nc.auto_compress(model, batches[0], batches, bytes=0.13, methods="all")
    report = pickle.loads(pickle.dumps(result.report))
    assert {"depth", "quantize"} <= {each.name for each in report.contributions}
    sizes = [each.costs["bytes"] for each in report.contributions]
    assert sizes == sorted(sizes, reverse=True)
    assert (
        sizes[-1]
        == saved_share(result.model, model, tmp_path)
        <= 0.13
        < report.plain_int8.costs["bytes"]
    )
    assert result.model.generate(batches[0][:1], max_new_tokens=2).shape == (1, 26)
    estimates = [each.fidelity for each in report.neighbours]
    assert len(estimates) > 3
    assert estimates[0] > report.fidelity.value >= estimates[-1]
    assert estimates[-1] < report.fidelity.value or report.fidelity.value <= 1


def test_deeper_cuts_are_not_promised_for_free_when_every_held_out_sample_agrees():
    model, batches = network()
    model[4].bias.data[0] = 10
    report = nc.auto_compress(model, batches[0], batches, bytes=0.1, methods="all").report
    assert report.fidelity.value == report.plain_int8.fidelity.value == 1
    estimates = [each.fidelity for each in report.neighbours]
    assert estimates[0] < estimates[1] < estimates[-1] == 1


def test_a_budget_that_cant_be_met_says_what_can():
    model, batches = network()
    with pytest.raises(nc.ConfigError, match=r"smallest that can be reached is bytes=0\.1"):
        nc.auto_compress(model, batches[0], batches, bytes=0.05, methods="quantize")


@with_kernel
def test_latency_is_met_in_the_final_precision_with_widths_that_the_kernel_likes(machine):
    machine(partial(time_of_network, of_integers=0.5))
    model, batches = network()
    result = nc.auto_compress(model, batches[0], batches, latency=0.25, methods="all")
    assert 0.4 < result.report.reached["macs"] <= 0.52
    assert [layer.out_features % 16 for layer in result.model[:3:2]] == [0, 0]


def test_without_a_kernel_integers_serve_bytes_but_no_latency_in_torch(monkeypatch, machine):
    monkeypatch.setattr(operators, "INSTRUCTIONS", None)
    machine(partial(time_of_network, of_integers=2))
    model, batches = network()

    def used(methods="all", **options):
        result = nc.auto_compress(model, batches[0], batches, methods=methods, **options)
        return {each.name: each.costs["macs"] for each in result.report.contributions}

    assert used(latency=0.6) == {"width": pytest.approx(0.56, abs=0.05)}
    assert "quantize" in used(latency=0.6, bytes=0.3)
    assert "quantize" in used(latency=0.6, runtime="onnxruntime")
    with pytest.raises(nc.ConfigError, match="'quantize' can't reduce latency"):
        used("quantize", latency=0.6)


def test_onnxruntime_times_both_models(monkeypatch):
    from nni_compress.formats.onnx.verify import Session

    monkeypatch.setattr("nni_compress.runtimes.torch.latencies_ms", None)
    monkeypatch.setattr("nni_compress.search.budgeting.costs.TIMED_SECONDS", 0)
    (model, batches), timed, run = network(), [], Session.run
    monkeypatch.setattr(Session, "run", lambda self, x: timed.append(self) or run(self, x))
    meter = CostMeter(model, batches[0], "onnxruntime")
    assert meter.share(nc.quantize(model, batches[0]).model, "latency") > 0
    assert len(set(timed[-10:])) == 2
    monkeypatch.setattr(Session, "fault", lambda *_: "its outputs differ")
    assert meter.share(network()[0], "latency") > 0  # a draft is timed all the same


def test_max_drop_minimises_bytes():
    model, batches = network()

    @torch.no_grad()
    def closeness(small):
        return -zoo.relative_error(small(batches[0]), model(batches[0]))

    options = {"max_drop": 0.2, "evaluator": closeness, "minimize": "bytes"}
    report = nc.auto_compress(
        model, batches[0], batches, methods=["width", "quantize"], **options
    ).report
    assert report.scores["compressed"] >= -0.2
    assert report.reached["bytes"] < 0.2


def blocks_of_a_teacher():
    model = nn.Sequential(*(Residual() for _ in range(3)))
    for block in model:
        block.inner[0].weight.data *= 4
    return model, list(torch.randn(40, 128, 8))


def test_distillation_brings_a_cut_model_closer():
    model, batches = blocks_of_a_teacher()
    result = nc.auto_compress(model, batches[0], batches, macs=0.3, distill_steps=400)
    cut, distilled = result.report.contributions
    assert (cut.name, distilled.name) == ("width", "distillation")
    fitted, x = nc.auto_compress(model, batches[0], batches, macs=0.3).model, torch.randn(4096, 8)
    with torch.no_grad():
        before, after = ((each(x) - model(x)).norm() for each in (fitted, result.model))
    assert after < 0.95 * before
    assert all(parameter.requires_grad for parameter in result.model.parameters())


def test_distillation_that_does_harm_is_undone(monkeypatch):
    monkeypatch.setattr(student, "_RATES", (10,))
    model, batches = blocks_of_a_teacher()
    report = nc.auto_compress(model, batches[0], batches, macs=0.3, distill_steps=5).report
    assert [each.name for each in report.contributions] == ["width"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bytes": 2}, "bytes"),
        ({"macs": 0.5, "runtime": "onnx"}, "onnxruntime"),
        ({"macs": 0.5, "minimize": "bytes"}, "goes with max_drop"),
        ({"macs": 0.5, "distill_steps": -1}, "distill_steps"),
        ({"macs": 0.5, "methods": []}, "methods"),
    ],
)
def test_bad_arguments_are_named(options, message):
    model, batches = network()
    with pytest.raises(nc.ConfigError, match=message):
        nc.auto_compress(model, batches[0], batches, **options)


@with_kernel
@pytest.mark.usefixtures("sparse_wins")
def test_blocks_of_zeros_serve_a_latency_if_their_kernel_is_faster(machine, monkeypatch):
    def time_of(weight):
        return overhead + 1.2 * (1 - skipping.zero_blocks(weight)) if weight.mode.is_sparse else 1

    def layer_seconds(calls, *_):
        assert all(call().shape == (128, 256) for call in calls)
        return [time_of(call.func.weight) for call in calls]

    overhead = 0.2
    machine(lambda m: 1 if isinstance(m[1].weight, torch.Tensor) else 0.4 * time_of(m[1].weight))
    monkeypatch.setattr("nni_compress.search.methods.blocks.median_seconds", layer_seconds)
    model, batches = nn.Sequential(nn.Tanh(), nn.Linear(256, 256)), list(torch.randn(16, 128, 256))
    model[1].weight.data *= (torch.rand(256, 64) < 0.2).repeat_interleave(4, 1) + 0.001
    result = nc.auto_compress(model, batches[0], batches, latency=0.22, methods="all")
    assert result.model[1].weight.mode.is_sparse
    names = [each.name for each in result.report.contributions]
    assert names == ["sparsity", "quantize", "compile_sparse"]
    assert result.report.fidelity.value > 0.9

    overhead = 0.9
    result = nc.auto_compress(model, batches[0], batches, latency=0.41, methods="all")
    assert not result.model[1].weight.mode.is_sparse
    with pytest.raises(nc.ConfigError, match=r"smallest that can be reached is latency=0\.4"):
        nc.auto_compress(model, batches[0], batches, latency=0.22, methods="all")


def test_one_slow_timing_does_not_decide(machine):
    meter = CostMeter(nn.Identity(), torch.ones(1))
    timings = iter([0.9, 0.9, 0.4, 0.4, 0.5, 0.5, 0.5, 0.6])
    machine(lambda _: next(timings))
    assert [meter.share(nn.Identity(), "latency", limit) for limit in (1, 0.6)] == [0.9, 0.5]


def test_a_rate_that_does_harm_is_dropped_after_a_short_trial():
    teacher, batches, rates = nn.Linear(8, 8), list(torch.randn(8, 16, 8)), []
    model = copy.deepcopy(teacher)
    model.weight.data += 1e-7
    with register_optimizer_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"])):
        nc.recover(model, batches, teacher=teacher, steps=200)
    assert len(rates) == 25 + 200
    assert max(rates[25:]) < 0.2 * max(rates[:25])
