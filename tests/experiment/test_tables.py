"""Tables that `csv` wrote are read back, and their labels get the right numbers."""

import csv
from itertools import permutations

import pytest

from nni_compress import ConfigError
from nni_compress.experiment.data.labels import Labels
from nni_compress.experiment.data.table import TEXT_HEADERS, Row, read_table


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("other", ["Name, first", "a;b|c\td", "two\nlines"])
@pytest.mark.parametrize(
    "text", ["a\nb", "a\tb", 'a "b"\n\nc,d', pytest.param("word" * 50_000, id="long")]
)
def test_any_cell_is_read_back(tmp_path, delimiter, other, text):
    rows = [{other: "", "text": text, "label": "1"}, {other: "x", "text": "bad", "label": "0"}]
    limit = csv.field_size_limit()
    for header in permutations(rows[0]):
        with (tmp_path / "t").open("w", newline="") as file:
            writer = csv.DictWriter(file, header, delimiter=delimiter)
            writer.writeheader()
            writer.writerows(rows)
        found = read_table(tmp_path / "t", TEXT_HEADERS, {})
        assert [(row.input, row.label) for row in found] == [(text, "1"), ("bad", "0")]
    assert csv.field_size_limit() == limit


def test_stray_quotes_join_no_columns(tmp_path):
    (tmp_path / "t").write_text('text\treply\tlabel\n"open\tclose"\t1\n')
    assert read_table(tmp_path / "t", TEXT_HEADERS, {})[0].input == '"open'


def indices(names, given=None, known=(), is_folder=False):
    rows = [Row("", name, "here", is_folder) for name in names]
    return Labels(rows, given, known).indices(rows)


@pytest.mark.parametrize(
    ("names", "expected", "message"),
    [
        (["POS", "neg", "pos"], [1, 0, 1], "one class"),
        (["pos", "Pos", "Neg", "neg", "Pos", "Neg"], [1, 1, 0, 0, 1, 0], "one class"),
        (["café", "cafe\u0301", "tea"], [0, 0, 1], "one class"),
        (["cat", "cat."], [0, 1], "different classes"),
        (["cat", "\uff43\uff41\uff54"], [0, 1], "different classes"),
    ],
)
def test_spellings_of_a_label_give_a_warning(names, expected, message):
    with pytest.warns(UserWarning, match=message):
        assert indices(names) == expected


def test_clean_labels_are_sorted_as_written():
    assert indices(["apple", "Zebra", "a_b", "C++", "C"]) == [4, 2, 3, 1, 0]


def test_exact_names_win_and_folders_are_distinct():
    assert indices(["a", "A", "b"], is_folder=True) == [1, 0, 2]
    assert indices(["a", "A", "B"], ["a", "A", "b"]) == [0, 1, 2]
    assert indices(["a", "A"], known=[["A"], ["a"]]) == [1, 0]
    assert indices(["e\u0301"], ["É", "é"]) == [1]
    assert indices(["a"], {"A": 1}, known=[["a"], ["b"]]) == [1]
    assert indices(["a", "A"], {"a": 0, "A": 0}, is_folder=True) == [0, 0]
    with pytest.raises(ConfigError, match="'A', 'a' would both be class 0"):
        indices(["a", "A"], ["a"], is_folder=True)
    with pytest.raises(ConfigError, match=r"names the classes \[0, 1\]"):
        indices(["AB"], ["Ab", "ab"])
