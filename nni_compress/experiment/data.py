"""An experiment's data: a built-in set of small images, or the user's own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from nni_compress.batches import map_tensors
from nni_compress.errors import ConfigError
from nni_compress.experiment import mnist, user_code
from nni_compress.extras import require
from nni_compress.training.task import split_batch

DATASETS = ("digits", *mnist.ORIGINS)


@dataclass(frozen=True)
class Data:
    """Labelled batches that can be read again and again."""

    train: Iterable[Any]
    validation: Iterable[Any] | None
    test: Iterable[Any]
    known_classes: int | None = None

    def first_batch(self) -> Any:
        """A training batch, drawn without moving the random state."""
        with torch.random.fork_rng(devices=[]):
            for batch in self.train:
                return batch
        raise ConfigError("the training data has no samples")

    def example(self) -> Any:
        """The inputs of two samples, as a `dummy_input`."""
        return map_tensors(lambda tensor: tensor[:2], split_batch(self.first_batch())[0])

    def classes(self) -> int:
        with torch.random.fork_rng(devices=[]):
            return self.known_classes or 1 + max(int(split_batch(b)[1].max()) for b in self.train)

    def steps_per_epoch(self) -> int | None:
        try:
            return len(self.train)  # type: ignore[arg-type]
        except TypeError:
            return None


@dataclass(frozen=True)
class ImageBatches:
    """Batches from images that are all in memory, which is much faster than a `DataLoader`.

    Attributes:
        shift: Move each image by up to this many pixels each way, at random.
    """

    images: Tensor
    labels: Tensor
    batch_size: int
    shuffle: bool = False
    shift: int = 0

    def __len__(self) -> int:
        is_dropped = self.shuffle and _ends_with_one(len(self.images), self.batch_size)
        return -(-len(self.images) // self.batch_size) - is_dropped

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        order = (torch.randperm if self.shuffle else torch.arange)(len(self.images))
        for indices in order.split(self.batch_size)[: len(self)]:
            yield self._shifted(self.images[indices]), self.labels[indices]

    def _shifted(self, images: Tensor) -> Tensor:
        if not self.shift:
            return images
        count, _, height, width = images.shape
        windows = F.pad(images, [self.shift] * 4).unfold(2, height, 1).unfold(3, width, 1)
        rows, columns = torch.randint(2 * self.shift + 1, (2, count))
        return windows[torch.arange(count), :, rows, columns]


def _ends_with_one(samples: int, batch_size: int) -> bool:
    """Whether the last batch would be a single sample, on which a BatchNorm can't train."""
    return samples > batch_size and samples % batch_size == 1


def load_data(spec: Mapping[str, Any], *, download: bool = True) -> Data:
    """Load the data of a `data:` section.

    Args:
        download: False puts blank images in the place of files that aren't there yet, which is
            enough to check an experiment.
    """
    if "factory" in spec:
        return _from_factory(spec)
    if spec["name"] == "digits":
        train, test = _digits()
    elif download or all(mnist.find(Path(spec["root"]), name) for name in mnist.FILES):
        splits = mnist.load(Path(spec["root"]), mnist.ORIGINS[spec["name"]])
        train, test = ((images / 255, labels) for images, labels in splits)
    else:
        train = test = torch.zeros(1000, 1, 28, 28), torch.zeros(1000, dtype=torch.long)

    (images, labels), size = train, spec["batch_size"]
    kept, held = _split(len(images), spec["validation"])
    return Data(
        ImageBatches(images[kept], labels[kept], size, shuffle=True, shift=spec["shift"]),
        ImageBatches(images[held], labels[held], size) if held else None,
        ImageBatches(*test, size),
        known_classes=10,
    )


def _split(count: int, share: float) -> tuple[list[int], list[int]]:
    """Indices to keep and to hold out: the same ones whatever the experiment's seed."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0)).tolist()
    held = int(count * share)
    return order[held:], order[:held]


def _digits() -> list[tuple[Tensor, Tensor]]:
    datasets = require("sklearn.datasets", extra="demo", purpose="the digits data set")
    digits = datasets.load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target, dtype=torch.long)
    return [(images[part], labels[part]) for part in _split(len(images), 0.2)]


def _from_factory(spec: Mapping[str, Any]) -> Data:
    factory = user_code.import_attribute(spec["factory"])
    made = user_code.call(factory, "the factory", arguments=spec.get("args", {}))
    if not isinstance(made, tuple | list) or len(made) not in (2, 3):
        raise ConfigError(
            f"the factory returned a {type(made).__name__}, but must return (train, test) or "
            "(train, validation, test), each a Dataset or a DataLoader"
        )
    train, validation, test = made[0], made[1] if len(made) == 3 else None, made[-1]
    if validation is None and _is_indexable(train):
        kept, held = _split(len(train), spec["validation"])
        train, validation = Subset(train, kept), Subset(train, held) if held else None

    def batches(split: Any, shuffle: bool = False) -> Iterable[Any]:
        if isinstance(split, Dataset):
            size, shuffle = spec["batch_size"], shuffle and _is_indexable(split)
            is_dropped = shuffle and _ends_with_one(len(split), size)  # type: ignore[arg-type]
            return DataLoader(split, size, shuffle=shuffle, drop_last=is_dropped)
        if isinstance(split, Iterable) and not isinstance(split, Iterator | Tensor):
            return split
        raise ConfigError(
            f"the factory returned a {type(split).__name__} as one of the splits; each must be a "
            "Dataset, a DataLoader or a list of batches, which can be read more than once"
        )

    return Data(
        batches(train, shuffle=True),
        None if validation is None else batches(validation),
        batches(test),
    )


def _is_indexable(data: Any) -> bool:
    is_dataset = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    return is_dataset and isinstance(data, Sized)
