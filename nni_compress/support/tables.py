"""Helpers for reports: iteration over their rows, and plain-text tables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

_Row = TypeVar("_Row")


class Rows(Generic[_Row]):
    """A base class that makes a report iterable. The report's first field must hold its rows."""

    def _rows(self) -> Sequence[_Row]:
        rows: Sequence[_Row] = next(iter(vars(self).values()))
        return rows

    def __iter__(self) -> Iterator[_Row]:
        return iter(self._rows())

    def __len__(self) -> int:
        return len(self._rows())


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], align: str) -> str:
    """Lay out `rows` under `header`. `align` has a `<` (left) or `>` (right) for each column."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(line, align, widths, strict=True)
        ).rstrip()
        for line in lines
    )
