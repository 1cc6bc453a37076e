"""Tables of numbers, as spreadsheets and pandas save them."""

import pytest
import torch

from nni_compress import ConfigError
from nni_compress.experiment.data.fingerprint import data_fingerprint
from nni_compress.experiment.data.loading import load_data
from nni_compress.experiment.spec import check_spec
from tests.experiment.support import result_in

CLEAN = "Width,mass,label\n1.5,-20,pear\n0.125,3e2,apple\n"
FEATURES = [[1.5, -20], [0.125, 300]]


def load(folder, text, test=None, encoding="utf-8", **columns):
    (folder / "t.csv").write_bytes(text.encode(encoding))
    (folder / "test.csv").write_bytes((test or text).encode(encoding))
    data = {"train": "t.csv", "test": "test.csv", "columns": columns}
    return load_data(check_spec({"model": "lenet300", "data": data, "stages": []}, folder)["data"])


def contents(data):
    ((features, labels),) = data.test
    assert features.dtype == torch.float32
    return features.tolist(), labels.tolist()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n") + "\r\n,,\r\n \r\n",
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("\n", ",\n"),
        "Label,,\n\n" + CLEAN,
        'Width,mass,label\n"1,5",-20,pear\n",125",+3E+02,apple',
        ",Width,mass,label\n0,1.5,-20,pear\n1,0.125,300.0,apple",
        ",Unnamed: 0,Width,mass,label\n0,7,1.5,-20,pear\n1,9,0.125,300,apple",
        "Class, Width, mass\n1, 1.5, -20\n0, .125, 300",
    ],
)
def test_a_file_gives_the_same_however_it_was_saved(tmp_path, text, encoding):
    data = load(tmp_path, text, encoding=encoding)
    assert (contents(data), data.features) == ((FEATURES, [1, 0]), ["Width", "mass"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("-20", ""), "line 2: 'mass' is empty"),
        (CLEAN.replace("apple", ""), "line 3: 'label' is empty"),
        *(
            (CLEAN.replace("0.125", cell), f"line 3, column 'Width': '{cell}' is no number")
            for cell in ["NA", "nan", "inf", "1e39", "5 kg", "5%", "1_0", "-", ".", "1.2.3"]
        ),
        (CLEAN.replace("1.5", "1,5"), "line 2: it has 4 columns.*in quotes"),
        (CLEAN.replace("-20", '"1,200"'), "line 2, column 'mass': '1,200' has a comma, but"),
        ('a,label\n"1,200",0\n7,1', "line 2, column 'a': '1,200' may have a decimal mark"),
        ("a;label\n7;0\n1.200;1", "line 3, column 'a': '1.200' may have a decimal mark"),
        ("a,label\n1,0\n2,0.5", "line 3, column 'label': .*data.columns.target"),
        ("Id,a,label\n1,2,0", "line 1: 'Id' seems to number the rows"),
        ("a,,label\n1,2,0", "line 1: column 2 has no name"),
        ("a,A,label\n1,2,0", "line 1: two columns are called 'a'"),
        ("1,2,0\n3,4,1", "line 1: '1,2,0' is no header"),
    ],
)
def test_an_error_names_the_place_and_the_cause(tmp_path, text, message):
    with pytest.raises(ConfigError, match=f"t.csv, {message}"):
        load(tmp_path, text)


ROWS = "a,b,label\n1,10,0\n2,20,1\n4,40,1\n"


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (ROWS + "7,70,Total", 5),
        (ROWS + "2.3,23.3,Average:", 5),
        (ROWS + "7,70,2", 5),
        (ROWS + "7,70,Subtotal\n5,5,0", 5),
    ],
)
def test_a_row_of_totals_is_refused(tmp_path, text, line):
    with pytest.raises(ConfigError, match=f"line {line}: this row seems to hold totals"):
        load(tmp_path, text)


def test_a_class_may_be_called_average(tmp_path):
    assert load(tmp_path, "a,label\n1,average\n2,good\n5,average").classes == ["average", "good"]


def test_a_run_warns_of_labels_that_are_spelt_in_two_ways(cli, tmp_path):
    (tmp_path / "t.csv").write_text("a,label\n" + "1,cat\n2,Cat\n3,dog\n" * 9)
    (tmp_path / "e.yaml").write_text("{model: lenet300, data: {train: t.csv}, stages: []}")
    assert "count as one class" in cli("run", "e.yaml", "--out", "out")[2]


def test_columns_are_chosen_and_matched_by_name(tmp_path):
    text = "id,0,1,kind,note\n7,1,2,0,x"
    assert contents(load(tmp_path, text, label="kind", features=[1, 0])) == ([[2, 1]], [0])
    assert contents(load(tmp_path, text, label="kind", ignore=["id", "note"])) == ([[1, 2]], [0])
    assert contents(load(tmp_path, CLEAN, "label,mass,width\npear,2,1")) == ([[1, 2]], [1])
    with pytest.raises(ConfigError, match="test.csv, line 1: there is no column 'mass'"):
        load(tmp_path, CLEAN, "width,label\n1,pear")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"features": ["mass", "label"]}, "'label' is what the model predicts"),
        ({"ignore": "mas"}, "did you mean 'mass'"),
        ({"ignore": ["mass", "width"]}, "no column of features"),
        ({"label": "label", "target": "mass"}, "must have only one"),
        ({"input": "label", "target": "mass"}, "is for a table of numbers"),
    ],
)
def test_wrong_columns_are_refused(tmp_path, columns, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, CLEAN, **columns)


def test_any_changed_number_changes_the_fingerprint(tmp_path):
    text = "a,label\n" + "".join(f"{n},0\n" for n in range(1000))
    before, after = (
        data_fingerprint(load(tmp_path, each)) for each in (text, text.replace("\n501,", "\n5,"))
    )
    assert before["test"] != after["test"]


def write_points(path, answer):
    points = torch.randn(640, 2, generator=torch.Generator().manual_seed(0)).tolist()
    path.write_text("a,b,y\n" + "".join(f"{a},{b},{answer(a, b)}\n" for a, b in points))


def test_a_classifier_learns_from_a_table(cli, tmp_path):
    write_points(tmp_path / "t.csv", lambda a, b: "above" if a > b else "below")
    (tmp_path / "e.yaml").write_text("""
model: lenet300
data: {train: t.csv, columns: {label: y}}
stages: [train: {epochs: 5}, auto: {params: 20%, calibration: 16}]
""")
    assert "to the model in this order: 'a', 'b'" in cli("run", "e.yaml", "--out", "out")[1]
    result = result_in(tmp_path / "out")
    assert (result["features"], result["classes"]) == (["a", "b"], ["above", "below"])
    assert result["compressed"]["metric"] > 0.9


def test_a_target_is_for_regression(cli, tmp_path):
    write_points(tmp_path / "t.csv", lambda a, b: 2 * a - b)
    (tmp_path / "squares.py").write_text("""
def loss(outputs, batch): return (outputs - batch[1]).square().mean()
def metric(model, batches): return max(loss(model(batch[0]), batch) for batch in batches)
""")
    (tmp_path / "e.yaml").write_text("""
model: lenet300
data: {train: t.csv, columns: {target: y}}
loss: squares:loss
metric: squares:metric
stages: [train: {epochs: 10}]
""")
    assert cli("run", "e.yaml", "--out", "out")[0] == 0
    assert result_in(tmp_path / "out")["compressed"]["metric"] < 0.05
    assert "set a `loss`" in cli("check", "e.yaml", "loss=null")[2]
