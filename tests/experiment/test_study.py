"""A search's storage, the paths in its space, and workers that stall or die."""

import shutil
from pathlib import Path

import optuna
import pytest
import torch
from PIL import Image

from nni_compress.experiment.commands import load_experiment
from nni_compress.experiment.sweeps import space, sweep
from nni_compress.models import lenet300
from tests.experiment.support import result_in

SEARCH = """
model: {name: lenet300}
data: {train: a/photos, size: 2}
stages: []
search: {trials: 2, heartbeat: 1, space: {seed: [0, 1]}}
"""


@pytest.fixture(autouse=True)
def files(cli):
    """Two folders, whose data and weights differ but have the same names."""
    Path("e.yaml").write_text(SEARCH)
    for shade, root in enumerate([Path("a"), Path("b")]):
        for index in range(20):
            (folder := root / "photos" / "xy"[index % 2]).mkdir(parents=True, exist_ok=True)
            Image.new("L", (2, 2), index + shade).save(folder / f"{index}.png")
        torch.save(lenet300((3, 2, 2), 2).state_dict(), root / "model.pt")


def errors_in(folder):
    return [trial.get("error") for trial in result_in(Path(folder))["search"]["trials"]]


def stored():
    """The storage and the study in `out`, as another worker sees them."""
    storage = optuna.storages.RDBStorage("sqlite:///out/search.db")
    return storage, optuna.load_study(study_name=None, storage=storage)


@pytest.mark.parametrize("name", ["60%dense", "60%", "why?", "{x} é#"])
@pytest.mark.parametrize("storage", [None, "own.db", "sqlite:///own.db?timeout=20"])
def test_the_database_is_in_its_folder_whatever_that_is_called(name, storage):
    (folder := Path("runs", name)).mkdir(parents=True)
    shutil.copy("e.yaml", folder)
    spec = load_experiment(folder / "e.yaml", [f"search.storage={storage}"] if storage else [])
    assert space.check_search(spec, Path.cwd()) == spec
    sweep.Sweep(spec, folder)
    made = {path for path in Path("runs").rglob("*") if path.is_file()} - {folder / "e.yaml"}
    assert made == {folder / ("own.db" if storage else "search.db")}


@pytest.mark.parametrize("error", [None, ValueError, FileNotFoundError])
def test_a_worker_that_was_declared_stale_goes_on(cli, monkeypatch, error):
    run_stages = sweep.run_stages

    def stall_once(*args, **kwargs):
        monkeypatch.setattr(sweep, "run_stages", run_stages)
        stored()[1].tell(0, state=optuna.trial.TrialState.FAIL)
        if error:
            raise error
        return run_stages(*args, **kwargs)

    monkeypatch.setattr(sweep, "run_stages", stall_once)
    assert cli("run", "e.yaml", "--out", "out")[0] == 0
    assert errors_in("out") == ["it was interrupted", None, None]


def test_a_trial_that_never_had_a_heartbeat_is_replaced(cli):
    Path("out").mkdir()
    sweep.Sweep(load_experiment(Path("e.yaml")), Path("out"))
    stored()[1].ask()
    assert cli("run", "e.yaml", "--out", "out")[0] == 0
    assert errors_in("out") == ["it was interrupted", None, None]


def test_choices_outside_the_experiments_folder(cli):
    Path("own").mkdir()
    choices = "data.train: [../a/photos, ../b/photos], model: [{name: lenet300}]"
    Path("own/e.yaml").write_text(SEARCH.replace("seed: [0, 1]", choices))
    assert load_experiment(Path("own/e.yaml"))["search"]["space"] == {
        "data.train": [str(Path(root, "photos").resolve()) for root in "ab"],
        "model": [{"name": "lenet300"}],
    }
    assert cli("run", "own/e.yaml", "--out", "far/out")[0] == 0
    assert errors_in("far/out") == [None, None]


@pytest.mark.parametrize(
    "setting",
    [
        "data.train=ROOT/photos",
        "model.checkpoint=ROOT/model.pt",
        "search.space={data.train: [a/photos, ROOT/photos]}",
    ],
)
def test_a_study_is_shared_only_by_equal_files(cli, setting):
    def run(root):
        shared = ["search.storage=shared.db", setting.replace("ROOT", root)]
        return cli("run", "e.yaml", *shared, "--out", f"out-{root}")

    shutil.copytree("a", "copy")
    assert run("a")[0] == 0
    assert "begun with other data or weights" in run("b")[2]
    code, output, _ = run("copy")
    assert (code, output.startswith("trial")) == (0, False)


def test_a_study_without_fingerprints_resumes_after_its_data_moved(cli):
    Path("out").mkdir()
    spec = load_experiment(Path("e.yaml"))
    assert space.fingerprint(spec) == "74d1827ec24a"  # the name that release 1 gave this study
    assert cli("run", "e.yaml", "--out", "out")[0] == 0
    Path("out/result.json").unlink()
    stored()[1].set_user_attr("inputs", {})
    Path("a").rename("moved")
    code, output, _ = cli("run", "e.yaml", "data.train=moved/photos", "--out", "out", "--resume")
    assert (code, output.startswith("trial"), errors_in("out")) == (0, False, [None, None])
