"""Users' own tables, folders, checkpoints and pretrained models."""

from collections import Counter
from itertools import chain

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from nni_compress import ConfigError
from nni_compress.experiment.commands import load_experiment
from nni_compress.experiment.data.labels import Labels
from nni_compress.experiment.data.loading import Preprocessing, load_data
from nni_compress.experiment.data.table import TEXT_HEADERS, Row, read_table
from nni_compress.experiment.job import make_job
from nni_compress.experiment.models.weights import load_weights
from tests.experiment.support import result_in
from tests.experiment.tiny import save_text_model, save_vit
from tests.support import assert_same, mlp

ROWS = [("a fine, fine film", "good"), ('so "é" bad', "bad")]


def table(tmp_path, text, encoding="utf-8", **columns):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    return [(row.input, row.label) for row in read_table(tmp_path / "t.csv", TEXT_HEADERS, columns)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        'text,label\n"a fine, fine film",good\n"so ""é"" bad",bad',
        'sep=;\r\n Text ; LABEL ;\r\na fine, fine film;good;\r\n;;\r\n"so ""é"" bad";bad;\r\n\r\n',
        'Reviews, 2026\n\nid,Label,Sentence\n1, good, "a fine, fine film"\n\n2,bad,so "é" bad\n',
        'sentence\tlabel\na fine, fine film \tgood\nso "é" bad\tbad\n',
        '"text"\t"label"\n"a fine, fine film"\tgood\ntext\tlabel\n"so ""é"" bad"\tbad\n',
    ],
)
def test_tables_as_people_save_them(tmp_path, text, encoding):
    assert table(tmp_path, text, encoding) == ROWS


def test_a_stray_quote_in_a_tsv_swallows_no_row(tmp_path):
    text = 'words\tstars\n"open\t1\nplain\t0\nclose"\t1\n'
    rows = table(tmp_path, text, input="Words", label="stars")
    assert rows == [('"open', "1"), ("plain", "0"), ('close"', "1")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("words,stars\na,1", "line 1.*no header.*data.columns"),
        ("text,label\nok,1\none, two,1", "line 3: it has 3 columns.*in quotes"),
        ("text,label\nalone", "line 2: it has 1 columns"),
        ("text,label\n\nok,", "line 3: 'label' is empty"),
        ('text,label\n"open,1\nnext,0', "line 2: a quote isn't closed"),
        ("text,label,label\na,1,0", "line 1: two columns"),
        ("text,label\n", "no rows"),
    ],
)
def test_a_bad_table_names_its_line(tmp_path, text, message):
    with pytest.raises(ConfigError, match=f"t.csv.*{message}"):
        table(tmp_path, text)


KNOWN = [["tench"], ["great white shark", "n014"], ["crane"], ["crane"]]


def indices(names, given=None, known=KNOWN):
    rows = [Row("", name, "file, line 7") for name in names]
    return list(map(Labels(rows, given, known).index, rows))


def test_labels_are_looked_up_and_never_renumbered():
    assert indices(["3", "1.0", "Great_White  Shark", "n014"]) == [3, 1, 1, 1]
    assert indices(["10", "2", "3.88E+02"], known=()) == [10, 2, 388]
    with pytest.raises(ConfigError, match="'n/a' is neither"):
        indices(["10", "2", "n/a"], known=())
    assert indices(["crane", "tench"], {"crane": 3}) == [3, 0]
    assert indices(["a", "b"], ["b", "a"]) == [1, 0]
    assert indices(["1", "5"], known=[["1"], ["3"], ["5"]]) == [0, 2]
    with pytest.warns(UserWarning, match="one class"):
        assert indices(["dog", "cat", "Cat"], known=[[], []]) == [1, 0, 0]


@pytest.mark.parametrize(
    ("name", "message"),
    [("tnech", "did you mean 'tench'"), ("crane", r"\[2, 3\]"), ("4", "0 to 3"), ("-1", "neither")],
)
def test_a_label_that_the_model_lacks(name, message):
    with pytest.raises(ConfigError, match=f"file, line 7: .*{message}"):
        indices([name])


@pytest.fixture
def photos(tmp_path):
    for name, colour in [("Goldfish", "orange"), ("tench", "green")]:
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        for index in range(5):
            Image.new("RGB", (40 + index, 30), colour).save(folder / f"{index}.JPG")
        Image.new("L", (30, 40), 128).save(folder / "grey.png")
        Image.new("I;16", (30, 40), 128 * 257).save(folder / "grey16.png")
        for junk in ("._0.JPG", ".DS_Store", "Thumbs.db"):
            (folder / junk).write_text("junk")
    (tmp_path / "photos/.cache").mkdir()
    return tmp_path / "photos"


def job_of(tmp_path, model, data):
    (tmp_path / "e.yaml").write_text(f"model: {model}\ndata: {data}\nstages: []")
    return make_job(load_experiment(tmp_path / "e.yaml"), download=False)


@pytest.mark.parametrize(
    ("model", "size", "labels"),
    [
        ("{torchvision: squeezenet1_1, pretrained: false}", 224, [1, 0]),
        ("{timm: test_resnet, pretrained: false}", 160, [1, 0]),
        ("{timm: test_resnet, pretrained: false, args: {num_classes: 2}}", 160, [0, 1]),
        ("{hf: vit}", 32, [1, 0]),
        ("{name: convnet}", 224, [0, 1]),
    ],
)
def test_an_image_folder_meets_each_kind_of_model(photos, tmp_path, model, size, labels):
    save_vit(tmp_path / "vit")
    job = job_of(tmp_path, model, "{train: photos, test: photos}")
    ((images, found),) = job.data.test
    assert (images.shape, found[::7].tolist()) == ((14, 3, size, size), labels)
    assert_same(images[5], images[6])
    assert bool(job.data.classes) == (labels == [0, 1])


def test_a_table_of_images_and_what_cannot_be_read(photos, tmp_path):
    rows = [f"photos\\tench\\{index}.JPG;{index}" for index in range(5)]
    (tmp_path / "list.csv").write_text("\n".join(["File;Class", *rows]))
    data = "{train: list.csv, test: 0.4, size: 8}"
    job = job_of(tmp_path, "lenet300", data)
    assert (len(job.batch[1]), job.model.fc3.out_features) == (3, 5)
    (photos / "tench/3.JPG").write_text("<html>")
    with pytest.raises(ConfigError, match="list.csv, line 5: can't read the image .*3.JPG"):
        job_of(tmp_path, "lenet300", data)
    with pytest.raises(ConfigError, match="can't read the image .*3.JPG"):
        job_of(tmp_path, "lenet300", "{train: photos}")
    with pytest.raises(ConfigError, match="subfolder for each class"):
        job_of(tmp_path, "lenet300", "{train: photos/tench, labels: true}")


@pytest.mark.parametrize(
    ("name", "dtype"), [("a.png", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2"), ("a.pgm", "i4")]
)
def test_16_bit_grey_is_scaled_in_every_format(photos, tmp_path, name, dtype):
    Image.fromarray(np.full((4, 4), 100 * 257, dtype)).save(photos / "Goldfish" / name)
    job = job_of(tmp_path, "lenet300", "{train: photos, test: photos, size: 4}")
    ((images, _),) = job.data.test
    assert_same(images[5], torch.full((3, 4, 4), 100) / 255)


@pytest.mark.parametrize("mode", ["I", "F"])
def test_pixels_of_unknown_range_are_refused(photos, tmp_path, mode):
    Image.new(mode, (4, 4), 1).save(photos / "tench/depth.tif")
    with pytest.raises(ConfigError, match="depth.tif.*range is unknown"):
        job_of(tmp_path, "lenet300", "{train: photos}")


def scores_what_it_says(cli, tmp_path):
    result = result_in(tmp_path / "out")
    reload = ["model.checkpoint=model.safetensors", "stages=[]", "--out", "reloaded"]
    assert cli("run", "out/experiment.yaml", *reload)[0] == 0
    assert result_in(tmp_path / "reloaded")["compressed"] == result["compressed"]
    return result


def test_texts_with_named_labels(cli, tmp_path):
    save_text_model(tmp_path / "bert", "bert", id2label={0: "POSITIVE", 1: "NEGATIVE"})
    rows = [f"{'very ' * n}good\tpositive\n{'very ' * n}bad film\tnegative" for n in range(5)]
    (tmp_path / "reviews.tsv").write_text("\n".join(["text\tlabel", *rows * 20]))
    (tmp_path / "e.yaml").write_text("""
model: {hf: bert}
data: {train: reviews.tsv}
stages:
  - train: {epochs: 8}
  - auto: {macs: 50%}
""")
    assert cli("run", "e.yaml", "--out", "out")[0] == 0
    result = scores_what_it_says(cli, tmp_path)
    assert result["compressed"]["metric"] == 1
    assert result["compressed"]["macs"] <= result["dense"]["macs"] / 2


def test_plain_text_gives_the_models_own_perplexity(cli, tmp_path):
    save_text_model(tmp_path / "gpt2", "gpt2")
    (tmp_path / "book.txt").write_text("very good film very very bad film " * 200)
    (tmp_path / "e.yaml").write_text("""
model: {hf: gpt2}
data: {train: book.txt, max_length: 20}
stages:
  - prune: {pruning_algorithm: wanda, config_list: {op_types: Conv1D, pattern: 2:4}}
  - train: {epochs: 1, distill: true}
""")
    assert cli("run", "e.yaml", "--out", "out")[0] == 0
    result, job = (
        scores_what_it_says(cli, tmp_path),
        make_job(load_experiment(tmp_path / "e.yaml"), download=False),
    )
    tokens = torch.cat([batch["input_ids"] for batch in job.data.test])
    expected = job.model.cpu()(tokens, labels=tokens).loss.exp().item()
    assert result["dense"]["metric"] == pytest.approx(expected, rel=1e-4)
    assert result["compressed"]["metric"] < expected


def test_windows_that_are_longer_than_the_model_takes_are_refused(cli, tmp_path):
    save_text_model(tmp_path / "gpt2", "gpt2")
    (tmp_path / "book.txt").write_text("very good film " * 5000)
    (tmp_path / "e.yaml").write_text("model: {hf: gpt2}\ndata: {train: book.txt}\nstages: []")
    code, _, errors = cli("check", "e.yaml", "data.max_length=1100", "data.batch_size=1")
    assert code == 2
    assert "'transformer.wpe' has 1024 rows, and a batch asks for row 1099" in errors


@pytest.mark.parametrize(("label", "message"), [(3, "labels go up to 3"), (-1, "a label is -1")])
def test_labels_that_are_no_output_are_refused(cli, tmp_path, label, message):
    (tmp_path / f"labelled_{label + 1}.py").write_text(f"""
import torch
model = lambda: torch.nn.Linear(2, 3)
data = lambda: [[(torch.ones(2, 2), torch.tensor([0, {label}]))]] * 2
""")
    parts = (f"{key}: {{factory: labelled_{label + 1}:{key}}}\n" for key in ("model", "data"))
    (tmp_path / "e.yaml").write_text("".join(parts) + "stages: []")
    code, _, errors = cli("check", "e.yaml")
    assert (code, message in errors) == (2, True)


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.pt", lambda state, path: torch.save(state, path)),
        ("a.pth", lambda state, path: torch.save(prefixed(state, "module._orig_mod."), path)),
        ("a.ckpt", lambda state, path: torch.save({"epoch": 3, "state_dict": state}, path)),
        (
            "a.safetensors",
            lambda s, path: safetensors.torch.save_file(prefixed(s, "module."), path),
        ),
    ],
)
def test_checkpoints_in_their_usual_forms(tmp_path, name, write):
    source, model = mlp(), mlp()
    write(source.state_dict(), tmp_path / name)
    load_weights(model, str(tmp_path / name))
    assert_same(model.state_dict(), source.state_dict())
    with pytest.raises(ConfigError, match="for another model"):
        load_weights(model[:1], str(tmp_path / name))


def test_texts_can_be_grouped_by_length(tmp_path):
    rows = "".join(f"{'a' * (1 + i * 7 % 40)},{i % 2}\n" for i in range(400))
    (tmp_path / "texts.csv").write_text("text,label\n" + rows)
    given = Preprocessing(tokenizer=lambda texts, **_: {"sizes": sorted(map(len, texts))})
    spec = {"train": str(tmp_path / "texts.csv"), "test": 0.1, "validation": 0.1, "batch_size": 8}
    plain, grouped = (
        [batch["sizes"] for batch in load_data(spec | {"group_by_length": flag}, given).train]
        for flag in (False, True)
    )
    assert Counter(chain(*grouped)) == Counter(chain(*plain))
    assert max(sizes[-1] - sizes[0] for sizes in grouped) <= 3
    assert grouped != sorted(grouped)
