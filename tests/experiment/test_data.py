import functools
import gzip
import hashlib
import struct
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch

from nni_compress import ConfigError
from nni_compress.experiment.data import mnist
from nni_compress.experiment.data.builtin import Images
from nni_compress.experiment.data.loading import load_data
from nni_compress.experiment.data.splits import Batches


def idx(tensor):
    header = struct.pack(f">I{tensor.ndim}I", 0x800 + tensor.ndim, *tensor.shape)
    return header + tensor.byte().numpy().tobytes()


CONTENTS = [idx(torch.full((20, 28, 28), 255)), idx(torch.arange(20) % 10)] * 2


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The folder that a server on loopback offers in place of MNIST's."""
    folder = tmp_path / "server"
    folder.mkdir()
    for name, content in zip(mnist.FILES, CONTENTS, strict=True):
        (folder / f"{name}.gz").write_bytes(gzip.compress(content))
    server = HTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)
    )
    checksums = tuple(hashlib.sha256(content).hexdigest() for content in CONTENTS)
    origin = mnist.Origin(f"http://127.0.0.1:{server.server_port}/", checksums)
    monkeypatch.setitem(mnist.ORIGINS, "mnist", origin)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield folder
    server.shutdown()
    server.server_close()


def load(root, **arguments):
    spec = {"name": "mnist", "root": str(root), "batch_size": 50, "validation": 0.25, "shift": 0}
    return load_data(spec, **arguments)


def test_files_are_downloaded_once(served, tmp_path):
    load(tmp_path / "data", download=False)
    assert not (tmp_path / "data").exists()
    load(tmp_path / "data")
    for file in served.iterdir():
        file.unlink()
    data = load(tmp_path / "data")
    assert [len(next(iter(split))[1]) for split in (data.train, data.validation)] == [15, 5]
    images, labels = next(iter(data.test))
    assert (images.shape, images.min(), labels[:3].tolist()) == ((20, 1, 28, 28), 1, [0, 1, 2])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.write_bytes(gzip.compress(CONTENTS[1])), "wrong checksum"),
        (lambda file: file.write_text("<html>"), "can't download"),
        (lambda file: file.unlink(), "404.*set data.root"),
    ],
)
def test_a_bad_download_is_not_kept(served, tmp_path, spoil, message):
    spoil(served / f"{mnist.FILES[0]}.gz")
    with pytest.raises(ConfigError, match=message):
        load(tmp_path / "data")
    assert list(tmp_path.glob("data/*")) == []


@pytest.mark.usefixtures("served")
def test_local_files_may_be_unpacked_but_not_damaged(tmp_path):
    for name, content in zip(mnist.FILES, CONTENTS, strict=True):
        (last := tmp_path / name.replace("-idx", ".idx")).write_bytes(content)
    assert len(load(tmp_path).test) == 1
    last.write_bytes(CONTENTS[-1][:-1])
    with pytest.raises(ConfigError, match=f"{last.name}' is damaged"):
        load(tmp_path)


def test_a_shift_moves_each_image_by_itself():
    images = torch.zeros(200, 1, 5, 5)
    images[:, :, 2, 2] = 1
    shifted, _ = Images(images, torch.zeros(200), shift=1)(torch.arange(200))
    assert set(map(tuple, shifted.nonzero()[:, 2:].tolist())) == {
        (row, column) for row in (1, 2, 3) for column in (1, 2, 3)
    }


@pytest.mark.parametrize(("shuffle", "sizes"), [(True, [4, 4]), (False, [4, 4, 1])])
def test_only_training_drops_a_last_batch_of_one(shuffle, sizes):
    batches = Batches(Images(torch.zeros(9, 1, 2, 2), torch.zeros(9)), torch.arange(9), 4, shuffle)
    assert ([len(labels) for _, labels in batches], len(batches)) == (sizes, len(sizes))
