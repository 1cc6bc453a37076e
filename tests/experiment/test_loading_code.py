"""The lines in a run's report load the model that the run scored."""

import html
import json
import sys

import pytest
import torch

from nni_compress.execution.batches import split_labels
from nni_compress.experiment.commands import load_experiment
from nni_compress.experiment.job import make_job
from tests.experiment import tiny
from tests.forking import run_forked

CUT = "[prune: {{pruner: l1, config_list: {{op_names: {}, sparsity: 0.5}}}}, shrink]"
FACTORY = """
from torch import nn
def build(width): return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.Linear(width, 10))
"""


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    """Runs an experiment, and returns its job, made anew, and its result."""

    def run(model, data, layer, *overrides):
        file = tmp_path / "e.yaml"
        file.write_text(f"model: {model}\ndata: {data}\nstages: {CUT.format(layer)}")
        code, output, errors = cli("run", file, *overrides, "--out", "the run's")
        assert code == 0, errors
        result = json.loads((tmp_path / "the run's/result.json").read_text())
        page = html.unescape((tmp_path / "the run's/report.html").read_text())
        assert all(lines in output and lines in page for lines in result["load"].values())
        assert result["compressed"]["params"] < result["dense"]["params"]
        monkeypatch.chdir(tmp_path.parent)
        return make_job(load_experiment(file, overrides), download=False), result

    monkeypatch.setattr(sys, "path", [*sys.path])
    return run


def execute(job, result, name):
    """Execute a format's lines, check the model that they load, and return their variables."""
    exec(result["load"][name], variables := {})
    model = variables["model"]
    assert not model.training
    assert sum(each.numel() for each in model.parameters()) >= result["compressed"]["params"]
    expected = pytest.approx(result["compressed"]["metric"], rel=1e-4)
    assert job.task.evaluate(model, job.data.test) == expected
    return variables


def test_a_built_in_model_and_onnx(run):
    job, result = run("{name: convnet, args: {width: 4}}", "digits", "conv1", "export=onnx")
    assert list(result["load"]) == ["safetensors", "onnx"]
    model, images = execute(job, result, "safetensors")["model"], job.inputs.cpu()
    assert model.conv1.out_channels == 2
    exec(result["load"]["onnx"], variables := {})
    (logits,) = variables["session"].run(None, {"input": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), model(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("file", ["own_network.py", "own-network.py"])
def test_a_factory_in_another_process(run, tmp_path, file):
    (tmp_path / file).write_text(FACTORY)
    _, result = run(f"{{factory: '{file}:build', args: {{width: 8}}}}", "digits", "1")
    script = f"{result['load']['safetensors']}\nprint(model[1].out_features)"
    assert run_forked("-c", script).strip() == "4"


@pytest.mark.parametrize(
    ("model", "layer"),
    [
        ("timm: test_resnet", "layer1.0.conv1"),
        ("torchvision: squeezenet1_1", "features.3.squeeze"),
    ],
)
def test_an_image_model_with_a_new_head(run, tmp_path, model, layer):
    tiny.write_photos(tmp_path / "photos")
    section = f"{{{model}, pretrained: false, args: {{num_classes: auto}}}}"
    job, result = run(section, "{train: photos, batch_size: 2}", layer)
    assert execute(job, result, "safetensors")["model"](job.inputs.cpu()).shape == (2, 2)


@pytest.mark.filterwarnings("ignore:The config can't express")
@pytest.mark.parametrize(
    ("name", "data", "layer"),
    [
        ("bert", "reviews.csv", "bert.encoder.layer.0.intermediate.dense"),
        ("gpt2", "reviews.csv", "transformer.h.0.mlp.c_fc"),
        ("gpt2", "book.txt", "transformer.h.0.mlp.c_fc"),
    ],
)
def test_a_text_model(run, tmp_path, name, data, layer):
    tiny.save_text_model(tmp_path / name, name)
    tiny.write_reviews(tmp_path / "reviews.csv")
    tiny.write_book(tmp_path / "book.txt")
    job, result = run(f"{{hf: {name}}}", f"{{train: {data}}}", layer, "export=pretrained")
    ours, stock = (execute(job, result, each) for each in ("safetensors", "pretrained"))
    assert stock["tokenizer"]("good film")["input_ids"] == [2, 5, 7, 3]
    inputs, _ = split_labels(next(iter(job.data.test)))
    torch.testing.assert_close(stock["model"](**inputs).logits, ours["model"](**inputs).logits)
