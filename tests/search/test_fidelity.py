import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import nni_compress as nc
from tests import zoo
from tests.surgery.support import Net


def network(outputs=10):
    return nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, outputs))


def compress(model, budget=0.5, count=8, **arguments):
    batches = list(torch.randn(count, 64, 16))
    return nc.auto_compress(model, batches[0], batches, macs=budget, **arguments)


CASES = {
    "agreement": (network, lambda a, b: (a.argmax(1) == b.argmax(1)).float().mean()),
    "relative_error": (lambda: network(1), lambda a, b: (a - b).norm() / b.norm()),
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
    assert estimated.value > (fitted.value + fresh.value) / 2
    assert "fitted on" in compress(model, count=1).report.fidelity.source


@pytest.mark.filterwarnings("error")
def test_only_a_badly_damaged_result_warns():
    assert not compress(network(), 0.95).report.fidelity.is_damaged
    with pytest.warns(UserWarning, match="badly damaged.*top class.*Raise the budget"):
        compress(network(), 0.03)


def test_bad_validation_data_is_refused_before_the_search():
    with pytest.raises(nc.ConfigError, match="validation.*no batches"):
        compress(network(), validation=[], forward=lambda *_: pytest.fail("it ran"))
