"""The examples run, and so does the code in the README and the docs."""

import inspect
import json
import re

import pytest
import torch

import nni_compress as nc
from nni_compress.experiment.commands import check_experiment, load_experiment
from nni_compress.experiment.reading import yaml_file
from tests import zoo
from tests.forking import run_forked
from tests.support import ROOT, TORCHRUN, run_python, zeros

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def pages_with(language):
    return [pytest.param(page, id=page.name) for page in PAGES if blocks(page, language)]


def programs():
    """The Python of each page, today's and as released. An unchanged page is listed once."""
    released = sorted(ROOT.glob("tests/released/*/manual/*.txt"))
    names = {file.read_text(): f"{file.parts[-3]}-{file.stem}" for file in released}
    names |= {"\n".join(blocks(page, "python")): page.name for page in PAGES}
    return [pytest.param(program, id=name) for program, name in names.items() if program]


@pytest.mark.parametrize("program", programs())
def test_a_pages_python_runs_from_top_to_bottom(program, tmp_path):
    # The examples' models are random, and an unlucky one is damaged enough for a warning.
    (tmp_path / "page.py").write_text(f"import torch\ntorch.manual_seed(0)\n{program}")
    assert run_forked("page.py", cwd=tmp_path)


_RUN_DOCSTRINGS = """
import doctest, sys, torch, nni_compress as nc
names, runner = {"torch": torch, "nn": torch.nn, "nc": nc}, doctest.DocTestRunner()
for name in sys.argv[1:]:
    torch.manual_seed(0)
    runner.run(doctest.DocTestParser().get_doctest(getattr(nc, name).__doc__, names, name, "", 0))
print("failures:", runner.failures)
"""


def test_each_public_function_has_an_example_that_runs(tmp_path):
    functions = [name for name in nc.__all__ if inspect.isfunction(getattr(nc, name))]
    assert [name for name in functions if ">>>" not in getattr(nc, name).__doc__] == []
    # In a process of its own, since some examples register a masker or a rule.
    assert run_forked("-c", _RUN_DOCSTRINGS, *functions, cwd=tmp_path).strip() == "failures: 0"


@pytest.mark.parametrize("page", pages_with("yaml"))
def test_a_pages_whole_experiments_are_valid(page, tmp_path):
    for block in blocks(page, "yaml"):
        if {"model", "data", "stages"} <= yaml_file.parse(block, page.name).keys():
            (tmp_path / "page.yaml").write_text(block)
            spec = load_experiment(tmp_path / "page.yaml")
            assert "train" in spec["data"] or check_experiment(spec).model is not None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_training_loop():
    output = run_forked("examples/agp_training_loop.py")
    assert re.search(r"total +90.0%", output)
    assert float(re.search(r"accuracy: ([\d.]+)%", output)[1]) > 93


def test_the_own_masker_from_python_and_from_yaml(tmp_path):
    assert "8/16 filters" in run_forked("examples/own_masker.py")
    run_forked("-m", "nni_compress", "run", "examples/own_masker.yaml", "--out", tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["compressed"]["nonzeros"] < result["dense"]["nonzeros"] / 2


def test_the_bert_example(tmp_path):
    from transformers import BertModel

    zoo.build("bert").save_pretrained(tmp_path / "dense")
    run_forked("examples/prune_bert.py", tmp_path / "dense", tmp_path / "pruned")
    weight = BertModel.from_pretrained(tmp_path / "pruned").encoder.layer[1].output.dense.weight
    assert torch.count_nonzero(weight.view(-1, 4), 1).unique().tolist() == [2]


@pytest.mark.parametrize("name", ["with_lightning", "with_transformers"])
def test_the_trainers_examples(name, tmp_path):
    assert re.search(r"total +(79.9|80.0)%", run_forked(ROOT / f"examples/{name}.py", cwd=tmp_path))


@pytest.mark.slow
def test_the_torchrun_example(tmp_path):
    output = run_python(*TORCHRUN, ROOT / "examples/with_torchrun.py", "fsdp", cwd=tmp_path)
    assert output.count("96/128 filters") == 1
    assert zeros(torch.load(tmp_path / "digits.pt")["0.bias"]) == 96
