import math

import pytest
import torch
from scipy.stats import spearmanr
from torch import nn
from torch.nn import functional as F

import nni_compress as nc
from nni_compress.profiling.fidelity import compare_outputs
from tests import zoo
from tests.surgery.support import Net


def network(outputs=10):
    return nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, outputs))


def compress(model, budget=0.5, count=8, **arguments):
    batches = list(torch.randn(count, 64, 16))
    return nc.auto_compress(model, batches[0], batches, macs=budget, **arguments)


CASES = {
    "agreement": (network, lambda a, b: (a.argmax(1) == b.argmax(1)).float().mean()),
    "rank_correlation": (lambda: network(1), lambda a, b: spearmanr(a, b).statistic),
    "relative_error": (
        lambda: Net(lambda m, x: m.body(x).view(-1, 5, 2) + 3, body=network()),
        lambda a, b: (a - b).norm() / (b - b.mean((0, 1))).norm(),
    ),
    "cosine": (
        lambda: Net(lambda m, x: F.normalize(m.body(x)), body=network()),
        lambda a, b: (a * b).sum(1).mean(),
    ),
}


@pytest.mark.parametrize("measure", CASES)
def test_the_measure_fits_the_output_and_has_the_right_value(measure):
    build, expected = CASES[measure]
    model, x = build(), torch.randn(300, 16)
    result = compress(model, validation=iter(x.split(128)))
    fidelity = result.report.fidelity
    assert (fidelity.measure, fidelity.samples) == (measure, 300)
    with torch.no_grad():
        assert fidelity.value == pytest.approx(float(expected(result.model(x), model(x))), rel=1e-4)
    assert f"fidelity: {fidelity}" in str(result.report)


def test_a_language_model_gets_the_ratio_of_perplexities_without_padding():
    model = zoo.build("llama").eval()
    *batches, held = (zoo.inputs_for(model, batch=8, length=20) for _ in range(5))
    held["attention_mask"] = (torch.arange(20) < torch.arange(12, 20)[:, None]).long()
    result = nc.auto_compress(model, batches[0], batches, params=0.3, validation=[held])
    labels = held["input_ids"].masked_fill(held["attention_mask"] == 0, -100)
    ours, dense = (each(**held, labels=labels).loss.item() for each in (result.model, model))
    fidelity = result.report.fidelity
    assert (fidelity.measure, fidelity.samples) == ("perplexity_ratio", sum(range(11, 19)))
    assert math.log(fidelity.value) == pytest.approx(ours - dense, abs=1e-5)


@pytest.mark.filterwarnings("ignore:.*calibration gave it only")
def test_without_validation_it_is_not_flattered_by_the_samples_that_were_fitted():
    model, batches = network(1), list(torch.randn(8, 12, 16))
    estimated, fitted, fresh = (
        nc.auto_compress(model, batches[0], batches, macs=0.5, validation=data).report.fidelity
        for data in (None, batches, [torch.randn(2000, 16)])
    )
    assert (estimated.samples, estimated.source) == (24, "held-out calibration batches")
    assert estimated.error > (fitted.error + fresh.error) / 2
    assert "fitted on" in compress(model, count=1).report.fidelity.source


@pytest.mark.filterwarnings("error")
def test_only_a_badly_damaged_result_warns():
    assert not compress(network(), 0.95).report.fidelity.is_damaged
    with pytest.warns(UserWarning, match="badly damaged.*top class.*Raise the budget"):
        compress(network(), 0.03)


def test_bad_validation_data_is_refused_before_the_search():
    with pytest.raises(nc.ConfigError, match="validation.*no batches"):
        compress(network(), validation=[], forward=lambda *_: pytest.fail("it ran"))


def fidelity_with_noise(outputs, share):
    """Of a model whose outputs are off by this share of what varies in them."""
    noisy = {
        name: each + share * each.std(0).mean() * torch.randn_like(each)
        for name, each in outputs.items()
    }
    return compare_outputs(nn.Identity(), [(torch.ones(1), noisy, outputs)], "a test")


@pytest.mark.parametrize(
    ("name", "shape", "measure"),
    [
        ("logits", (1,), "rank_correlation"),
        ("last_hidden_state", (7, 32), "cosine"),
        ("boxes", (7, 4), "relative_error"),
    ],
)
@pytest.mark.parametrize("offset", [0, -10, 1000])
def test_no_offset_hides_damage(name, shape, measure, offset):
    outputs = {name: torch.randn(2000, *shape) + offset * (1 + torch.rand(shape[-1]))}
    healthy, ruined = (fidelity_with_noise(outputs, share) for share in (0.05, 0.7))
    assert (ruined.measure, healthy.is_damaged, ruined.is_damaged) == (measure, False, True)
    assert (healthy.error, ruined.error) == pytest.approx((0.05, 0.7), rel=0.06)


def test_a_class_that_always_wins_hides_no_damage():
    logits = torch.randn(500, 9) + 50 * torch.eye(9)[0]
    fidelity = fidelity_with_noise({"logits": logits}, 1)
    assert (fidelity.measure, fidelity.value, fidelity.is_damaged) == ("agreement", 1, True)


@pytest.mark.parametrize(
    ("has_data", "bits", "advised", "absent"),
    [
        (False, 4, ["pass calibration data", "eight bits"], ["more calibration"]),
        (True, 8, ["more calibration data"], ["pass calibration data", "eight bits", "refit"]),
    ],
)
def test_advice_names_only_what_the_call_has_not_tried(has_data, bits, advised, absent):
    model = Net(lambda m, x: (1e4 * m.body(x)).sin(), body=network())
    batches = list(torch.randn(4, 256, 16))
    with pytest.warns(UserWarning, match="badly damaged") as caught:
        nc.quantize(model, batches[0], batches if has_data else None, bits=bits)
    text = str(caught[-1].message)
    assert [each for each in [*advised, *absent] if each in text] == advised
