"""The confidence intervals agree with SciPy's, and reach all three forms of the report."""

import json
import shutil

import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional as F

from nni_compress.execution.padding import IGNORED
from nni_compress.experiment.commands import load_experiment
from nni_compress.experiment.report.page import write_report
from nni_compress.experiment.report.scores import Score, count_samples, score
from nni_compress.training.task import METRICS, Task
from tests.experiment.support import result_in
from tests.support import ROOT


def scored(metric, logits, labels):
    batches = list(zip(logits.split(7), labels.split(7), strict=True))
    return score(Task(metric, METRICS[metric], True), nn.Identity(), batches)


def wilson(hits, samples):
    return pytest.approx(list(stats.binomtest(hits, samples).proportion_ci(method="wilson")))


@pytest.mark.parametrize(("hits", "samples"), [(0, 1), (0, 10), (10, 10), (81, 263)])
def test_accuracy_has_wilsons_interval(hits, samples):
    logits, labels = torch.tensor([[0.0, 1.0]] * samples), (torch.arange(samples) < hits).long()
    expected = Score(hits / samples, wilson(hits, samples))
    assert scored("accuracy", logits, labels) == expected
    assert scored("accuracy", logits, F.one_hot(labels, 2).float()) == expected


def test_labels_that_are_right_or_wrong_together_count_once():
    labels = (torch.arange(20) < 15).long()[:, None].repeat(1, 50)
    logits = torch.tensor([0.0, 1.0]).expand(20, 50, 2)
    assert scored("accuracy", logits, labels) == Score(0.75, wilson(15, 20))


@pytest.mark.parametrize("samples", [2, 3, 4, 5, 6, 30])
def test_perplexity_has_students_interval_over_samples(samples):
    logits, labels = torch.randn(samples + 1, 41, 50), torch.randint(50, (samples + 1, 41))
    labels[:, -1] = labels[0] = IGNORED
    losses = F.cross_entropy(logits[1:, :-1].mT, labels[1:, :-1], reduction="none").mean(1)
    expected = stats.ttest_1samp(losses.double().numpy(), 0).confidence_interval()
    found = scored("perplexity", logits, labels)
    assert found.value == pytest.approx(losses.mean().exp().item(), rel=1e-5)
    assert torch.tensor(found.interval).log().tolist() == pytest.approx(list(expected), abs=1e-3)


def test_one_window_and_an_own_metric_have_no_interval():
    assert scored("perplexity", torch.zeros(1, 4, 5), torch.zeros(1, 4).long()).interval is None
    assert score(Task("accuracy", lambda *_: 0.5, True), nn.Identity(), []) == Score(0.5)


def test_samples_are_counted_if_batches_have_labels():
    assert count_samples([(torch.ones(3, 2), torch.ones(3)), {"labels": torch.ones(2, 9)}]) == 5
    assert count_samples([["a question", "an answer"]]) is None


def test_the_report_gives_the_size_and_the_interval(cli, tmp_path):
    (tmp_path / "e.yaml").write_text(
        "{model: lenet300, data: {name: digits, limit: {test: 50}}, stages: [train: {epochs: 1}]}"
    )
    _, output, _ = cli("run", "e.yaml", "--out", "out")
    result = result_in(tmp_path / "out")
    low, high = result["compressed"]["interval"]
    assert [low, high] == wilson(round(50 * result["compressed"]["metric"]), 50)
    assert result["test_samples"] == 50
    for text in (output, (tmp_path / "out/report.html").read_text()):
        assert f"{low:.2%} to {high:.2%}" in text
        assert "The test data has 50 samples." in text


def test_a_result_without_the_optional_keys_opens(cli, tmp_path):
    frozen = ROOT / "tests/released/v1"
    out = shutil.copytree(frozen / "run", tmp_path / "out")
    result = json.loads((frozen / "run_result.json").read_text())
    for side in ("dense", "compressed"):
        result[side].setdefault("latency_ms", 1.0)
    result.setdefault("versions", {"machine": "a laptop"})
    (out / "result.json").write_text(json.dumps(result))
    code, output, _ = cli("run", out / "experiment.yaml", "--out", out, "--resume")
    write_report(result, load_experiment(out / "experiment.yaml"), out / "report.html")
    assert code == 0
    for text in (output, (out / "report.html").read_text()):
        assert f"{result['compressed']['metric']:.2%}" in text
        assert "95% interval" not in text
