"""A run's `pretrained/` folder, and what the `auto` stage does for it."""

import html

import onnxruntime
import pytest
import torch
import transformers

import nni_compress as nc
from nni_compress.experiment.commands import load_experiment
from nni_compress.experiment.data.splits import Batches, Data
from nni_compress.experiment.job import make_job
from tests.experiment import tiny
from tests.experiment.support import result_in


@pytest.fixture
def reviews(tmp_path):
    tiny.save_text_model(tmp_path / "bert", "bert")
    tiny.write_reviews(tmp_path / "reviews.csv")
    (tmp_path / "e.yaml").write_text("""
model: {hf: bert}
data: {train: reviews.csv}
export: pretrained
stages: []
""")
    return "e.yaml"


def test_the_folder_has_the_tokenizer_and_the_names_of_the_classes(cli, reviews, tmp_path):
    assert cli("run", reviews, "stages=[train: {epochs: 25}]", "--out", "out")[0] == 0
    assert result_in(tmp_path / "out")["compressed"]["metric"] == 1
    classify = transformers.pipeline("text-classification", "out/pretrained")
    assert [each["label"] for each in classify(["very good film", "bad film"])] == ["good", "bad"]


def test_the_folder_has_the_image_processor(cli, tmp_path):
    tiny.save_vit(tmp_path / "vit")
    tiny.write_photos(tmp_path / "photos")
    (tmp_path / "e.yaml").write_text(
        "{model: {hf: vit}, data: {train: photos}, export: [pretrained], stages: []}"
    )
    assert cli("run", "e.yaml", "--out", "out")[0] == 0
    assert transformers.AutoImageProcessor.from_pretrained("out/pretrained").size["height"] == 32
    assert transformers.AutoConfig.from_pretrained("out/pretrained").id2label[0] == "tench"


@pytest.mark.parametrize("command", ["check", "run"])
def test_another_kind_of_model_is_refused_before_any_work(cli, tmp_path, command):
    (tmp_path / "e.yaml").write_text(
        "model: lenet300\ndata: digits\nexport: pretrained\nstages: [train: {epochs: 1}]"
    )
    code, output, errors = cli(command, "e.yaml")
    assert (code, output, (tmp_path / "runs").exists()) == (2, "", False)
    assert "line 3: export: 'pretrained' is for models of transformers" in errors


def test_a_folder_of_that_name_stops_only_a_run_that_would_write_it(cli, reviews, tmp_path):
    (mine := tmp_path / "out/pretrained/config.json").parent.mkdir(parents=True)
    mine.write_text("mine")
    for resume in ([], ["--resume"]):
        code, _, errors = cli("run", reviews, "--out", "out", *resume)
        assert (code, "choose another --out" in errors) == (2, True)
    assert cli("run", reviews, "export=null", "--out", "out")[0] == 0
    assert mine.read_text() == "mine"


def test_a_resumed_run_writes_the_folder_again(cli, reviews, tmp_path):
    assert cli("run", reviews, "--out", "out")[0] == 0
    weights = tmp_path / "out/pretrained/model.safetensors"
    whole = weights.read_bytes()
    weights.unlink()  # as after a kill during the export
    (tmp_path / "out/result.json").unlink()
    assert cli("run", reviews, "--out", "out", "--resume")[0] == 0
    assert weights.read_bytes() == whole


BRANCHING = """
from torch import nn

class Net(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)

    def forward(self, x):
        return super().forward(x.flatten(1) if x.max() < 99 else -x.flatten(1))
"""


@pytest.mark.parametrize(
    "search", ["", "search: {space: {stages.0.train.epochs: [1, 2]}, trials: 2}"], ids=bool
)
def test_a_failed_export_costs_the_run_nothing_and_is_tried_again(cli, tmp_path, search):
    (tmp_path / "branching.py").write_text(BRANCHING)
    (tmp_path / "e.yaml").write_text(f"""
model: {{factory: "branching:Net"}}
data: digits
export: onnx
stages: [train: {{epochs: 1}}, quantize: {{}}]
{search}
""")
    code, _, errors = cli("run", "e.yaml", "--out", out := tmp_path / "out")
    assert (code, "branching.py:9" in errors, "--resume" in errors) == (1, True, True)
    before, weights = result_in(out), (out / "model.safetensors").read_bytes()
    assert (list(before.pop("failed_exports")), (out / "report.html").exists()) == (["onnx"], True)
    assert cli("run", "e.yaml", "--out", out, "--resume", "export=null")[0] == 0

    code, output, _ = cli(
        "run", "e.yaml", "--out", out, "--resume", "accept_branches=branching.py:9"
    )
    assert (code, "epoch" in output.partition("\n")[0]) == (0, False)
    assert (result_in(out), (out / "model.safetensors").read_bytes()) == (before, weights)
    assert onnxruntime.InferenceSession(out / "model.onnx").get_outputs()[0].shape[1] == 10


def test_a_finished_run_gains_a_format(cli, reviews, tmp_path):
    stages = "stages=[train: {epochs: 25}]"
    assert cli("run", reviews, stages, "export=null", "--out", "out")[0] == 0
    assert cli("run", reviews, stages, "--out", "out", "--resume")[0] == 0
    assert (
        transformers.pipeline("text-classification", "out/pretrained")("bad")[0]["label"] == "bad"
    )


def test_uniform_shapes_are_exported_without_padding(cli, reviews, tmp_path):
    assert cli("run", reviews, "stages=[auto: {macs: 70%, uniform: true}]", "--out", "out")[0] == 0
    result = result_in(tmp_path / "out")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("out/pretrained")
    assert model.num_parameters() == result["compressed"]["params"] < result["dense"]["params"]


def test_uniform_needs_a_config(cli, tmp_path):
    (tmp_path / "e.yaml").write_text(
        "model: lenet300\ndata: digits\nstages:\n- auto:\n    macs: 0.5\n    uniform: true"
    )
    code, _, errors = cli("check", "e.yaml")
    assert (code, "line 6" in errors, "Sequential has none" in errors) == (2, True, True)


def test_fidelity_is_measured_on_the_validation_data_and_shown(cli, tmp_path):
    (tmp_path / "e.yaml").write_text("{model: lenet300, data: digits, stages: [auto: {macs: 0.1}]}")
    _, output, _ = cli("run", "e.yaml", "--out", "out")
    job = make_job(load_experiment(tmp_path / "e.yaml"), download=False)
    images = torch.cat([batch[0] for batch in job.data.validation])
    dense, small = job.model.cpu(), nc.load(job.blank_model().cpu(), "out/model.safetensors")
    agreement = (dense(images).argmax(1) == small(images).argmax(1)).double().mean().item()
    fidelity = result_in(tmp_path / "out")["stages"][0]["fidelity"]
    assert (fidelity["measure"], fidelity["samples"]) == ("agreement", len(images))
    assert fidelity["value"] == pytest.approx(agreement)
    text = f"for {agreement:.1%}, and a relative error of {fidelity['error']:.3g}, on {len(images)}"
    assert output.count(text) == 2  # after the stage, and in the summary
    assert text in html.unescape((tmp_path / "out/report.html").read_text())

    assert cli("run", "e.yaml", "data={name: digits, validation: 0}", "--out", "without")[0] == 0
    fidelity = result_in(tmp_path / "without")["stages"][0]["fidelity"]
    assert fidelity["source"] == "held-out calibration batches"


def test_a_large_validation_split_is_sampled_from_end_to_end():
    data = Data([], Batches(torch.Tensor.tolist, torch.arange(100), 2), [])
    assert data.validation_sample(2) == [[0, 33], [66, 99]]
