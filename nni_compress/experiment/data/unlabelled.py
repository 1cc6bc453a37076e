"""Data without labels, which serves only to calibrate: images, sound, texts and pairs of texts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nni_compress.errors import ConfigError
from nni_compress.experiment.data import audio, images
from nni_compress.experiment.data.table import (
    PATH_HEADERS,
    TEXT_HEADERS,
    Row,
    Table,
    has_header,
    plain,
)

_FIRSTS = ("query", "question", "sentence1", "sentence 1", "text1", "text 1", "anchor")
_SECONDS = ("passage", "document", "answer", "sentence2", "sentence 2", "text2", "text 2")
_SECONDS += ("positive", "context", "text")  # type: ignore[assignment]
_PAIR = "{input: ..., pair: ...}"


@dataclass(frozen=True)
class Unlabelled:
    """Calling it with sample indices returns a batch, whose labels are all 0.

    Attributes:
        samples: A text, a pair of texts or the path of a file, for each sample.
        prepare: Makes the model's keyword arguments from some samples.
    """

    samples: Sequence[Any]
    prepare: Callable[[Sequence[Any]], Mapping[str, Tensor]]

    def __len__(self) -> int:
        return len(self.samples)

    def __call__(self, indices: Tensor) -> dict[str, Tensor]:
        inputs = self.prepare([self.samples[index] for index in indices.tolist()])
        return {**inputs, "labels": torch.zeros_like(indices)}


def lacks_labels(spec: Mapping[str, Any]) -> bool:
    """Tell whether `train` is sound, a folder with images but no classes, or a table of pairs."""
    path, columns = Path(spec["train"]), spec.get("columns", {})
    with suppress(ConfigError, OSError):  # reading the data will name the fault
        if path.is_dir():
            entries = images.entries_of(path)
            is_flat = not any(map(Path.is_dir, entries)) and any(map(images.is_image, entries))
            return is_flat or is_sound(path)
        if columns:
            return "pair" in columns
        return not has_header(path, TEXT_HEADERS, {}) and bool(_pairs_table(path, {}))
    return False


def is_sound(path: Path) -> bool:
    files = images.files_below(path) if path.is_dir() else []
    return sum(map(audio.is_audio, files)) > sum(map(images.is_image, files))


def list_files(
    path: Path, columns: Mapping[str, str], is_kind: Callable[[Path], bool]
) -> list[Row]:
    """Return the files of one kind anywhere below a folder, or those that a table names."""
    if not path.is_dir():
        table = Table(
            path, [_names(columns, "input", PATH_HEADERS)], "{input: ...}", is_narrow=True
        )
        index = table.column(_names(columns, "input", PATH_HEADERS))
        cells = table.rows([index])
        return [Row(str(images.locate(path.parent, row[index])), "", at) for at, row in cells]
    if not (files := list(filter(is_kind, images.files_below(path)))):
        raise ConfigError(f"{path} has no files of the kind that this model takes")
    return [Row(str(file), "", str(file.parent)) for file in files]


def read_texts(path: Path, columns: Mapping[str, str]) -> list[tuple[str, ...]]:
    """Return the pairs in a table, or if it has none, its single texts."""
    if path.is_dir():
        raise ConfigError(f"{path} is a folder, but a text model needs a CSV or TSV table")
    wanted = [_names(columns, "input", _FIRSTS), _names(columns, "pair", _SECONDS)]
    table = None if columns.keys() == {"input"} else _pairs_table(path, columns)
    if table is None:
        wanted = [_names(columns, "input", TEXT_HEADERS)]
        table = Table(path, wanted, _PAIR, is_narrow=True)
    indices = list(map(table.column, wanted))
    return [tuple(row[index] for index in indices) for _, row in table.rows(indices)]


def _names(columns: Mapping[str, str], role: str, usual: Sequence[str]) -> Sequence[str]:
    return [plain(columns[role])] if role in columns else usual


def _pairs_table(path: Path, columns: Mapping[str, str]) -> Table | None:
    try:
        return Table(
            path, [_names(columns, "input", _FIRSTS), _names(columns, "pair", _SECONDS)], _PAIR
        )
    except ConfigError:
        if "pair" in columns:
            raise
        return None


def tokenize(tokenizer: Any, max_length: int, samples: Sequence[tuple[str, ...]]) -> Any:
    sides = map(list, zip(*samples, strict=True))
    options = {"padding": True, "truncation": True, "return_tensors": "pt"}
    return tokenizer(*sides, max_length=max_length, **options)
