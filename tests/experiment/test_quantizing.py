"""The stage `quantize`. `test_resume.py` runs the stage `qat`."""

import pytest

from tests.experiment.support import result_in

RUN = """
model: {name: convnet, args: {width: 16}}
data: {name: digits, batch_size: 32}
stages:
  - train: {epochs: 3, optimizer: {lr: 1e-2}}
  - prune: {config_list: {op_names: [conv3], sparsity: 0.5}}
  - quantize: {calibration: 4, activations: static}
"""


@pytest.fixture(autouse=True)
def _file(tmp_path):
    (tmp_path / "run.yaml").write_text(RUN)


def test_a_pruned_model_is_quantised_scored_and_saved(cli, tmp_path):
    assert cli("run", "run.yaml", "--out", "out", "export=[onnx]")[0] == 0
    result = result_in(tmp_path / "out")
    dense, small = result["dense"], result["compressed"]
    assert small["bytes"] < dense["bytes"] / 3.5
    assert small["nonzeros"] < 0.7 * dense["nonzeros"]
    assert abs(result["stages"][2]["metric"] - result["stages"][1]["metric"]) < 0.02
    assert result["stages"][2]["fidelity"]["value"] > 0.95
    assert "int8" in cli("inspect", "out/model.safetensors")[1]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.2.quantize.bits=5", "must be 8 or 4"),
        ("stages.2.quantize.algorithm=gtpq", "did you mean 'gptq'"),
        ("stages.2.quantize.config_list={op_names: [conv9]}", "no such layer"),
        ("export=[pretrained]", "is for models of transformers"),
        ("stages=[quantize, shrink]", "follows quantize"),
    ],
)
def test_a_mistake_is_found_before_the_run(cli, override, message):
    code, _, errors = cli("check", "run.yaml", override)
    assert (code, message in errors) == (2, True)


def test_one_budget_over_all_methods_is_the_last_stage_and_is_plotted(cli, tmp_path):
    train, auto = "{train: {epochs: 1}}", "{auto: {bytes: 18%, methods: all, calibration: 4}}"
    assert "follows auto" in cli("check", "run.yaml", f"stages=[{auto}, {train}]")[2]
    assert cli("run", "run.yaml", "--out", "out", f"stages=[{train}, {auto}]")[0] == 0
    result = result_in(tmp_path / "out")
    assert result["compressed"]["bytes"] <= 0.18 * result["dense"]["bytes"]
    assert result["stages"][1]["contributions"][-1]["name"] == "quantize"
    page = (tmp_path / "out/report.html").read_text()
    assert "plain int8, to compare" in page
    assert "other budgets are estimated" in page
