"""Read MNIST and Fashion-MNIST from a folder of idx files, downloading any that are missing."""

from __future__ import annotations

import gzip
import hashlib
import http.client
import math
import struct
import urllib.request
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from nni_compress.errors import ConfigError
from nni_compress.support.files import atomic_write

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
# The most bytes that a download may have, compressed or not. The largest real file has 47 MB.
_LARGEST = 1 << 26


@dataclass(frozen=True)
class Origin:
    """A data set's base URL, and the SHA-256 of each of its `FILES` after decompression."""

    url: str
    checksums: tuple[str, ...]


ORIGINS = {
    "mnist": Origin(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        (
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ),
    ),
    "fashion_mnist": Origin(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        (
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
    ),
}


def find(root: Path, name: str) -> Path | None:
    """Return the path of the file `name` in `root`, or None if it is missing.

    The file may be gzipped, and may have the common spelling `.idx` in place of `-idx`.
    """
    dotted = name.replace("-idx", ".idx")
    paths = (root / f"{stem}{suffix}" for stem in (name, dotted) for suffix in (".gz", ""))
    return next((path for path in paths if path.is_file()), None)


def load(root: Path, origin: Origin) -> list[tuple[Tensor, Tensor]]:
    """Return the training and the test set, each as `uint8` images and their labels."""
    arrays = []
    for name, checksum in zip(FILES, origin.checksums, strict=True):
        path = find(root, name) or _download(origin.url + f"{name}.gz", root, checksum)
        arrays.append(read_idx(path))
    splits = list(zip(arrays[::2], arrays[1::2], strict=True))
    for images, labels in splits:
        if images.ndim != 3 or labels.shape != images.shape[:1]:
            raise ConfigError(
                f"{str(root)!r} has images of {list(images.shape)} with labels of "
                f"{list(labels.shape)}, which don't belong together"
            )
    return [(images[:, None], labels.long()) for images, labels in splits]


def read_idx(path: Path) -> Tensor:
    """Read an idx file of unsigned bytes, which may be gzipped.

    The format is a four-byte magic number that ends with the number of dimensions, then the size of
    each as a big-endian 32-bit integer, and then the data.
    """
    try:
        content = path.read_bytes()
        # Detect gzip by the content, since a browser may decompress a file and keep its `.gz`.
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        shape = struct.unpack_from(f">{content[3]}I", content, 4)
        data = bytearray(content[4 + 4 * len(shape) :])
        if content[:3] == b"\0\0\x08" and data and len(data) == math.prod(shape):
            return torch.frombuffer(data, dtype=torch.uint8).view(shape)
    except (OSError, EOFError, IndexError, struct.error, zlib.error):
        pass
    raise ConfigError(f"{str(path)!r} is damaged, or no idx file; delete it to download it again")


def _download(url: str, root: Path, checksum: str) -> Path:
    """Download a gzipped file into `root` if its checksum is right, and return its path."""
    target = root / url.rpartition("/")[2]
    remedy = f"put the four idx files in {str(root)!r}, or set data.root to a folder that has them"
    print(f"downloading {url}", flush=True)
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            packed = response.read(_LARGEST)
        content = zlib.decompressobj(wbits=31).decompress(packed, _LARGEST)
    except (OSError, http.client.HTTPException, zlib.error) as error:
        raise ConfigError(f"can't download {url}: {error}; {remedy}") from None
    if hashlib.sha256(content).hexdigest() != checksum:
        raise ConfigError(f"{url} has the wrong checksum, and wasn't kept; {remedy}")
    with atomic_write(target) as temporary:
        temporary.write_bytes(packed)
    return target
