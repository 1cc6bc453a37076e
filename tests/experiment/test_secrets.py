"""No secret of an experiment gets into a run's files or onto the terminal."""

import pytest

from nni_compress.experiment.reading.secrets import without_secrets
from tests.experiment import tiny

SECRET = "made_up_5ecret"
FACTORY = """
from torch import nn

def build(fails=False, **secrets):
    if fails:
        raise RuntimeError(f"refused: {list(secrets.values())}")
    assert "5ecret" in str(secrets)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
"""
ARGUMENTS = [
    f"api_key: {SECRET}",
    f"HF_TOKEN: {SECRET}",
    f"headers: {{Authorization: Bearer {SECRET}}}",
    f"mirrors: ['https://me:{SECRET}@example.com/a']",
    f"url: 'https://example.com/a?size=1&token={SECRET}'",
]


def assert_is_hidden(folder, *printed):
    assert SECRET not in str(printed)
    assert not [f for f in folder.rglob("*") if f.is_file() and SECRET.encode() in f.read_bytes()]


@pytest.fixture
def write(tmp_path):
    (tmp_path / "guarded.py").write_text(FACTORY)
    template = "model: {factory: 'guarded:build', args: {%s}}\ndata: digits\nstages: []"
    return lambda arguments: (tmp_path / "e.yaml").write_text(template % arguments)


@pytest.mark.parametrize("arguments", ARGUMENTS)
def test_a_secret_reaches_the_model_and_nothing_else(cli, write, tmp_path, arguments):
    write(arguments)
    checked, ran = cli("check", "e.yaml"), cli("run", "e.yaml", "--out", "out")
    failed = cli("run", "e.yaml", "model.args.fails=true", "--out", "out/failed")
    assert (checked[0], ran[0], failed[0] > 0) == (0, 0, True)
    assert_is_hidden(tmp_path / "out", checked, ran, failed)
    write(arguments.replace(SECRET, f"{SECRET}2"))
    assert cli("run", "e.yaml", "--out", "out", "--resume")[0] == 0


def test_a_hub_token_is_hidden(cli, tmp_path):
    tiny.save_text_model(tmp_path / "bert", "bert")
    tiny.write_reviews(tmp_path / "t.csv")
    (tmp_path / "e.yaml").write_text("{model: {hf: bert}, data: {train: t.csv}, stages: []}")
    printed = cli("run", "e.yaml", f"model.args.token={SECRET}", "--out", "out")
    assert printed[0] == 0
    assert_is_hidden(tmp_path / "out", printed)


@pytest.mark.parametrize("arguments", ["token: other_5ecret, a: [", "token: other_5ecret: x"])
def test_a_line_that_cannot_be_parsed_is_not_quoted_with_its_secret(cli, write, arguments):
    write(arguments)
    code, *printed = cli("check", "e.yaml")
    assert (code, "5ecret" in str(printed)) == (2, False)


def test_special_tokens_and_counts_are_no_secrets():
    arguments = {"pad_token": "<pad>", "eos_token_id": 2, "max_tokens": "9", "token": True}
    assert without_secrets(arguments) == arguments
