"""Read the input and label columns of a CSV or TSV file, written by hand or by a spreadsheet."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nni_compress.errors import ConfigError, listing
from nni_compress.support.files import read_text

TEXT_HEADERS = ("text", "sentence", "review", "content", "input")
PATH_HEADERS = ("path", "file", "filename", "file name", "filepath", "image", "image path", "input")
_LABEL_HEADERS = ("label", "labels", "class", "target", "category")
_DELIMITERS = ("\t", ",", ";", "|")
_HEADER_WITHIN = 20  # how many lines are searched for the header
_QUOTED_TSV_CELL = re.compile(r'(?<![^\t\n])"[^"]*(?:""[^"]*)*"(?![^\t\n])')


@dataclass(frozen=True)
class Row:
    """One sample from a table or an image folder.

    Attributes:
        input: A text, or the path of an image.
        label: The label as the user wrote it.
        place: Where the sample came from, such as a file and a line, for error messages.
        is_folder: Whether the label is the name of a folder, and so is a class of its own.
    """

    input: str
    label: str
    place: str
    is_folder: bool = False


def plain(name: str) -> str:
    """Normalise a name, so that case, underscores, spacing and Unicode's forms don't matter."""
    folded = unicodedata.normalize("NFD", name).casefold()
    return " ".join(unicodedata.normalize("NFC", folded).replace("_", " ").split())


@contextmanager
def _long_cells() -> Iterator[None]:
    """Lift the limit of `csv` on the length of a cell, which is a setting of the whole process."""
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


@_long_cells()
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
    start, end, delimiter, header = _find_header(path, lines, wanted)
    inputs, labels = (_column(path, start, header, names) for names in wanted)
    width = max(index for index, name in enumerate(header) if name) + 1

    rows = []
    for line, cells in _cells(path, lines, end, delimiter, width):
        cells, place = [cell.strip() for cell in cells], f"{path}, line {line}"
        if not any(cells) or list(map(plain, cells[:width])) == header[:width]:
            continue
        if any(cells[width:]) or len(cells) <= max(inputs, labels):
            hint = f"; put a value that holds {delimiter!r} in quotes" if len(cells) > width else ""
            hint = hint or f"; complete or remove {delimiter.join(cells)!r:.80}"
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
) -> tuple[int, int, str, list[str]]:
    """Return where the header starts and ends in `lines`, its delimiter, and its normalised names.

    The header is the first row that has one name from each list in `wanted`.
    """
    for start in range(min(len(lines), _HEADER_WITHIN)):
        for delimiter in _DELIMITERS:
            nearby = lines[start : start + _HEADER_WITHIN]
            reader = csv.reader(nearby, delimiter=delimiter, skipinitialspace=True)
            header = [plain(cell.strip().strip("\"'")) for cell in next(reader)]
            if all(set(names) & set(header) for names in wanted):
                return start, start + reader.line_num, delimiter, header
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


def _uses_quoting(tsv: str, width: int) -> bool:
    """Return whether quotes enclose cells in these rows of a TSV file with `width` columns.

    Spreadsheets write them so, but in most TSV files they are ordinary characters. Two of those
    can look like one quoted cell that holds whole columns or rows, which the widths reveal.
    """

    def short_rows(text: str) -> int:
        return sum(line.count("\t") + 1 < width for line in text.split("\n") if line.strip())

    masked = _QUOTED_TSV_CELL.sub("cell", tsv)
    if '"' in masked:
        return False
    if masked.count("\n") < tsv.count("\n"):
        return short_rows(tsv) > 0 and short_rows(masked) == 0
    return short_rows(masked) == short_rows(tsv)


def _cells(
    path: Path, lines: list[str], start: int, delimiter: str, width: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row from `lines[start]` on, as its first line's number (from 1) and its cells."""
    body = lines[start:]
    is_quoted = delimiter != "\t" or _uses_quoting("".join(body), width)
    reader = csv.reader(
        body,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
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
