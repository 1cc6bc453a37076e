"""A run resumes only with the data that it began with, and from a checkpoint that is intact."""

import random
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from nni_compress import ConfigError
from nni_compress.experiment.checkpoint import Checkpoints
from nni_compress.experiment.data.fingerprint import changed_splits, data_fingerprint
from nni_compress.experiment.data.loading import Preprocessing, load_data
from nni_compress.experiment.data.splits import Batches, Data
from nni_compress.experiment.models.weights import load_weights
from nni_compress.experiment.spec import check_spec
from nni_compress.support.files import read_tensors
from tests.experiment.support import result_in
from tests.support import assert_same, mlp

EXPERIMENT = """
model: {name: lenet300}
data: {train: photos, size: 4, batch_size: 8}
stages:
  - prune: {config_list: [{op_names: [fc1], sparsity: 0.5}], train: {epochs: 2}}
"""
RESUME = ["run", "e.yaml", "--out", "out", "--resume"]


def paint(path, shade):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (4, 4), shade).save(path)


@pytest.fixture
def stopped(cli, monkeypatch):
    """The folder `out` holds a run that stopped after its first checkpoint."""
    for index in range(20):
        paint(f"photos/{'cat' if index < 10 else 'dog'}/{index}.bmp", 10 * index)
    Path("e.yaml").write_text(EXPERIMENT)
    save = Checkpoints.save

    def save_and_stop(*args):
        save(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", save_and_stop)
        assert cli(*RESUME)[0] == 1


CHANGES = {
    "renumbered": lambda: Path("photos/cat").rename("photos/kitten"),
    "relabelled": lambda: Path("photos/cat/9.bmp").rename("photos/dog/0.bmp"),
    "added": lambda: paint("photos/dog/new.bmp", 7),
    "removed": lambda: Path("photos/cat/3.bmp").unlink(),
    "repainted": lambda: paint("photos/cat/3.bmp", 255),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_images_are_refused_and_the_run_is_kept(cli, stopped, change):
    shutil.copytree("photos", "kept")
    CHANGES[change]()
    code, _, errors = cli(*RESUME)
    assert (code, "the data has changed" in errors) == (2, True)
    Path("photos").rename("other")
    assert "another experiment" in cli(*RESUME, "data.train=other")[2]
    Path("kept").rename("photos")
    assert "Resuming in stage 0" in cli(*RESUME)[1]


def test_a_change_at_the_end_of_a_large_image_is_seen(tmp_path):
    def fingerprint(shade):
        image = Image.new("L", (256, 256))
        image.putpixel((0, 0), shade)  # a bitmap stores its first row last
        for index in range(8):
            (tmp_path / str(index % 2)).mkdir(exist_ok=True)
            image.save(tmp_path / str(index % 2) / f"{index}.bmp")
        data = {"train": str(tmp_path), "test": str(tmp_path), "size": 4}
        spec = check_spec({"model": "lenet300", "data": data, "stages": []}, tmp_path)
        return data_fingerprint(load_data(spec["data"]))

    assert changed_splits(fingerprint(1), fingerprint(1)) == []
    assert "train" in changed_splits(fingerprint(1), fingerprint(2))


def test_data_that_only_moved_resumes_to_the_same_end(cli, stopped):
    assert cli("run", "e.yaml", "--out", "whole")[0] == 0
    Path("photos").rename("moved")
    Path("moved/.DS_Store").touch()
    assert "Resuming in stage 0" in cli(*RESUME, "data.train=moved")[1]
    assert result_in(Path("out")) == result_in(Path("whole"))
    assert "moved" in Path("out/experiment.yaml").read_text()


@pytest.mark.parametrize("name", ["t.csv", "t.txt"])
def test_one_changed_word_or_label_in_a_text_is_seen(tmp_path, name):
    def tokenizer(text, **_):
        return {"input_ids": list(text.encode()), "special_tokens_mask": [0] * len(text)}

    def fingerprint(row):
        rows = ["text,label", *["good,1", "bad,0"] * 200]
        (tmp_path / name).write_text("\n".join([*rows[:77], row, *rows[77:]]))
        spec = {"train": str(tmp_path / name), "test": 0.1, "validation": 0.1, "batch_size": 4}
        return data_fingerprint(load_data(spec, Preprocessing(tokenizer=tokenizer)))

    assert fingerprint("fine,1") == fingerprint("fine,1")
    assert fingerprint("fine,0") != fingerprint("fine,1") != fingerprint("fair,1")


class Augmented(TensorDataset):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + self.noise(), label


FORMS = {
    "dataset": lambda data: Batches(data.__getitem__, torch.arange(len(data)), 4, shuffle=True),
    "loader": lambda data: DataLoader(data, 4, shuffle=True),
}
NOISES = {
    "none": lambda: 0,
    "global": lambda: torch.rand(()) + random.random() + np.random.rand(),  # noqa: NPY002
    "unseeded": lambda: np.random.default_rng().random(),
}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("form", FORMS)
def test_a_factorys_data_is_told_apart_under_augmentation(form, noise):
    def fingerprint(count=200, shift=0, classes=2):
        data = Augmented(torch.arange(count) + 0.5 + shift, torch.arange(count) % classes)
        data.noise, before = NOISES[noise], (torch.get_rng_state().tolist(), random.getstate())
        found = data_fingerprint(Data(FORMS[form](data), None, []))
        assert (torch.get_rng_state().tolist(), random.getstate()) == before
        return found

    first = fingerprint()
    NOISES["global"]()
    assert fingerprint(count=199) != first == fingerprint() != fingerprint(classes=3)
    assert (fingerprint(shift=1) == first) == (noise == "unseeded")


@pytest.mark.parametrize("name", ["state.pt", "dense.pt"])
def test_a_damaged_checkpoint_is_refused(cli, stopped, name):
    data = bytearray((path := Path("out/checkpoint", name)).read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    code, _, errors = cli(*RESUME)
    assert (code, f"{name}': it is damaged" in errors) == (2, True)


def test_no_damaged_byte_gives_other_values(tmp_path):
    expected = {"weight": torch.arange(1.0, 9.0), "epoch": 3}
    torch.save(expected, path := tmp_path / "state.pt")
    good = path.read_bytes()
    for place, byte in enumerate(good):
        path.write_bytes(good[:place] + bytes([byte ^ 0x10]) + good[place + 1 :])
        with suppress(ConfigError):
            assert_same(read_tensors(path), expected)


def test_damaged_weights_are_refused_as_a_models_checkpoint(tmp_path):
    torch.save(state := mlp().state_dict(), path := tmp_path / "model.pt")
    weight = next(iter(state.values())).numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, bytes(len(weight))))
    with pytest.raises(ConfigError, match="it is damaged"):
        load_weights(mlp(), str(path))
