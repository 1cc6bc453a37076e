import math
import time

import pytest

from nni_compress import ConfigError
from nni_compress.experiment.reading import yaml_file
from nni_compress.experiment.reading.overrides import apply_override

BOMB = "\n".join(
    ["a0: &a0 x", *(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]" for n in range(20))]
).encode()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("pattern: 2:4", "2:4"),
        ("lr: 1e-3", 0.001),
        ("epochs: 010", 10),
        ("end_step: 10_000", 10_000),
        ("name: no", "no"),
        ("regrow: true", True),
        ("op_names: [1.10, 0, fc]", ["1.10", "0", "fc"]),
        ("tensor_fqn: 1e3", "1e3"),
        ("sparsity: 29%", 0.29),
        ("sparsity: '0.8'", 0.8),
        ('epochs: "3"', 3),
        ("args: {version: '3', size: 3}", {"version": "3", "size": 3}),
        ("classes: {1: '0', no: 1}", {"1": 0, "no": 1}),
    ],
)
def test_scalars_mean_the_same_in_a_file_an_override_and_a_copy(text, value):
    key, _, given = text.partition(": ")
    assert yaml_file.parse(text, "file") == apply_override({}, f"{key}={given}") == {key: value}
    assert yaml_file.parse(yaml_file.dump({key: value}), "file") == {key: value}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_files_from_windows(encoding, tmp_path):
    (tmp_path / "file").write_bytes("a:\té\t# tabs\r\nb: 2\t\r\n".encode(encoding))
    assert yaml_file.read(tmp_path / "file") == {"a": "é", "b": 2}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a: 1\na: 2", "line 2: 'a' is set twice"),
        (b"a:\n\tb: 1", "line 2.*use spaces"),
        (b"op_names: [*.bias]", "in quotes"),
        (b"a: !!python/object/apply:os.getcwd []", "line 1"),
        ("a: é!".encode("cp1252"), "line 1.*save it as UTF-8"),
        ("a:\n\xa0 b: 1".encode(), "line 2.*no-break space"),
        (b"```yaml\na: 1\n```", "line 1.*Markdown"),
        (b"a: 1\nb: \x07", "line 2.*control character"),
        (b"a: " + b"[" * 5000, "nested over 32"),
        (b"a: &a [*a]", "aliases written out"),
        (BOMB, "100,000 values"),
        pytest.param(b"#" * 2**21, "too large", id="large"),
    ],
)
def test_bad_yaml_names_the_line(content, message, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ConfigError, match=f"file.*{message}"):
        yaml_file.read(tmp_path / "file")


def test_an_override_changes_one_use_of_an_anchor():
    document = yaml_file.parse("a: &shared {x: 1}\nb: *shared\nc: {<<: *shared, x: 3}", "file")
    assert apply_override(document, "b.x=2") == {"a": {"x": 1}, "b": {"x": 2}, "c": {"x": 3}}


@pytest.mark.parametrize(
    ("override", "message"),
    [("seed", "key=value"), ("stages.2=1", "0 to 0"), ("stage.0=1", "did you mean 'stages'")],
)
def test_a_bad_override_is_explained(override, message):
    with pytest.raises(ConfigError, match=message):
        apply_override({"stages": [1]}, override)


@pytest.mark.parametrize("text", ["a\t#b", "Q:\tx\t", "Question:\xa0oui", "\tx", "\xa0x", "```"])
def test_text_in_quotes_and_blocks_stays_as_written(text):
    source = f"a:\t'{text}'\t# note:\xa0x\nb: \"{text}\"\nc: |\t\n  {text}\n  end\nd: >-\n  {text}"
    expected = {"a": text, "b": text, "c": f"{text}\nend\n", "d": text}
    assert yaml_file.parse(source, "file") == expected
    assert yaml_file.parse(yaml_file.dump(expected), "file") == expected


def test_tabs_between_tokens_are_spaces():
    source = '"a b":\t[1,\t2]\n\t\n\t# note\nc:\n-\t{d:\t0x10, e:\t0o17}'
    assert yaml_file.parse(source, "file") == {"a b": [1, 2], "c": [{"d": 16, "e": 15}]}
    assert math.isnan(yaml_file.parse(".nan", "file"))


@pytest.mark.parametrize("shape", ["a: 1\n# {}x", "a:{}1", "a: 1\n{}\n", "a: 1{}# x"])
def test_many_tabs_are_read_quickly(shape):
    start = time.process_time()
    assert yaml_file.parse(shape.format("\t" * 100_000), "file") == {"a": 1}
    assert time.process_time() - start < 5  # quadratic time would be minutes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: !!bool maybe", "valid bool"),
        ("a: 1\nb: !!int x", "valid int"),
        ("a: 1\nb: !!timestamp x", "valid timestamp"),
        ("a: 1\n\tb: 2", "use spaces"),
        ("a: |\n\tb", "use spaces"),
        ("a: 'x'\nb:\xa01", "no-break space"),
    ],
)
def test_mistakes_after_a_value_name_their_line(text, message):
    with pytest.raises(ConfigError, match=f"line 2: .*{message}"):
        yaml_file.parse(text, "file")
