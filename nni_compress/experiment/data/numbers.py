"""Tables of numbers, for tabular models: which columns are features, and what their cells mean."""

from __future__ import annotations

import re
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nni_compress.errors import ConfigError
from nni_compress.experiment.data.table import LABEL_HEADERS, Row, Table, plain
from nni_compress.experiment.data.totals import check_sums, words_for_totals

_NUMBER = re.compile(r"[+-]?(?=[.,]?\d)\d*([.,]?)\d*(?:[eE][+-]?\d+)?", re.ASCII)
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_UNNAMED = re.compile(r"(unnamed: \d+(\.\d+)?)?")  # how pandas writes its index, or reads it back
_ROW_NUMBERS = ("id", "index", "level 0", "#")
_LARGEST = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Numbers:
    """Rows of features. Calling it with sample indices returns `(features, labels)`."""

    features: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.features)

    def __call__(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        return self.features[indices], self.labels[indices]


@dataclass(frozen=True)
class NumberTable:
    """What a table of numbers holds.

    Attributes:
        names: The headers of the features, in the order of the columns of `features`.
        labels: A row with each sample's class. It is empty if there are `targets`.
        targets: For regression, the values to predict, as `[samples, 1]`.
    """

    names: Sequence[str]
    features: Tensor
    labels: Sequence[Row]
    targets: Tensor | None


def read_numbers(path: Path, columns: Mapping[str, Any]) -> NumberTable:
    """Read the features, and the labels or targets, of a table.

    Args:
        columns: The value of `data.columns`.
    """
    given = columns.get("target", columns.get("label"))
    wanted = LABEL_HEADERS if given is None else [plain(given)]
    table = Table(path, [wanted], "{label: ...}")
    label = table.column(wanted)
    features = _features(table, label, columns)
    is_regression = "target" in columns
    numeric = [*features, label] if is_regression else features

    cells, labels, places, named = _Cells(table), [], list[str](), list[int]()
    for place, row in table.rows([*features, label]):
        cells.add(place, row, numeric)
        if words_for_totals(row):
            named.append(len(places))
        places.append(place)
        if not is_regression:
            labels.append(Row("", row[label], f"{place}, column {table.names[label]!r}"))
    values = cells.values().view(-1, len(numeric))
    check_sums(values, places, named)
    names = [table.names[index] for index in features]
    return NumberTable(
        names, values[:, : len(names)], labels, values[:, -1:] if is_regression else None
    )


def _features(table: Table, label: int, columns: Mapping[str, Any]) -> list[int]:
    """Return the indices of the columns that are the model's inputs."""
    if "features" in columns:
        features = [table.column([name]) for name in columns["features"]]
        if label in features:
            raise ConfigError(
                f"{table.place}: {table.names[label]!r} is what the model predicts; take it out "
                "of data.columns.features"
            )
        return features
    left_out = {label, *(table.column([name]) for name in columns.get("ignore", ()))}
    features = []
    for index, name in enumerate(table.header):
        if index in left_out or (not features and _UNNAMED.fullmatch(name)):
            continue
        if not name:
            raise ConfigError(f"{table.place}: column {index + 1} has no name; name or remove it")
        if name in _ROW_NUMBERS:
            raise ConfigError(
                f"{table.place}: {table.names[index]!r} seems to number the rows; put it in "
                "data.columns.ignore, or list the inputs in data.columns.features"
            )
        features.append(table.column([name]))
    if not features:
        raise ConfigError(f"{table.place}: there is no column of features beside the label")
    return features


class _Cells:
    """Converts a table's cells to numbers, and checks that its decimal mark is beyond doubt."""

    def __init__(self, table: Table) -> None:
        self._table, self._values = table, array("f")
        self._first: dict[str, str] = {}  # for each mark, a description of its first cell
        self._is_decimal = False  # whether some cell's mark can't be a separator of thousands

    def add(self, place: str, row: Sequence[str], columns: Sequence[int]) -> None:
        for index in columns:
            match = _NUMBER.fullmatch(cell := row[index])
            if not match or abs(value := float(cell.replace(",", "."))) > _LARGEST:
                raise ConfigError(
                    f"{self._describe(place, row, index)} is no number in float32's range; write "
                    "plain digits, without units or separators of thousands, or leave the column "
                    "out with data.columns.ignore. If it names images, set data.columns.input"
                )
            self._values.append(value)
            if mark := match[1]:
                self._is_decimal = self._is_decimal or not _MAY_BE_THOUSANDS.fullmatch(cell)
                if mark not in self._first:
                    self._first[mark] = self._describe(place, row, index)

    def values(self) -> Tensor:
        """Return all the numbers so far in one dimension, unless some could be read in two ways."""
        if len(self._first) > 1:
            raise ConfigError(
                f"{self._first[',']} has a comma, but {self._first['.']} has a point; use one "
                "decimal mark, and no separator of thousands"
            )
        # Spreadsheets put semicolons between cells where a point separates thousands.
        doubtful = ",." if self._table.delimiter == ";" else ","
        for mark, cell in self._first.items():
            if mark in doubtful and not self._is_decimal:
                raise ConfigError(
                    f"{cell} may have a decimal mark or a separator of thousands; remove it if it "
                    "separates thousands, and else add a 0 at the end"
                )
        return torch.frombuffer(self._values, dtype=torch.float32)

    def _describe(self, place: str, row: Sequence[str], index: int) -> str:
        return f"{place}, column {self._table.names[index]!r}: {row[index]!r:.60}"
