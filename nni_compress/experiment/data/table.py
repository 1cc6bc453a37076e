"""Read the header and the rows of a CSV or TSV file, written by hand or by a spreadsheet."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nni_compress.errors import ConfigError, listing, suggest
from nni_compress.experiment.data.totals import totals_error, words_for_totals
from nni_compress.support.files import read_text

TEXT_HEADERS = ("text", "sentence", "review", "content", "input")
PATH_HEADERS = ("path", "file", "filename", "file name", "filepath", "image", "image path", "input")
LABEL_HEADERS = ("label", "labels", "class", "target", "category")
_DELIMITERS = ("\t", ",", ";", "|")
_HEADER_WITHIN = 20  # how many lines are searched for the header
_QUOTED_TSV_CELL = re.compile(r'(?<![^\t\n])"[^"]*(?:""[^"]*)*"(?![^\t\n])')


@dataclass(frozen=True)
class Row:
    """One sample from a table or an image folder.

    Attributes:
        input: A text, or the path of an image. It is empty for a row of numbers.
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


class Table:
    """A CSV or TSV file whose header has been found.

    Args:
        wanted: Lists of normalised names. The header is the first row with one from each list.
        keys: What to set in `data.columns` if there is no such row, for the error message.
        is_narrow: Whether a row with a single name may be the header, and not a title.

    Attributes:
        names: The columns' names as they are written.
        header: The same names, normalised.
        place: The file and the line of the header, for error messages.
    """

    def __init__(
        self, path: Path, wanted: Sequence[Sequence[str]], keys: str, *, is_narrow: bool = False
    ) -> None:
        self._path, self._lines = path, list(io.StringIO(read_text(path)))
        if not any(map(str.strip, self._lines)):
            raise ConfigError(f"{path} is empty")
        if (found := _find_header(self._lines, [*wanted] * (1 + is_narrow))) is None:
            number, first = next((i, s.strip()) for i, s in enumerate(self._lines, 1) if s.strip())
            names = " and ".join(f"one of {listing(each, 8)}" for each in wanted)
            raise ConfigError(
                f"{path}, line {number}: {first!r:.80} is no header with {names}; add a header, "
                f"or set data.columns: {keys}"
            )
        start, self._end, self.delimiter, self.names = found
        if len(self.names) == 1 and path.suffix.lower() != ".tsv":  # the header shows no delimiter
            self.delimiter = ","
        self.header, self.place = list(map(plain, self.names)), f"{path}, line {start + 1}"

    def column(self, names: Sequence[str]) -> int:
        """Return the column index of the first of `names` that is in the header."""
        name = next((name for name in map(plain, names) if name in self.header), None)
        if name is None:
            hint = suggest(names[0], self.names)
            raise ConfigError(f"{self.place}: there is no column {names[0]!r}; {hint}")
        if self.header.count(name) > 1:
            raise ConfigError(f"{self.place}: two columns are called {name!r}; rename one")
        return self.header.index(name)

    def rows(self, needed: Sequence[int]) -> Iterator[tuple[str, list[str]]]:
        """Yield the place and the cells of each row, skipping blank rows and repeats of the header.

        Args:
            needed: The columns that must have a value in every row.
        """
        delimiter, header, width = self.delimiter, self.header, len(self.header)
        last, words, earlier_words = max(needed), None, set[tuple[int, str]]()
        with _long_cells():
            for line, cells in _cells(self._path, self._lines, self._end, delimiter, width):
                cells, place = [cell.strip() for cell in cells], f"{self._path}, line {line}"
                if not any(cells) or _repeats(cells, header):
                    continue
                if any(cells[width:]) or len(cells) <= last:
                    hint = f"complete or remove {delimiter.join(cells)!r:.80}"
                    if len(cells) > width:
                        hint = f"put a value that holds {delimiter!r} in quotes"
                    raise ConfigError(
                        f"{place}: it has {len(cells)} columns, and the header {width}; {hint}"
                    )
                for index in needed:
                    if not cells[index]:
                        raise ConfigError(
                            f"{place}: {self.names[index]!r} is empty; fill it, or remove the row"
                        )
                earlier_words |= words or set()
                words, latest = words_for_totals(cells), place
                yield place, cells
        if words is None:
            raise ConfigError(f"{self._path} has no rows below its header")
        if words - earlier_words:  # a class may well be called "average", but then it has more rows
            raise totals_error(latest)


def read_table(path: Path, input_headers: Sequence[str], columns: Mapping[str, str]) -> list[Row]:
    """Return the input and the label of each row of a table.

    Args:
        input_headers: The usual names of the input column, in order of preference.
        columns: The value of `data.columns`. Its `input` and `label` replace the usual names.
    """
    wanted = _wanted(input_headers, columns)
    table = Table(path, wanted, "{input: ..., label: ...}")
    inputs, labels = map(table.column, wanted)
    return [Row(row[inputs], row[labels], place) for place, row in table.rows([inputs, labels])]


def has_header(path: Path, input_headers: Sequence[str], columns: Mapping[str, str]) -> bool:
    """Return whether `read_table` would find its header in the file."""
    lines = list(io.StringIO(read_text(path)))
    return _find_header(lines, _wanted(input_headers, columns)) is not None


def _wanted(input_headers: Sequence[str], columns: Mapping[str, str]) -> list[Sequence[str]]:
    return [
        [plain(columns[role])] if role in columns else usual
        for role, usual in (("input", input_headers), ("label", LABEL_HEADERS))
    ]


def _repeats(cells: Sequence[str], header: Sequence[str]) -> bool:
    pairs = zip(cells, header, strict=False)
    return len(cells) >= len(header) and all(plain(cell) == name for cell, name in pairs)


@_long_cells()
def _find_header(
    lines: Sequence[str], wanted: Sequence[Sequence[str]]
) -> tuple[int, int, str, list[str]] | None:
    """Return where the header starts and ends in `lines`, its delimiter, and its names.

    The header is the first row that has one name from each list in `wanted`. A row with a single
    name is a title, unless that name is wanted for two purposes.
    """
    for start in range(min(len(lines), _HEADER_WITHIN)):
        for delimiter in _DELIMITERS:
            nearby = lines[start : start + _HEADER_WITHIN]
            reader = csv.reader(nearby, delimiter=delimiter, skipinitialspace=True)
            names = [cell.strip().strip("\"'") for cell in next(reader)]
            named = [index for index, name in enumerate(names) if plain(name)]
            is_title = len(named) < 2 and len(wanted) < 2
            if not is_title and all(set(each) & set(map(plain, names)) for each in wanted):
                return start, start + reader.line_num, delimiter, names[: max(named, default=0) + 1]
    return None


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
