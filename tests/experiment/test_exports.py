"""A run's `pretrained/` folder, and what the `auto` stage does for it."""

import pytest
import transformers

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
    weights.write_bytes(whole[:100])
    (tmp_path / "out/result.json").unlink()
    assert cli("run", reviews, "--out", "out", "--resume")[0] == 0
    assert weights.read_bytes() == whole
