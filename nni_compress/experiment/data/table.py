"""Read the input and label columns of a CSV or TSV file, written by hand or by a spreadsheet."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nni_compress.errors import ConfigError, listing
from nni_compress.support.files import read_text

TEXT_HEADERS = ("text", "sentence", "review", "content", "input")
PATH_HEADERS = ("path", "file", "filename", "file name", "filepath", "image", "image path", "input")
_LABEL_HEADERS = ("label", "labels", "class", "target", "category")
_DELIMITERS = ("\t", ",", ";", "|")
_HEADER_WITHIN = 20  # how many lines are searched for the header
_WHOLLY_QUOTED = re.compile(r'"([^"]|"")*"')


@dataclass(frozen=True)
class Row:
    """One sample from a table or an image folder.

    Attributes:
        input: A text, or the path of an image.
        label: The label as the user wrote it.
        place: Where the sample came from, such as a file and a line, for error messages.
    """

    input: str
    label: str
    place: str


def plain(name: str) -> str:
    """Normalise a header or a class name, so that case, underscores and spacing don't matter."""
    return " ".join(name.replace("_", " ").split()).casefold()


def read_table(path: Path, input_headers: Sequence[str], columns: Mapping[str, str]) -> list[Row]:
    """Return the rows below the table's header, skipping blank rows and repeats of the header.

    Args:
        input_headers: The usual names of the input column, in order of preference.
        columns: The value of `data.columns`. Its `input` and `label` replace the usual names.
    """
    wanted = [
        [plain(columns[role])] if role in columns else usual
        for role, usual in (("input", input_headers), ("label", _LABEL_HEADERS))
    ]
    lines = list(io.StringIO(read_text(path)))
    if not any(map(str.strip, lines)):
        raise ConfigError(f"{path} is empty")
    start, delimiter, header = _find_header(path, lines, wanted)
    inputs, labels = (_column(path, start, header, names) for names in wanted)
    width = max(index for index, name in enumerate(header) if name) + 1

    rows = []
    for line, cells in _cells(path, lines, start + 1, delimiter):
        cells, place = [cell.strip() for cell in cells], f"{path}, line {line}"
        if not any(cells) or list(map(plain, cells[:width])) == header[:width]:
            continue
        if any(cells[width:]) or len(cells) <= max(inputs, labels):
            hint = f"; put a value that holds {delimiter!r} in quotes" if len(cells) > width else ""
            raise ConfigError(f"{place}: it has {len(cells)} columns, and the header {width}{hint}")
        for index in (inputs, labels):
            if not cells[index]:
                raise ConfigError(
                    f"{place}: {header[index]!r} is empty; fill it, or remove the row"
                )
        rows.append(Row(cells[inputs], cells[labels], place))
    if not rows:
        raise ConfigError(f"{path} has no rows below its header")
    return rows


def _find_header(
    path: Path, lines: Sequence[str], wanted: Sequence[Sequence[str]]
) -> tuple[int, str, list[str]]:
    """Return the header's line index, its delimiter, and its normalised column names.

    The header is the first line that has one name from each list in `wanted`.
    """
    for index, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in _DELIMITERS:
            header = [plain(cell.strip().strip("\"'")) for cell in line.split(delimiter)]
            if all(set(names) & set(header) for names in wanted):
                return index, delimiter, header
    number, first = next((i + 1, line.strip()) for i, line in enumerate(lines) if line.strip())
    raise ConfigError(
        f"{path}, line {number}: {first!r:.80} is no header with one of {listing(wanted[0], 8)} "
        f"and one of {listing(wanted[1])}; add a header, or set "
        f"data.columns: {{input: ..., label: ...}}"
    )


def _column(path: Path, start: int, header: list[str], names: Sequence[str]) -> int:
    """Return the column index of the first of `names` that is in the header."""
    name = next(name for name in names if name in header)
    if header.count(name) > 1:
        raise ConfigError(f"{path}, line {start + 1}: two columns are called {name!r}; rename one")
    return header.index(name)


def _cells(
    path: Path, lines: list[str], start: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row from `lines[start]` on, as its first line's number (from 1) and its cells."""
    body = lines[start:]
    if delimiter == "\t":
        # Most TSV files don't use quoting, so their quotes are ordinary characters. Spreadsheets
        # do use it, which is recognised by every cell with a quote in it being correctly quoted.
        cells = (cell for line in body if '"' in line for cell in line.rstrip("\n").split("\t"))
        if not all(_WHOLLY_QUOTED.fullmatch(cell) for cell in cells if '"' in cell):
            yield from enumerate((line.split("\t") for line in body), start + 1)
            return
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for row in reader:
            yield line, row
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(
            f"{path}, line {line}: a quote isn't closed where its value ends ({error}); inside a "
            "quoted value, write a quote twice"
        ) from None
