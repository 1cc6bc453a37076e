import pytest
import torch
from torch import nn

import nni_compress as nc
from tests.gpu.support import GPU, devices_of
from tests.search.test_depth import quiet_llama
from tests.search.test_methods import blocks_of_a_teacher, network, saved_share
from tests.support import cnn, images

pytestmark = pytest.mark.filterwarnings("ignore:.*(badly damaged|calibration gave it only)")


@pytest.mark.parametrize("kind", ["macs", "params", "nonzeros"])
def test_a_budget_is_met(kind):
    model, batches = cnn().to(GPU).eval(), images(40)
    result = nc.auto_compress(model, batches[0][0], batches, **{kind: 0.6})
    before, after = (getattr(nc.profile(m, batches[0][0]), kind) for m in (model, result.model))
    assert 0.5 < after / before <= 0.6
    assert devices_of(result.model) == {"cuda"}


@pytest.mark.parametrize(
    ("build", "methods", "budget"),
    [
        (network, "all", 0.07),
        (network, "quantize", 0.2),
        (network, "sparsity", 0.4),
        (quiet_llama, "all", 0.13),
        (quiet_llama, "depth", 0.7),
    ],
)
def test_each_method_saves_bytes(build, methods, budget, tmp_path):
    model, batches = build()
    small = nc.auto_compress(
        model.to(GPU), batches[0], batches, bytes=budget, methods=methods
    ).model
    assert 0.7 * budget < saved_share(small, model, tmp_path) <= budget
    assert devices_of(small) == {"cuda"}


def test_a_latency_is_met_in_floats_since_integers_are_slower_here():
    model = nn.Sequential(nn.Linear(256, 4096), nn.ReLU(), nn.Linear(4096, 256)).to(GPU)
    example, batches = torch.randn(65536, 256), list(torch.randn(8, 2048, 256))
    result = nc.auto_compress(model, example, batches, latency=0.6, methods="all")
    assert [each.name for each in result.report.contributions] == ["width"]


def test_a_model_on_the_gpu_is_timed_in_onnxruntime():
    model, batches = network()
    options = {"latency": 1.0, "runtime": "onnxruntime", "methods": "all"}
    result = nc.auto_compress(model.to(GPU), batches[0], batches, **options)
    assert result.report.reached["latency"] > 0
    assert devices_of(result.model) == {"cuda"}


def test_distillation_is_kept():
    model, batches = blocks_of_a_teacher()
    report = nc.auto_compress(
        model.to(GPU), batches[0], batches, macs=0.3, distill_steps=400
    ).report
    assert [each.name for each in report.contributions] == ["width", "distillation"]
