"""What the search estimates and counts in place of trials and drafts, and what it leaves out."""

import logging
import pickle
from collections import Counter

import pytest
import torch
import torchvision
from torch import nn

import nni_compress as nc
from nni_compress.blockwise.driver import BlockByBlock
from nni_compress.calibration.data import Calibration, split_data
from nni_compress.execution.offloading import is_hollow
from nni_compress.execution.watching import hooked
from nni_compress.formats.save import dense_size
from nni_compress.profiling.by_layer import layer_runs, macs_by_layer
from nni_compress.runtimes import RUNTIMES
from nni_compress.runtimes.torch import Torch
from nni_compress.search.forecast import Forecast
from nni_compress.search.methods.curves import CurveMeter
from nni_compress.search.methods.error_meter import ErrorMeter
from nni_compress.search.methods.space import filter_space
from nni_compress.surgery.shrink import Shrinker
from tests import zoo
from tests.blockwise.test_by_block import llama, on_disk
from tests.pruners import test_whole_experts as mixtures
from tests.search.test_auto import DATA, X, from_zoo, redundant
from tests.search.test_methods import network, saved_share, time_of_network
from tests.support import default

pytestmark = pytest.mark.filterwarnings("ignore:.*(badly damaged|calibration gave it only)")
CHEAP_MACS = "nni_compress.search.methods.error_meter._CHEAP_MACS"


@pytest.fixture
def calls(monkeypatch, caplog):
    """Counts the trials, the drafts and the refitted models."""
    counts, error = Counter(), ErrorMeter.error

    class Builds(logging.Handler):
        def emit(self, record):
            counts["drafts"] += record.getMessage() == "building a draft"
            counts["refits"] += record.getMessage() == "building a refitted model"

    monkeypatch.setattr(
        ErrorMeter, "error", lambda *args: counts.update(["trials"]) or error(*args)
    )
    monkeypatch.setattr(logging.getLogger("nni_compress.search"), "handlers", [Builds()])
    caplog.set_level(logging.INFO, "nni_compress")
    return counts


@pytest.mark.parametrize("name", ["llama", "vit", "unet"])
def test_estimates_from_gradients_are_near_the_trials(name):
    model, batches = from_zoo(name)
    space, errors = filter_space(model, batches[0], None), []
    for by_trials in (False, True):
        curves = CurveMeter(space, ErrorMeter(model, Calibration(batches)), by_trials=by_trials)
        curves.measure(space.free)
        errors.append(torch.tensor([c.at(c.cuts[-1] / 5).item() for c in curves.curves().values()]))
    assert (errors[0] / errors[1]).log().abs().median() < 0.4
    assert (errors[0] / errors[1]).log().abs().max() < 1.5


@pytest.mark.parametrize("budget", [{"macs": 0.8}, {"params": 0.8}, {"bytes": 0.2}])
def test_a_deep_model_takes_few_trials_no_draft_and_one_refit(budget, calls, monkeypatch):
    monkeypatch.setattr(CHEAP_MACS, 0)  # as for a model of a real size
    model, batches = llama(num_hidden_layers=8, hidden_size=256, intermediate_size=512)
    methods = "quantize" if "bytes" in budget else ["width", "depth"]
    if "bytes" in budget:
        model, batches = llama(num_hidden_layers=2, hidden_size=768, intermediate_size=1024)
    result = nc.auto_compress(model, batches[0], batches[:2], methods=methods, **budget)
    assert calls["trials"] < 20
    assert (calls["drafts"], calls["refits"]) == (0, 1)
    ((kind, share),) = budget.items()
    assert 0.96 * share < result.report.reached[kind] <= share


def test_a_trial_corrects_the_estimates_of_its_neighbours(monkeypatch):
    model = nn.Sequential(*(each for _ in range(7) for each in (nn.Linear(32, 32), nn.Tanh())))
    batches = list(torch.randn(4, 64, 32))
    space = filter_space(model, batches[0], None)
    (meter := CurveMeter(space, ErrorMeter(model, Calibration(batches)))).measure(space.free)
    before = {each: curve.at(16) for each, curve in meter.curves().items()}
    for each, factor in ((space.free[0], 100), (space.free[-1], 0.01)):
        monkeypatch.setattr(ErrorMeter, "error", lambda *_, error=factor * before[each]: error)
        assert meter.check({each: 16}, 1)
    ratios = [meter.curves()[each].at(16) / before[each] for each in space.free]
    assert ratios[1] > 10 > 0.1 > ratios[-2]


def test_a_cheap_model_gets_more_trials(calls, monkeypatch):
    layers = (each for _ in range(12) for each in (nn.Linear(32, 32), nn.Tanh()))
    model, batches = nn.Sequential(*layers), list(torch.randn(4, 64, 32))
    nc.auto_compress(model, batches[0], batches, macs=0.5)
    assert 4 < calls.pop("trials") <= 48
    monkeypatch.setattr(CHEAP_MACS, 0)
    nc.auto_compress(model, batches[0], batches, macs=0.5)
    assert calls["trials"] == 4


def test_more_batches_do_not_repeat_the_check_of_a_cut_under_layer_norm(monkeypatch):
    (model, batches), searched, search = from_zoo("vit"), [], vars(Shrinker)["_search"]
    monkeypatch.setattr(Shrinker, "_search", lambda *args: searched.append(1) or search(*args))
    result = nc.auto_compress(model, batches[0], batches, params=0.9, methods="hidden")
    assert result.report.reached["params"] <= 0.9
    assert len(searched) == 2 < len(batches)  # for the draft, and for the result


def test_a_model_without_gradients_is_measured_by_trials(calls):
    def forward(model, batch):
        return model(batch).detach()

    result = nc.auto_compress(redundant(), X, DATA, macs=0.5, forward=forward)
    assert result.model.vital.out_features == 64
    assert calls["trials"] == 8


def test_a_method_that_cannot_pay_is_skipped():
    model, batches = llama(num_hidden_layers=6, hidden_size=128)
    report = nc.auto_compress(model, batches[0], batches, bytes=0.26, methods="all").report
    assert {each.unit for each in report} == {"bits"}
    assert "'width', 'sparsity'" in report.notes[-1]


def test_the_second_refit_waits_until_it_is_read(calls):
    model = redundant()
    eager = nc.auto_compress(model, X, DATA, macs=0.5).report.fidelity
    calls["refits"] = 0
    report = nc.auto_compress(model, X, DATA, macs=0.5).report
    assert calls["refits"] == 1
    model.head.weight.data.zero_()
    assert pickle.loads(pickle.dumps(report)).fidelity == report.fidelity == eager
    assert calls["refits"] == 2


def test_plain_int8_waits_until_it_is_read(monkeypatch):
    model, batches = network()
    with monkeypatch.context() as patch:
        patch.setattr("nni_compress.search.findings.quantize", None)
        report = nc.auto_compress(model, batches[0], batches, bytes=0.2, methods="all").report
        assert "after quantize" in str(report)
    assert 0.25 < report.plain_int8.costs["bytes"] < 0.32


def test_it_says_first_how_long_it_expects_to_take(caplog):
    with caplog.at_level(logging.INFO, "nni_compress"):
        nc.auto_compress(redundant(), X, DATA, macs=0.5)
    assert caplog.messages[0] == "expecting to take under a minute"


def test_experts_that_add_little_go_and_the_config_list_says_so():
    model, batches = mixtures.build(), mixtures.tokens(8)
    model.model.layers[1].mlp.experts.down_proj.data *= 0.01
    result = nc.auto_compress(model, batches[0], batches, params=0.8, methods=["width", "experts"])
    assert len(result.model.model.layers[0].mlp.experts.down_proj) == 8
    assert len(result.model.model.layers[1].mlp.experts.down_proj) < 8
    pruner = nc.OneshotPruner(model, result.config_list, "refit_filter", dummy_input=batches[0])
    assert mixtures.error(pruner.compress(batches), result.model, batches[1]) < 1e-10


@pytest.mark.parametrize("method", ["experts", "hidden"])
def test_with_uniform_the_new_methods_give_a_stock_folder(method, tmp_path):
    model, batches = mixtures.build(), mixtures.tokens(8)
    result = nc.auto_compress(model, batches[0], batches, params=0.8, methods=method, uniform=True)
    assert result.report.reached["params"] <= 0.8
    assert nc.export_pretrained(result.model, tmp_path / "folder").padding == 0


def test_a_stream_with_few_directions_is_turned_and_narrowed():
    narrow = torch.randn(64, 8)
    model = nn.Sequential(nn.Linear(32, 64, bias=False), nn.RMSNorm(64), nn.Linear(64, 32))
    model[0].weight.data = narrow @ torch.randn(8, 32)
    result = nc.auto_compress(model, X, DATA, params=0.25, methods=["width", "hidden"])
    assert [each.unit for each in result.report] == ["hidden channels"]
    assert result.report.fidelity.error < 0.01


@pytest.mark.parametrize("name", ["onnxruntime", "executorch"])
def test_each_layer_is_timed_in_the_runtime(name):
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 256, 3), nn.Conv2d(256, 4, 1), nn.Tanh()
    )
    x, runtime = torch.randn(1, 3, 48, 48), RUNTIMES[name]
    timer = runtime.timing(model, x, 0)(model)
    costs = runtime.layer_times(model, x, timer, 0)
    assert list(costs.own) == [run.name for run in layer_runs(model, x)] == ["0", "2", "3"]
    assert costs.rest > 0  # the last step has no MACs


def test_executorch_gives_each_kernel_to_its_layer_or_else_goes_by_macs(monkeypatch):
    model, x = nn.TransformerEncoderLayer(8, 2, 16).eval(), torch.randn(4, 1, 8)
    timer = (runtime := RUNTIMES["executorch"]).timing(model, x, 0)(model)
    product, softmax, span = "Fully Connected (NC, F32) GEMM", "Softmax (NC, F32)", "DELEGATE_CALL"
    events = [(product, 1), (softmax, 2), (product, 4), (span, 7), (product, 8), (product, 16)]
    traced = "nni_compress.runtimes.executorch_profile.profile_program"
    monkeypatch.setattr(traced, lambda *_: [events])
    monkeypatch.setattr("nni_compress.runtimes.executorch_profile._HALF_A_STEP", 0)
    costs = runtime.layer_times(model, x, timer, 0)
    assert (costs.own, costs.total) == ({"self_attn": 5, "linear1": 8, "linear2": 16}, 31)
    for runs in ([], [events[1:]]):
        monkeypatch.setattr(traced, lambda *_, runs=runs: runs)
        assert runtime.layer_times(model, x, timer, 0).own["linear1"] == 4 * 8 * 16


@pytest.mark.parametrize(
    "goal",
    [{"params": 0.8}, {"macs": 0.8, "uniform": True}, {"bytes": 0.17, "methods": "all"}],
)
def test_a_model_on_disk_is_searched_as_well_as_one_in_memory(goal, tmp_path):
    model, batches = llama(hidden_size=128, intermediate_size=256)
    source, options = on_disk(model, tmp_path / "source"), goal | {"validation": batches[:1]}
    result = nc.auto_compress(
        source, batches[0], batches[1:], folder=tmp_path / "blocks", **options
    )
    methods = {"methods": ["width", "sparsity", "quantize"]} if "bytes" in goal else {}
    whole = nc.auto_compress(model, batches[0], batches[1:], **options | methods)
    kind, share = next(iter(goal.items()))
    assert 0.85 * share < result.report.reached[kind] <= share
    divergences = [each.report.fidelity.details["kl_divergence"] for each in (result, whole)]
    assert divergences[0] < 1.5 * divergences[1]
    assert saved_share(result.model, model, tmp_path) <= goal.get("bytes", 1)
    assert zoo.run(result.model, batches[0]).isfinite().all()


def test_on_disk_only_the_block_that_runs_holds_its_weights(tmp_path):
    model, batches = llama(num_hidden_layers=5)
    data = split_data(batches[0], batches, None, None)
    paged, loaded = BlockByBlock(on_disk(model, tmp_path), batches[0], data).paged(), []
    layers = [block.mlp for block in paged.model.layers]
    with hooked(
        layers, lambda *_: loaded.append([not is_hollow(m.up_proj.weight) for m in layers])
    ):
        assert zoo.relative_error(zoo.run(paged, batches[1]), zoo.run(model, batches[1])) < 1e-5
    assert torch.tensor(loaded).equal(torch.eye(5).bool())
    assert all(is_hollow(each.up_proj.weight) for each in layers)


def test_on_disk_a_latency_is_refused(tmp_path):
    model, batches = llama()
    with pytest.raises(nc.ConfigError, match="latency needs the whole model in memory"):
        nc.auto_compress(on_disk(model, tmp_path), batches[0], batches, latency=0.5)


def test_activations_that_spill_give_the_same_gradients(monkeypatch):
    model, batches = llama()
    name, found = "model.layers.0.mlp.down_proj.weight", []
    for limit in (1 << 30, 1):
        monkeypatch.setattr("nni_compress.profiling.gradients._IN_MEMORY", limit)
        monkeypatch.setattr("nni_compress.profiling.gradients._LARGE", limit)
        (seen,) = ErrorMeter(model, Calibration(batches)).gradients([name]).of(name)
        found.append(next(seen.gradients()))
    torch.testing.assert_close(*found)


def swin_block():
    attention = torchvision.models.swin_transformer.ShiftedWindowAttention(32, [4, 4], [0, 0], 4)
    return nn.Sequential(attention, nn.Linear(32, 4)).eval(), list(torch.randn(4, 8, 8, 8, 32))


def test_weights_that_another_module_applies_save_their_macs():
    model, batches = swin_block()
    result = nc.auto_compress(model, batches[0], batches, macs=0.6)
    assert result.model[0].num_heads < 4
    assert 0.5 < result.report.reached["macs"] <= 0.6


@pytest.mark.parametrize("name", ["torch", "onnxruntime", "executorch"])
def test_weights_that_another_module_applies_are_timed(name):
    (model, (x, *_)), runtime = swin_block(), RUNTIMES[name]
    model = nc.quantize(model, x, runtime=name).model if name == "torch" else model
    costs = runtime.layer_times(model, x, runtime.timing(model, x, 0)(model), 0)
    assert list(costs.own) == ["0.qkv", "0.proj", "1"]


@pytest.mark.parametrize(
    ("goal", "is_sparse"),
    [
        ({"bytes": 0.4, "methods": "sparsity"}, False),
        ({"bytes": 0.1, "methods": "sparsity"}, False),
        ({"bytes": 0.08, "methods": ["sparsity", "quantize"]}, False),
        ({"bytes": 0.5, "methods": "sparsity"}, True),
        ({"bytes": 0.3, "methods": "quantize"}, True),
        ({"nonzeros": 0.5}, True),
    ],
)
def test_zeros_are_counted_without_a_draft(goal, is_sparse, calls):
    model = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 512))
    batches = list(torch.randn(4, 256, 512))
    if is_sparse:
        nc.finalize(nc.LevelPruner(model, default(0.6)).compress())
    report = nc.auto_compress(model, batches[0], batches, validation=batches[:1], **goal).report
    kind, share = next(iter(goal.items()))
    assert (calls["drafts"], calls["refits"]) == (0, 1)
    assert 0.9 * share < report.reached[kind] <= share


@pytest.mark.parametrize("miss", [-20_000, 20_000])
def test_a_count_that_proves_wrong_is_corrected_by_the_real_model(miss, calls, monkeypatch):
    model, batches = network()
    monkeypatch.setattr(type(RUNTIMES["torch"]), "file_size", lambda _, m: dense_size(m) + miss)
    report = nc.auto_compress(
        model, batches[0], batches, bytes=0.5, methods=["width", "depth"]
    ).report
    assert (calls["drafts"], calls["refits"]) == (0, 2)
    assert 0.48 < report.reached["bytes"] <= 0.5


def test_norms_that_quantising_folds_away_are_not_counted(calls):
    model, batches = from_zoo("mobilenet_v3_small")
    options = {"methods": "quantize", "validation": batches[:1]}
    whole = nc.auto_compress(model, batches[0], batches[:2], bytes=1, **options).report
    budget = 1.02 * whole.reached["bytes"]
    assert not list(
        nc.auto_compress(model, batches[0], batches[:2], bytes=budget, **options).report
    )
    assert (calls["drafts"], calls["refits"]) == (0, 2)


def test_beside_four_bits_the_hidden_width_keeps_whole_groups():
    model, batches = llama(num_hidden_layers=1, hidden_size=256, intermediate_size=128)
    options = {"methods": ["hidden", "quantize"], "validation": batches[:1]}
    small = nc.auto_compress(model, batches[0], batches[:2], bytes=0.125, **options).model
    assert small.model.norm.weight.shape == (192,)


@pytest.mark.parametrize(("fixed", "builds"), [(0, 1), (0.3, 2), (-0.3, 2)])
def test_dear_drafts_wait_until_the_prediction_has_failed(fixed, builds, calls, monkeypatch):
    def share_of(model):
        return fixed + (1 - fixed) * time_of_network(model, of_integers=1)

    monkeypatch.setattr(Forecast, "has_cheap_drafts", False)
    monkeypatch.setattr(Torch, "timing", lambda *_: lambda model: lambda: [1, share_of(model)])
    monkeypatch.setattr(Torch, "layer_times", lambda _, model, x, *__: macs_by_layer(model, x))
    model, batches = network()
    report = nc.auto_compress(
        model, batches[0], batches, latency=0.5, validation=batches[:1]
    ).report
    assert 0.45 < report.reached["latency"] <= 0.52
    assert (calls["refits"], calls["drafts"] > 0) == (builds, builds > 1)


def test_drafts_are_cheap_beside_a_long_refit():
    assert Forecast(900, building=600, exporting=15).has_cheap_drafts
    assert not Forecast(90, building=30, exporting=15).has_cheap_drafts
