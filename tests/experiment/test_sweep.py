import json
import os
import re

import optuna
import pytest

from nni_compress.experiment import folder
from nni_compress.experiment.commands import load_experiment
from nni_compress.experiment.reading import yaml_file
from tests.experiment.support import result_in, start

SPARSITY, RATE = "stages.1.prune.config_list.0.sparsity", "stages.0.train.optimizer.lr"
SEARCH = f"""
model: {{name: lenet300}}
data: {{name: digits, limit: {{train: 256}}}}
metric: watched:metric
stages:
  - train: {{epochs: 3}}
  - prune: {{config_list: [{{op_types: [default]}}]}}
  - shrink
search:
  trials: 6
  space:
    {RATE}: {{low: 3e-3, high: 2e-2, log: true}}
    {SPARSITY}: {{low: 10%, high: 90%, step: 0.1}}
    stages.1.prune.pruning_algorithm: [l1, fpgm]
"""
WATCHED = """
import os, pathlib, time
from nni_compress.training.task import accuracy

def metric(model, batches):
    here = pathlib.Path(__file__).parent
    with (here / "sizes.txt").open("a") as file:
        print(sum(len(labels) for _, labels in batches), file=file)
    if (here / f"stall-{os.getpid()}").exists():
        print("stalled", flush=True)
        time.sleep(600)
    return accuracy(model, batches)
"""


@pytest.fixture
def search(tmp_path):
    (tmp_path / "watched.py").write_text(WATCHED)
    (tmp_path / "search.yaml").write_text(SEARCH)
    return tmp_path / "search.yaml"


def test_the_best_trial_is_the_result_and_runs_again(cli, search, tmp_path):
    assert cli("run", search, "--out", "out")[::2] == (0, "")
    *trials, dense, compressed = (tmp_path / "sizes.txt").read_text().split()
    assert (set(trials), dense, compressed) == ({"143"}, "359", "359")  # validation, then test

    result = result_in(tmp_path / "out")
    summary = result.pop("search")
    best = summary["trials"][summary["best"]]
    assert len(summary["trials"]) == 6
    assert best["metric"] == max(trial["metric"] for trial in summary["trials"])
    assert cli("run", "out/best.yaml", "--out", "again")[0] == 0
    assert result_in(tmp_path / "again") == result
    reload = ["model.checkpoint=model.safetensors", "stages=[]", "--out", "reloaded"]
    assert cli("run", "out/best.yaml", *reload)[0] == 0
    assert result_in(tmp_path / "reloaded")["history"][0]["metric"] == best["metric"]


def test_a_pareto_front_with_failed_trials(cli, search, tmp_path):
    search.write_text(SEARCH.replace("[l1, fpgm]", "[l1, <b>absent</b>, l2]"))
    assert cli("run", search, "search.cost=macs", "search.trials=9", "--out", "out")[0] == 0
    summary = result_in(tmp_path / "out")["search"]
    done = [trial for trial in summary["trials"] if "error" not in trial]
    assert 1 < len(done) < len(summary["trials"]) == 9

    def beats(a, b):
        pairs = [(a["metric"], b["metric"]), (b["macs"], a["macs"])]
        return all(x >= y for x, y in pairs) and any(x > y for x, y in pairs)

    front = [b["number"] for b in done if not any(beats(a, b) for a in done)]
    assert summary["best"] in front == summary["front"]
    assert {path.stem for path in (tmp_path / "out/front").iterdir()} == {
        f"trial-{n}" for n in front
    }
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;b&gt;absent" in page
    assert "<b>absent" not in page
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', page))


def storages():
    url = os.environ.get("NNI_COMPRESS_TEST_DATABASE")  # such as an empty PostgreSQL database
    return [None, *([url] if url else [])]


@pytest.mark.parametrize("url", storages(), ids=lambda url: "database" if url else "file")
def test_two_workers_share_a_search_and_one_is_killed(search, tmp_path, url):
    url = url or f"sqlite:///{tmp_path}/shared.db"
    shared = [search, f"search.storage={url}", f"search.name={tmp_path}", "search.heartbeat=1"]
    doomed = start("run", *shared, "--out", tmp_path / "first")
    finished = [doomed.stdout.readline()]
    (tmp_path / f"stall-{doomed.pid}").touch()
    while (line := doomed.stdout.readline()) != "stalled\n":
        assert line, doomed.communicate()
        finished.append(line)
    survivor = start("run", *shared, "--out", tmp_path / "second")
    assert survivor.stdout.readline().startswith("trial"), survivor.communicate()
    doomed.kill()
    doomed.communicate()
    assert survivor.communicate()[1] == ""

    trials = json.loads((tmp_path / "second/result.json").read_text())["search"]["trials"]
    assert [trial["error"] for trial in trials if "error" in trial] == ["it was interrupted"]
    assert len(trials) == len(optuna.load_study(study_name=str(tmp_path), storage=url).trials) == 7
    for line, trial in zip(finished, trials, strict=False):
        assert line.endswith(f"metric {trial['metric']:.5g}\n")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ((SPARSITY, SPARSITY[:-1]), "did you mean 'sparsity'"),
        ((RATE, "stages.7.train.epochs"), "from 0 to 2"),
        (("[l1, fpgm]", "l1"), "must be a list"),
        (("low: 3e-3", "low: 0"), "'low' above 0"),
        (("trials: 6", "cost: flops"), "known name"),
        ((RATE, "metric"), "can't vary"),
        (("name: digits", "name: digits, validation: 0"), "set data.validation"),
    ],
)
def test_a_wrong_search_is_refused_before_any_trial(cli, search, change, message):
    search.write_text(SEARCH.replace(*change))
    code, output, errors = cli("run", search)
    assert (code, output, message in errors) == (2, "", True)


def test_a_search_in_which_every_trial_fails(cli, search):
    (search.parent / "failing.py").write_text("def metric(model, batches): return float('nan')")
    code, _, errors = cli("run", search, "metric=failing:metric", "search.trials=2")
    assert (code, "every trial failed, the last with ValueError" in errors) == (2, True)


def test_a_password_is_not_written_out(search):
    spec = load_experiment(search, ["search.storage=postgresql://me:s3@cret@db/runs"])
    written = yaml_file.parse(folder.recorded(spec), "file")
    assert written["search"]["storage"] == "postgresql://me@db/runs"
