"""Programs that were written against a release keep working."""

import inspect
import re

import pytest
import torch

import nni_compress as nc
from tests.support import ROOT, default, mlp

# Lines are added to this file, and never changed.
RELEASED = (ROOT / "tests/released_signatures.txt").read_text().splitlines()
API_PAGE = (ROOT / "docs/api.md").read_text()


def parameters_of(name):
    member = nc
    for part in name.split("."):
        member = getattr(member, part)
    own = inspect.signature(member).parameters.values()
    return [parameter.replace(annotation=parameter.empty) for parameter in own]


@pytest.mark.parametrize("line", RELEASED, ids=lambda line: line.partition("(")[0])
def test_a_released_signature_has_gained_only_optional_keywords(line):
    name, _, released = line.partition("(")
    words = set(re.findall(r"\w+", released))
    kept = [
        parameter
        for parameter in parameters_of(name)
        if parameter.name in words
        or parameter.kind is not parameter.KEYWORD_ONLY
        or parameter.default is parameter.empty
    ]
    assert name + str(inspect.Signature(kept)) == line


def test_what_is_exported_is_recorded_and_documented():
    assert {re.match(r"\w+", line)[0] for line in RELEASED} == set(nc.__all__)
    documented = re.findall(r"^::: nni_compress\.(\w+)$", API_PAGE, re.M)
    assert {*documented, "AGP_Pruner"} == set(nc.__all__)


def test_reports_have_what_the_manual_says():
    model, batches = mlp(), torch.randn(256, 8).split(32)
    reports = {
        "auto_compress": nc.auto_compress(model, batches[0], batches, macs=0.5).report,
        "sensitivity": nc.sensitivity(model, batches[0], batches),
        "Pruner.report": nc.LevelPruner(model, default(0.5)).report(),
        "shrink": nc.shrink(model, batches[0]).report,
        "compile_sparse": nc.compile_sparse(model, batches[0]).report,
        "profile": nc.profile(model, batches[0]),
    }
    rows = re.findall(r"^\| `(.+?)` \| (.+) \| (.+) \|$", API_PAGE, re.M)
    assert {name for name, _, _ in rows} == reports.keys()
    for name, *cells in rows:
        for holder, cell in zip([reports[name], next(iter(reports[name]))], cells, strict=True):
            assert set(re.findall(r"`(\w+)[`(]", cell)) <= set(dir(holder))
