"""What users stored with the first release opens whole. `freeze.py` wrote the files."""

import gzip
import io
import json
import re
import shutil

import pytest
import torch
from torch import nn

import nni_compress as nc
from nni_compress.cli import main
from nni_compress.experiment.commands import check_experiment, load_experiment
from tests.experiment.support import result_in
from tests.integrations import trainers
from tests.released import subjects
from tests.released.subjects import MODELS, PRUNERS, Training
from tests.support import ROOT, assert_same, fc, linear, run_python, snapshot
from tests.surgery.support import Net

FROZEN = ROOT / "tests/released/v1"
REFITS = ("sparsegpt", "refit", "refit_filter")


def unpickle(path):
    return torch.load(io.BytesIO(gzip.decompress(path.read_bytes())), weights_only=False)


def assert_is_the_frozen_model(name, model):
    expected = torch.load(FROZEN / f"models/{name}.expected.pt")
    torch.testing.assert_close(subjects.run(name, model), expected["outputs"])
    if name != "llama":  # how that prints is up to transformers
        # Whether a norm prints its `bias` depends on the release of torch.
        texts = str(model), expected["printed"]
        ours, theirs = (re.sub(r"(affine=\w+), bias=\w+", r"\1", text) for text in texts)
        assert ours == theirs


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_loads_and_can_be_saved_again(name, tmp_path):
    build = MODELS[name][0]
    model = nc.load(build(), FROZEN / f"models/{name}.safetensors")
    assert_is_the_frozen_model(name, model)
    nc.save(model, tmp_path / "again")
    assert_is_the_frozen_model(name, nc.load(build(), tmp_path / "again"))


@pytest.mark.parametrize("name", [name for name in MODELS if name != "llama"])
def test_a_pickled_model_loads_and_can_be_saved(name, tmp_path):
    model = unpickle(FROZEN / f"models/{name}.pickle.gz")
    assert_is_the_frozen_model(name, model)
    nc.save(model, tmp_path / "saved")
    assert_is_the_frozen_model(name, nc.load(MODELS[name][0](), tmp_path / "saved"))


def test_a_pickle_loads_in_a_process_that_has_not_imported_the_package():
    script = f"""
import gzip, io, pathlib, torch
content = gzip.decompress(pathlib.Path({str(FROZEN / "models/sparse.pickle.gz")!r}).read_bytes())
print(type(torch.load(io.BytesIO(content), weights_only=False)[0]).__name__)
"""
    assert run_python("-c", script) == "SparseLayer\n"


def test_a_saved_models_config_has_its_new_sizes():
    config = nc.load(subjects.llama(), FROZEN / "models/llama.safetensors").config
    assert (config.intermediate_size, config.num_attention_heads) == (12, 2)


def test_a_saved_model_with_every_coding_and_a_tie_loads():
    model = Net(
        lambda m, x: m.head(m.out(m.hidden(m.attention(*[m.embed(x)] * 3)[0]).sigmoid())),
        embed=nn.Embedding(64, 8),
        attention=nn.MultiheadAttention(8, 2, batch_first=True),
        hidden=nn.Linear(8, 64),
        out=nn.Linear(64, 8, bias=False),
        head=nn.Linear(8, 64, bias=False),
    )
    model.head.weight = model.embed.weight
    nc.load(model, FROZEN / "models/every_coding.safetensors")
    assert (model.attention.num_heads, model.hidden.out_features) == (1, 32)
    assert model.head.weight is model.embed.weight
    expected = torch.tensor(json.loads((FROZEN / "models/every_coding.json").read_text()))
    torch.testing.assert_close(model(torch.arange(64)[None])[0, -1], expected)


def test_pickled_results_print_as_they_did():
    results = unpickle(FROZEN / "results.pickle.gz")
    assert len(results) == 6
    for result, printed in results.values():
        assert repr(result) == printed
    assert results["shrink"][0].model(subjects.BATCHES[0][0]).shape == (24, 4)
    assert results["auto_compress"][0].config_list[0]["op_names"] == ["0"]


def resumed(name):
    """Return a pruner's training at its end, and the weights and the masks that it once gave."""
    training, stored = Training(name), torch.load(FROZEN / f"pruners/{name}.pt")
    for key, state in stored.items():
        training.parts[key].load_state_dict(state)
    assert_same(training.pruner.masks, stored["pruner"]["masks"])
    loaded = training.pruner.state_dict()["layers"]
    for tensor, layer in stored["pruner"]["layers"].items():
        for key, sums in layer["statistics"].items():
            assert_same(loaded[tensor]["statistics"][key], sums)
    training.advance(range(Training.STOP, Training.END))
    return training, *torch.load(FROZEN / "pruners/expected.pt")[name]


@pytest.mark.parametrize("name", [name for name in PRUNERS if name not in REFITS])
def test_a_pruners_state_resumes_to_the_same_end(name):
    training, weights, masks = resumed(name)
    assert_same(training.pruner.masks, masks)
    torch.testing.assert_close(snapshot(training.model), dict(weights), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", REFITS)
def test_a_refitting_pruners_state_resumes_to_nearly_the_same_end(name):
    """Its later updates hold out some rows, which the first release fitted."""
    training, _, masks = resumed(name)
    ours, theirs = training.pruner.masks["0.weight"], masks["0.weight"]
    assert ours.sum() == theirs.sum()
    assert (ours != theirs).sum() <= 4


def test_a_pruners_state_with_half_of_its_statistics_resumes():
    model = linear(torch.ones(4, 2), torch.ones(4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    config = fc(initial_sparsity=0.25, final_sparsity=0.5, end_epoch=2)
    pruner = nc.AGPPruner(model, config, optimizer, "apoz", statistics_batch_num=2)
    pruner.load_state_dict(torch.load(FROZEN / "pruners/half_collected.pt"))
    assert (pruner.epoch, pruner.step, model.fc.bias.tolist()) == (1, 3, [1, 0, 1, 1])
    model(torch.ones(1, 2)).sum().backward()
    optimizer.step()
    assert model.fc.bias.tolist() == [1, 0, 1, 0]


def test_exported_weights_and_masks_shrink():
    model, inputs = subjects.mlp().eval(), subjects.BATCHES[0][0]
    model.load_state_dict(torch.load(FROZEN / "pruners/exported.pt"))
    expected = model(inputs)
    nc.ModelSpeedup(model, inputs, FROZEN / "pruners/exported_masks.pt").speedup_model()
    assert model[0].out_features == 8
    torch.testing.assert_close(model(inputs), expected)


@pytest.mark.parametrize(
    ("name", "checkpoint"), [("lightning", "lightning.ckpt"), ("transformers", "checkpoint-6")]
)
def test_a_trainers_checkpoint_resumes_to_the_same_masks(name, checkpoint, tmp_path):
    stored = FROZEN / "trainers" / checkpoint
    _, callback = trainers.RUNS[name]("statistics", tmp_path, saves=False, resume=stored)
    assert_same(callback.pruner.masks, torch.load(FROZEN / "trainers/expected.pt")[name][1])


def resume(name, tmp_path):
    out = shutil.copytree(FROZEN / name, tmp_path / "out")
    assert main(["run", str(out / "experiment.yaml"), "--out", str(out), "--resume"]) == 0
    return result_in(out)


def test_a_run_that_stopped_while_pruning_resumes(tmp_path, capsys):
    result = resume("run_in_pruning", tmp_path)
    assert "Resuming in stage 1" in capsys.readouterr().out
    assert [point["epoch"] for point in result["history"]][-3:] == [2, 3, 3]


def test_a_run_that_stopped_after_shrinking_resumes_to_the_same_result(tmp_path, capsys):
    result, expected = resume("run", tmp_path), json.loads((FROZEN / "run_result.json").read_text())
    assert "Resuming in stage 3" in capsys.readouterr().out
    for side, rows in expected["layers"].items():  # rows may have gained keys
        assert all(
            a.items() >= b.items() for a, b in zip(result["layers"][side], rows, strict=True)
        )
    assert result["history"][-2]["loss"] == pytest.approx(expected["history"][-2]["loss"], 1e-4)


@pytest.mark.parametrize("file", sorted((FROZEN / "manual").glob("*.yaml")), ids=lambda f: f.stem)
def test_an_experiment_file_is_valid(file):
    spec = load_experiment(file)
    needs_downloads = "name" not in spec["data"]
    assert needs_downloads or check_experiment(spec).model is not None
