"""Hashes that tell whether a run's data has changed. They don't depend on where its files are."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from nni_compress.execution.modes import keeping_random_state
from nni_compress.experiment.data.builtin import Images
from nni_compress.experiment.data.images import ImageFiles
from nni_compress.experiment.data.numbers import Numbers
from nni_compress.experiment.data.splits import Batches, Data
from nni_compress.experiment.data.table import Row
from nni_compress.experiment.data.texts import Texts, Windows
from nni_compress.experiment.data.unlabelled import Unlabelled
from nni_compress.support.files import file_digest
from nni_compress.support.hashing import bytes_of, sha256

_HEAD = 1 << 14  # bytes of each image file, which is all that the hashes of earlier runs cover
_PROBES = 64  # how many samples of each of a factory's splits are read


def data_fingerprint(data: Data) -> dict[str, str]:
    """Return a hash of the samples and labels of each split, and one of its whole image files."""
    if data.own_text is not None:  # it is kept with the checkpoint
        return {}
    splits = {"train": data.train, "validation": data.validation, "test": data.test}
    hashes = {name: _hash(_contents(split)) for name, split in splits.items()}
    for name, split in splits.items():
        if isinstance(split, Batches) and isinstance(split.fetch, ImageFiles):
            paths = [split.fetch.rows[index].input for index in split.indices.tolist()]
            hashes[f"{name} images"] = _hash(map(file_digest, paths))
    return hashes


def changed_splits(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Return the names of the splits that differ, as far as the earlier hashes can tell."""
    return [name.split()[0] for name in now if before.get(name, now[name]) != now[name]]


def files_fingerprint(path: Path) -> str:
    """Return a hash of a file, or of the files in a folder that aren't hidden."""
    digest = hashlib.sha256()
    for file in sorted(path.glob("[!.]*")) if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb") as opened:
                while chunk := opened.read(1 << 20):
                    digest.update(chunk)
    return digest.hexdigest()


def _contents(split: Any) -> Iterable[Any]:
    """Return the values that stand for a split."""
    if not isinstance(split, Batches):
        samples = split.dataset if isinstance(split, DataLoader) else split
        is_stream = isinstance(samples, IterableDataset) or not hasattr(samples, "__getitem__")
        if is_stream or not hasattr(samples, "__len__"):
            return []  # reading a stream could move it on
        return _probe(samples.__getitem__, range(len(samples)))
    source, indices = split.fetch, split.indices.tolist()
    if isinstance(source, ImageFiles):
        return ((_file_head(source.rows[i].input), int(source.labels[i])) for i in indices)
    if isinstance(source, Texts):
        return ((source.rows[i].input, int(source.labels[i])) for i in indices)
    if isinstance(source, Unlabelled):
        samples = (source.samples[i] for i in indices)
        return (file_digest(each.input) if isinstance(each, Row) else each for each in samples)
    if isinstance(source, Images):  # read past the augmentation
        return ((source.images[part], source.labels[part]) for part in split.indices.split(1024))
    if isinstance(source, Windows | Numbers):
        return map(source, split.indices.split(1024))
    return _probe(lambda index: source(torch.tensor([index])), indices)


def _file_head(path: str) -> tuple[int, bytes]:
    with Path(path).open("rb") as file:
        return Path(path).stat().st_size, file.read(_HEAD)


def _probe(read: Any, indices: Sequence[int]) -> list[Any]:
    """Return the number of a user's samples, and hashes of a few that are evenly spaced.

    They are read twice from the same seed. A part of the samples, such as the images, is left out
    if it then differs, as it does under an augmentation that has a random generator of its own.
    """
    chosen = indices[:: max(1, -(-len(indices) // _PROBES))]
    readings = []
    for _ in range(2):
        with _seeded():
            samples = [[_hash([leaf]) for leaf in _leaves(read(index))] for index in chosen]
        readings.append(list(zip(*samples, strict=False)))
    return [len(indices), [a for a, b in zip(*readings, strict=False) if a == b]]


@contextmanager
def _seeded() -> Iterator[None]:
    """Give the global random generators a fixed seed in the block, and restore them after it."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with keeping_random_state():
            torch.default_generator.manual_seed(0)
            random.seed(0)
            np.random.seed(0)  # noqa: NPY002
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value


def _hash(values: Iterable[Any]) -> str:
    """Hash nested arrays, numbers and texts. Other objects have no stable form, and don't count."""
    leaves = (_as_bytes(leaf) for value in values for leaf in _leaves(value))
    return sha256(b"%d:%b" % (len(leaf), leaf) for leaf in leaves if isinstance(leaf, bytes))


def _as_bytes(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return bytes(bytes_of(leaf))
    if isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject:
        return leaf.tobytes()
    return ascii(leaf).encode() if isinstance(leaf, str | int | float) else leaf
