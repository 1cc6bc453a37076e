"""What `nni-compress init` writes runs as soon as the data's path is filled in."""

import re

import pytest
import transformers

from nni_compress.experiment.commands import load_experiment
from tests.experiment import tiny
from tests.experiment.support import result_in

# The tiny data has fewer samples than some layers have inputs.
pytestmark = pytest.mark.filterwarnings("ignore:.*calibration gave it only")


def run_template(cli, folder, template, data, *overrides):
    code, output, _ = cli("init", "--template", template)
    assert (code, "Fill in data.train" in output) == (0, True)
    file = folder / "experiment.yaml"
    assert "path/to" in load_experiment(file)["data"]["train"].replace("\\", "/")
    file.write_text(re.sub(r"path/to/\S+", data, file.read_text()))
    code, _, errors = cli("run", file, *overrides, "--out", "out")
    assert code == 0, errors
    return result_in(folder / "out")


def test_images(cli, tmp_path):
    tiny.write_photos(tmp_path / "photos", ["cat", "goldfish", "tench"])
    small = ["model.timm=test_resnet", "model.pretrained=false"]
    small.append("model.args.pretrained_cfg_overlay={input_size: [3, 64, 64]}")
    result = run_template(cli, tmp_path, "images", "photos", *small)
    assert result["classes"] == ["cat", "goldfish", "tench"]
    assert result["layers"]["dense"][-1]["params"] == 3 * (96 + 1)
    assert result["stages"][1]["reached"]["bytes"] <= 0.2


def test_text(cli, tmp_path):
    tiny.save_text_model(tmp_path / "classifier", "bert")
    transformers.AutoModel.from_pretrained("classifier").save_pretrained("classifier")  # headless
    tiny.write_reviews(tmp_path / "reviews.csv", ["good", "bad", "film"])
    result = run_template(cli, tmp_path, "text", "reviews.csv", "model.hf=classifier")
    assert result["classes"] == ["bad", "film", "good"]
    assert result["stages"][1]["reached"]["bytes"] <= 0.2


def test_language_model(cli, tmp_path):
    tiny.save_text_model(tmp_path / "llama", "llama")
    tiny.write_book(tmp_path / "book.txt")
    result = run_template(cli, tmp_path, "language-model", "book.txt", "model.hf=llama")
    assert result["stages"][0]["reached"]["bytes"] <= 0.2
    model = transformers.AutoModelForCausalLM.from_pretrained("out/pretrained")
    assert model.config.quantization_config is not None
