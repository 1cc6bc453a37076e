"""Load the training, validation and test splits that a `data:` section describes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from nni_compress.calibration.own_text import LENGTH
from nni_compress.errors import ConfigError
from nni_compress.experiment.data import audio, builtin, images, texts, unlabelled
from nni_compress.experiment.data.labels import Labels
from nni_compress.experiment.data.numbers import Numbers, read_numbers
from nni_compress.experiment.data.records import SUFFIXES
from nni_compress.experiment.data.splits import Batches, Data, hold_out
from nni_compress.experiment.data.table import PATH_HEADERS, TEXT_HEADERS, has_header, read_table
from nni_compress.experiment.reading import user_code

SPLITS = ("train", "validation", "test")
NUMBER_COLUMNS = frozenset({"features", "ignore", "target"})  # keys only for tables of numbers
_SPARE = 2  # times the windows that the limits allow are read, since some shares are held out
Section = Mapping[str, Any]


@dataclass(frozen=True)
class Preprocessing:
    """The input preprocessing and the class names that come with a pretrained model.

    Attributes:
        transform: For an image model, turns a PIL image into an input tensor.
        tokenizer: For a text model, its Hugging Face tokenizer.
        classes: For each of the model's outputs, the names of its class, if it has any.
        processor: For an `hf` model, the tokenizer or image processor that is exported with it.
        context: The most tokens that a language model takes.
        listener: For a speech model, what makes its inputs.
    """

    transform: Callable[[Any], Tensor] | None = None
    tokenizer: Any = None
    classes: Sequence[Sequence[str]] = ()
    processor: Any = None
    context: int | None = None
    listener: audio.Listener | None = None


def is_plain_text(spec: Section) -> bool:
    """Return whether the training data is text without labels, which is for a language model."""
    return "own_text" in spec or str(spec.get("train", "")).lower().endswith((".txt", *SUFFIXES))


def has_labels(spec: Section) -> bool:
    """A language model's text has them, as each token is the label of the one before."""
    return is_plain_text(spec) or spec.get("labels", True)


def load_data(spec: Section, given: Preprocessing | None = None, *, download: bool = True) -> Data:
    """Load the splits that the `data:` section `spec` describes.

    Args:
        given: The preprocessing of a pretrained model. It applies only to data from files.
        download: Whether to download a built-in data set that isn't on disk. If not, blank images
            take its place, which is enough to check an experiment.
    """
    if "factory" in spec:
        return _divide(_from_factory(spec), spec)
    if is_plain_text(spec) and (given is None or given.tokenizer is None):
        raise ConfigError("plain text needs a tokenizer; use a language model from `hf:`")
    if "train" in spec:
        return _from_files(spec, given or Preprocessing())
    if "own_text" in spec:
        assert given is not None
        ids = torch.arange(spec["own_text"] * _length(spec, given)).view(spec["own_text"], -1)
        ids %= given.tokenizer.vocab_size
        return replace(_divide({"train": texts.Windows(ids)}, spec), own_text=ids)
    is_blank = not download and builtin.is_missing(spec)
    train, test = builtin.load(spec, is_blank=is_blank)
    data = _divide({"train": train, "test": test}, spec)
    assert isinstance(data.train, Batches)
    shifted = replace(data.train, fetch=replace(train, shift=spec["shift"]))
    return replace(data, train=shifted, class_count=10, is_blank=is_blank)


def _divide(sources: Mapping[str, Any], spec: Section) -> Data:
    """Make the splits from `sources`, holding out missing ones from `train`, and apply `limit`.

    Each value in `sources` is either a function from sample indices to a batch, which also has a
    length, or an iterable of finished batches. The latter is used as it is: nothing is held out
    from it, and no limit applies to it.
    """
    splits = {
        name: Batches(source, torch.arange(len(source)), spec["batch_size"], name == "train")
        if callable(source)
        else source
        for name, source in sources.items()
    }
    for name in ("test", "validation"):
        if name not in splits and isinstance(train := splits["train"], Batches):
            kept, held = hold_out(train.indices, spec[name])
            splits["train"] = replace(train, indices=kept)
            if len(held):
                splits[name] = replace(train, indices=held, shuffle=False)
    if "test" not in splits:
        raise ConfigError(
            "that leaves no samples to test on; add data, raise 'test', or make it a path",
            path=("test",),
        )
    for name, limit in spec.get("limit", {}).items():
        if isinstance(split := splits.get(name), Batches):
            splits[name] = split.limited(limit)
    if spec.get("group_by_length"):
        if not isinstance(source := sources["train"], texts.Texts):
            raise ConfigError(
                "'group_by_length' is for a table of texts", path=("group_by_length",)
            )
        lengths = torch.tensor([len(row.input) for row in source.rows])
        splits["train"] = replace(splits["train"], lengths=lengths)
    return Data(splits["train"], splits.get("validation"), splits["test"])


def _from_files(spec: Section, given: Preprocessing) -> Data:
    """Load the data that `train` names by path: plain text, images, texts or numbers."""
    paths = {name: Path(spec[name]) for name in SPLITS if isinstance(spec[name], str)}
    for name, path in paths.items():
        if not path.exists():
            raise ConfigError(
                f"{name!r} is {str(path)!r}, and there is no such file or folder", path=(name,)
            )
    if is_plain_text(spec):
        limits, key = spec.get("limit", {}), spec.get("columns", {}).get("input")
        enough = _SPARE * sum(limits.get(name, math.inf) for name in SPLITS)
        options = given.tokenizer, _length(spec, given), key, enough
        return _divide({n: texts.read_windows(p, *options) for n, p in paths.items()}, spec)

    if "size" in spec and (given.transform or given.tokenizer):
        raise ConfigError(
            "'size' is for a model without preprocessing, and this has its own", path=("size",)
        )
    columns = spec.get("columns", {})
    if not has_labels(spec):
        return _divide({n: _unlabelled(path, spec, given) for n, path in paths.items()}, spec)
    if _holds_numbers(spec, given):
        return _from_numbers(paths, spec)
    if given.tokenizer is None:
        rows = {name: images.list_images(path, columns) for name, path in paths.items()}
    else:
        rows = {name: read_table(path, TEXT_HEADERS, columns) for name, path in paths.items()}
    labels = Labels(rows["train"], spec.get("classes"), given.classes)
    indices = {name: torch.tensor(labels.indices(own)) for name, own in rows.items()}
    sources: dict[str, Any] = {}
    for name in rows:
        if given.tokenizer is None:
            transform = given.transform or images.plain_transform(spec.get("size", 224))
            sources[name] = images.ImageFiles(rows[name], indices[name], transform)
        else:
            length = spec.get("max_length", 128)
            sources[name] = texts.Texts(rows[name], indices[name], given.tokenizer, length)
    count = 1 + max(int(each.max()) for each in indices.values())
    return replace(_divide(sources, spec), class_count=count, classes=labels.numbered)


def _unlabelled(path: Path, spec: Section, given: Preprocessing) -> Any:
    columns = spec.get("columns", {})
    if given.listener is not None:
        rows = unlabelled.list_files(path, columns, audio.is_audio)
        for row in rows:  # so that a damaged file is found before the work
            audio.read_clip(row, given.listener.rate)
        return unlabelled.Unlabelled(rows, given.listener)
    if given.tokenizer is not None:
        prepare = partial(unlabelled.tokenize, given.tokenizer, spec.get("max_length", 128))
        return unlabelled.Unlabelled(unlabelled.read_texts(path, columns), prepare)
    rows = images.checked(unlabelled.list_files(path, columns, images.is_image))
    transform = given.transform or images.plain_transform(spec.get("size", 224))
    return images.ImageFiles(rows, torch.zeros(len(rows), dtype=torch.long), transform)


def _length(spec: Section, given: Preprocessing) -> int:
    return int(spec.get("max_length", min(LENGTH, given.context or LENGTH)))


def _holds_numbers(spec: Section, given: Preprocessing) -> bool:
    """Return whether the training data is a table of numbers, and not images or texts."""
    columns, path = spec.get("columns", {}), Path(spec["train"])
    has_other_inputs = (
        given.transform or given.tokenizer or "input" in columns or "size" in spec or path.is_dir()
    )
    if keys := NUMBER_COLUMNS & columns.keys():
        if has_other_inputs:
            raise ConfigError(
                f"columns: {min(keys)!r} is for a table of numbers, but the inputs here are "
                "images or texts; remove it",
                path=("columns", min(keys)),
            )
        return True
    return not has_other_inputs and not has_header(path, PATH_HEADERS, columns)


def _from_numbers(paths: Mapping[str, Path], spec: Section) -> Data:
    """Load tables of numbers. The training table's features are found in the others by name."""
    columns = spec.get("columns", {})
    train = read_numbers(paths["train"], columns)
    tables = {
        name: train if name == "train" else read_numbers(path, columns | {"features": train.names})
        for name, path in paths.items()
    }
    labels, sources = Labels(train.labels, spec.get("classes"), ()), {}
    for name, table in tables.items():
        own = torch.tensor(labels.indices(table.labels)) if table.targets is None else table.targets
        sources[name] = Numbers(table.features, own)
    count = 1  # a built-in model for regression has one output
    if train.targets is None:
        count += max(int(source.labels.max()) for source in sources.values())
    data = _divide(sources, spec)
    return replace(data, class_count=count, classes=labels.numbered, features=train.names)


@dataclass(frozen=True)
class _Collated:
    """A map-style `Dataset`, wrapped so that calling it with sample indices returns a batch."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __call__(self, indices: Tensor) -> Any:
        return default_collate([self.dataset[index] for index in indices.tolist()])


def _from_factory(spec: Section) -> dict[str, Any]:
    """Call the user's data factory, and return its splits by name, in the form `_divide` takes."""
    factory = user_code.import_attribute(spec["factory"])
    made = user_code.call(factory, "the factory", arguments=spec.get("args", {}))
    if not isinstance(made, tuple | list) or len(made) not in (2, 3):
        raise ConfigError(
            f"the factory returned a {type(made).__name__}, but must return (train, test) or "
            "(train, validation, test), each a Dataset or a DataLoader"
        )

    def source(split: Any) -> Any:
        if isinstance(split, Dataset):
            is_indexable = isinstance(split, Sized) and not isinstance(split, IterableDataset)
            return _Collated(split) if is_indexable else DataLoader(split, spec["batch_size"])
        if isinstance(split, Iterable) and not isinstance(split, Iterator | Tensor):
            return split
        raise ConfigError(
            f"the factory returned a {type(split).__name__} as one of the splits; each must be a "
            "Dataset, a DataLoader or a list of batches, which can be read more than once"
        )

    splits = {"train": made[0], "test": made[-1]}
    if len(made) == 3 and made[1] is not None:
        splits["validation"] = made[1]
    return {name: source(split) for name, split in splits.items()}
