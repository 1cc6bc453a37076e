"""Images, pairs of texts and sound without labels, as calibration data."""

import json

import numpy as np
import pytest
import soundfile
import transformers
from PIL import Image

import nni_compress as nc
from nni_compress.experiment.data.audio import read_clip
from nni_compress.experiment.data.table import Row
from nni_compress.experiment.data.unlabelled import read_texts
from tests import zoo
from tests.experiment.support import result_in

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "sat", "on", "the", "mat", "là"]
PAIRS = [(WORDS[5 + i % 7], " ".join(WORDS[5 + i % 5 :])) for i in range(40)]
ONE_BLOCK = zoo.SMALL | {"num_hidden_layers": 1}


def run(cli, folder, **keys):
    experiment = {"model": {"hf": "model"}, "stages": [{"quantize": {}}]} | keys
    (folder / "e.yaml").write_text(json.dumps(experiment))
    return cli("run", "e.yaml", "--out", "out")


def assert_close_to_dense(folder):
    result = result_in(folder / "out")
    assert (result["metric"], result["higher_is_better"]) == ("error", False)
    assert result["dense"]["metric"] == 0 < result["compressed"]["metric"] < 0.3


@pytest.fixture
def _photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(30, 9, 9, 3))):
        Image.fromarray(pixels.astype("uint8")).save(tmp_path / "photos" / f"{index}.png")
    (tmp_path / "photos" / "notes.txt").write_text("From the garden.")
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=9
    )
    model = transformers.ResNetForImageClassification(config)
    model.classifier[1].bias.data[0] = 9  # or rounding would decide between equal scores
    model.save_pretrained(tmp_path / "model")
    transformers.ViTImageProcessor(size=16).save_pretrained(tmp_path / "model")


@pytest.mark.usefixtures("_photos")
@pytest.mark.parametrize("out", [["m.pte"], ["served", "--for", "onnxruntime"]])
def test_one_command_takes_a_plain_folder_of_images(out, cli):
    code, printed, _ = cli("compress", "model", "--data", "photos", "-o", *out)
    assert code == 0
    assert "the same top class" in printed
    exec(printed.partition("To run it:\n")[2], names := {})
    assert names.keys() & {"method", "session"}


@pytest.mark.usefixtures("_photos")
@pytest.mark.parametrize(
    "keys", [{"stages": [{"train": {"epochs": 1}}]}, {"metric": "accuracy"}], ids=str
)
def test_what_needs_labels_is_refused(keys, cli, tmp_path):
    code, _, message = run(cli, tmp_path, data={"train": "photos"}, **keys)
    assert code == 2
    assert "needs labels, and the data has none" in message


@pytest.mark.parametrize("kind", ["BertForSequenceClassification", "BertModel"])
def test_a_reranker_takes_pairs_and_an_embedder_texts(kind, cli, tmp_path):
    sizes = ONE_BLOCK | {"num_labels": 1, "initializer_range": 0.1}
    zoo.from_transformers(kind, sizes).save_pretrained(tmp_path / "model")
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)})
    tokenizer.save_pretrained(tmp_path / "model")
    rows = [("text",), *(pair[1:] for pair in PAIRS)]
    rows = rows if kind == "BertModel" else [("Query", "Passage"), *PAIRS]
    (tmp_path / "t.csv").write_text("\n".join(map(",".join, rows)), "utf-8")
    data = {"train": "t.csv", "test": 0.3} | ({"labels": False} if kind == "BertModel" else {})
    assert run(cli, tmp_path, data=data)[0] == 0
    assert_close_to_dense(tmp_path)


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("score\tquery\ttext", {}),
        ("\ufeffid\tSentence_1\tSentence_2", {}),
        ("n\tq\td", {"input": "q", "pair": "d"}),
    ],
)
def test_pairs_are_found_by_their_headers(header, columns, tmp_path):
    rows = (f"1\t{query}\t{text}\r\n" for query, text in PAIRS)
    (file := tmp_path / "t.tsv").write_text("".join([f"{header}\r\n", *rows]), "utf-8")
    assert read_texts(file, columns) == PAIRS


def tone(rate, seconds=0.5, pitch=440):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(int(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("name", "rate", "subtype"),
    [("a.wav", 44100, "PCM_24"), ("a.WAV", 8000, "PCM_U8"), ("a.flac", 48000, "PCM_16")],
)
def test_sound_becomes_one_channel_at_the_models_rate(name, rate, subtype, tmp_path):
    soundfile.write(tmp_path / name, np.stack([2 * tone(rate), 0 * tone(rate)], 1), rate, subtype)
    clip = read_clip(Row(str(tmp_path / name), "", "here"), 16000)
    np.testing.assert_allclose(clip[99:-99], tone(16000)[99:-99], atol=0.02)


@pytest.mark.parametrize("samples", [None, 5])
def test_a_file_without_sound_is_named(samples, tmp_path):
    (file := tmp_path / "a.wav").write_text("<html>")
    if samples:
        soundfile.write(file, np.zeros(samples), 16000)
    with pytest.raises(nc.ConfigError, match=r"can't read the sound .*a\.wav"):
        read_clip(Row(str(file), "", "here"), 16000)


def test_a_speech_model_takes_a_folder_of_sound(cli, tmp_path):
    sizes = {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    zoo.from_transformers("Wav2Vec2Model", ONE_BLOCK | sizes).save_pretrained(tmp_path / "model")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path / "model")
    for index in range(12):
        (folder := tmp_path / "clips" / f"speaker {index % 2}").mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / f"{index}.wav", tone(22050, 0.3 + index / 50, 200 + index), 22050)
    assert run(cli, tmp_path, data={"train": "clips"})[0] == 0
    assert_close_to_dense(tmp_path)


def test_a_table_of_one_column_keeps_its_quoted_lines(tmp_path):
    (file := tmp_path / "t.csv").write_text('text\n"Two\nlines, quoted"\nA\ttab\n')
    assert read_texts(file, {}) == [("Two\nlines, quoted",), ("A\ttab",)]
