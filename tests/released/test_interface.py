"""Programs that were written against a release keep working."""

import inspect
import re

import pytest
import torch
from torch import nn

import nni_compress as nc
from nni_compress.integrations import lightning, transformers
from tests.support import ROOT, default, mlp

# A line is a signature, or else an attribute. Lines are added to this file, and never changed.
RELEASED = (ROOT / "tests/released/signatures.txt").read_text().splitlines()
API_PAGE = (ROOT / "docs/api.md").read_text()
CALLBACKS = {
    "LightningCallback": lightning.PruningCallback,
    "TransformersCallback": transformers.PruningCallback,
}


class Count(nc.Statistic):
    observes = "inputs"

    def update(self, value, /):
        self.add(samples=len(value))


def traced_call():
    class Marked(nn.Identity):
        pass

    calls = []
    nc.register_rule(Marked)(calls.append)
    nc.shrink(nn.Sequential(mlp(), Marked()), torch.randn(2, 8))
    return calls[0]


@pytest.fixture(scope="module")
def reports():
    model, batches = mlp(), torch.randn(256, 8).split(32)
    return {
        "auto_compress": nc.auto_compress(model, batches[0], batches, macs=0.5),
        "sensitivity": nc.sensitivity(model, batches[0], batches),
        "Pruner.report": nc.LevelPruner(model, default(0.5)).report(),
        "shrink": nc.shrink(model, batches[0]),
        "compile_sparse": nc.compile_sparse(model, batches[0]),
        "quantize": nc.quantize(model, batches[0], batches),
        "profile": nc.profile(model, batches[0]),
    }


@pytest.fixture(scope="module")
def instances(reports):
    """One of each kind of object that users are handed, by the name that the frozen list uses."""
    pruner = nc.Pruner(mlp(), default(0.5))
    tables = [getattr(each, "report", each) for each in reports.values()]
    objects = [*reports.values(), *tables, *(next(iter(table)) for table in tables)]
    objects += [pruner, pruner.wrapper("fc1"), traced_call(), nc.ModelSpeedup(mlp(), None, {})]
    return (
        {type(each).__name__: each for each in objects}
        | {"WeightMasker": pruner.masker, "Statistic": Count(pruner.wrapper("fc1"))}
        | {name: kind(nc.LevelPruner, default(0.5)) for name, kind in CALLBACKS.items()}
    )


@pytest.mark.parametrize("line", [x for x in RELEASED if "(" in x], ids=lambda x: x.split("(")[0])
def test_a_released_signature_has_gained_only_optional_keywords(line, instances):
    name, _, released = line.partition("(")
    owner, _, method = name.partition(".")
    member = getattr(nc, owner) if owner in nc.__all__ else type(instances[owner])
    signature = inspect.signature(getattr(member, method) if method else member)
    words = set(re.findall(r"\w+", released))
    kept = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name in words
        or parameter.kind is not parameter.KEYWORD_ONLY
        or parameter.default is parameter.empty
    ]
    # A parameter that had to be given may have gained a default.
    required = re.findall(r"(?:^|, )(\w+)(?=[,)])", released)
    kept = [each.replace(default=each.empty) if each.name in required else each for each in kept]
    assert name + str(inspect.Signature(kept)) == line


def test_released_attributes_exist(instances):
    attributes = [line.split(".") for line in RELEASED if "(" not in line]
    assert [pair for pair in attributes if not hasattr(instances[pair[0]], pair[1])] == []


def test_what_is_exported_is_recorded_and_documented():
    assert {re.match(r"\w+", line)[0] for line in RELEASED} >= set(nc.__all__)
    documented = re.findall(r"^::: nni_compress\.(\w+)$", API_PAGE, re.M)
    assert {*documented, "AGP_Pruner", "QAT_Quantizer"} == {*nc.__all__, "maskers", "models"}


def test_what_the_manual_says_of_reports_is_recorded(reports):
    rows = re.findall(r"^\| `(.+?)` \| (.+) \| (.+) \|$", API_PAGE, re.M)
    assert {name for name, _, _ in rows} == reports.keys()
    recorded = {line.partition("(")[0] for line in RELEASED}
    for name, *cells in rows:
        table = getattr(reports[name], "report", reports[name])
        for holder, cell in zip([table, next(iter(table))], cells, strict=True):
            members = re.findall(r"`(\w+)[`(]", cell)
            assert {f"{type(holder).__name__}.{member}" for member in members} <= recorded
