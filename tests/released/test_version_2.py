"""What users stored with the second release opens whole. `freeze_2.py` wrote the files."""

import json
import shutil

import pytest
import torch

import nni_compress as nc
from nni_compress.cli import main
from nni_compress.experiment.commands import load_experiment
from nni_compress.kernels.integer import operators
from tests.experiment.support import result_in
from tests.quantizers.support import error
from tests.released.subjects_2 import BY_BLOCK, IN_TRANSFORMERS, MODELS, ROWS, Training, run
from tests.released.test_version_1 import unpickle
from tests.support import ROOT, snapshot

FROZEN = ROOT / "tests/released/v2"
EXPECTED = torch.load(FROZEN / "expected.pt")


def assert_computes_and_can_be_saved(name, model, tmp_path):
    nc.save(model, tmp_path / "again")
    for each in (model, nc.load(MODELS[name][0](), tmp_path / "again")):
        # On another CPU, an activation may round the other way. The model for which integers were
        # slower now rounds its inputs too.
        assert error(run(name, each), EXPECTED[name]) < (0.03 if name == "slower" else 1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_loads(name, tmp_path):
    model = nc.load(MODELS[name][0](), FROZEN / f"models/{name}.safetensors")
    assert_computes_and_can_be_saved(name, model, tmp_path)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in IN_TRANSFORMERS])
def test_a_pickled_model_loads(name, tmp_path):
    assert_computes_and_can_be_saved(name, unpickle(FROZEN / f"models/{name}.pickle.gz"), tmp_path)


@pytest.mark.skipif(operators.INSTRUCTIONS is None, reason="there is no kernel here")
def test_a_model_for_which_integers_were_slower_gets_the_kernel():
    model = nc.load(MODELS["slower"][0](), FROZEN / "models/slower.safetensors")
    assert error(run("slower", model), EXPECTED["slower"]) > 1e-3


def test_configs_follow_dropped_blocks_and_trimmed_tokens():
    dropped, trimmed = (
        nc.load(MODELS[name][0](), FROZEN / f"models/{name}.safetensors").config
        for name in ("dropped", "trimmed")
    )
    assert (dropped.num_hidden_layers, trimmed.vocab_size, trimmed.eos_token_id) == (2, 6, 5)


def test_pickled_results_print_as_they_did():
    results = unpickle(FROZEN / "results.pickle.gz")
    assert len(results) == 3
    for result, printed in results.values():
        assert repr(result) == printed
        assert isinstance(result.report.fidelity.is_damaged, bool)


@pytest.mark.filterwarnings("ignore:.*badly damaged")
@pytest.mark.parametrize("name", BY_BLOCK)
def test_a_folder_of_blocks_resumes_with_the_blocks_that_it_has(name, tmp_path):
    folder = shutil.copytree(FROZEN / "blocks" / name, tmp_path / name)
    for _ in range(2):  # it is in today's format the second time
        model = BY_BLOCK[name](folder).model
    for file in (FROZEN / "blocks" / name).glob("block-*"):
        assert (folder / file.name).read_bytes() == file.read_bytes()
    # The last block is refitted by today's method.
    assert error(model(ROWS[0]).detach(), EXPECTED[name]) < 0.1


def test_a_quantizers_state_resumes_to_the_same_end():
    training = Training()
    for key, state in torch.load(FROZEN / "quantizer.pt").items():
        training.parts[key].load_state_dict(state)
    training.advance(range(Training.STOP, Training.END))
    expected = dict(EXPECTED["quantizer"])
    torch.testing.assert_close(snapshot(training.model), expected, atol=1e-3, rtol=1e-3)


def test_a_run_that_stopped_in_simulated_training_resumes(tmp_path, capsys):
    out = shutil.copytree(FROZEN / "run", tmp_path / "out")
    assert main(["run", str(out / "experiment.yaml"), "--out", str(out), "--resume"]) == 0
    assert "Resuming in stage 3" in capsys.readouterr().out
    expected = json.loads((FROZEN / "run_result.json").read_text())["history"][-2]["loss"]
    assert result_in(out)["history"][-2]["loss"] == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize("file", sorted((FROZEN / "manual").glob("*.yaml")), ids=lambda f: f.stem)
def test_an_experiment_file_is_valid(file):
    assert load_experiment(file)["stages"]
