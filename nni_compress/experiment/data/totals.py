"""Refusing the rows of totals that spreadsheets put into tables. They would become samples."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torch import Tensor

from nni_compress.errors import ConfigError

_WORD = re.compile(r"((grand|sub)[ -]?)?(totals?|sum)( ?\(.*\))?:?|(average|mean):?", re.IGNORECASE)
_FEWEST = 3  # rows, whose sum another doesn't equal by chance


def totals_error(place: str) -> ConfigError:
    return ConfigError(
        f"{place}: this row seems to hold totals, and no sample; remove it, or if it is a sample, "
        "move it up"
    )


def words_for_totals(cells: Sequence[str]) -> set[tuple[int, str]]:
    """Return the cells that say "Total" or the like, with their columns."""
    return {(index, cell) for index, cell in enumerate(cells) if _WORD.fullmatch(cell)}


def check_sums(values: Tensor, places: Sequence[str], named: Sequence[int]) -> None:
    """Raise if the last row, or one that is called a total, is the sum of those above it.

    Args:
        values: `[rows, columns]`.
        named: The indices of the rows that have such a name.
    """
    start = 0
    for index in sorted({*named, len(values) - 1}):
        for above in (values[start:index], values[:index]):
            if len(above) >= _FEWEST and _is_sum(values[index], above):
                raise totals_error(places[index])
        start = index + 1


def _is_sum(row: Tensor, above: Tensor) -> bool:
    """Sparse rows may be equal by chance, so some column must have several values to add."""
    has_terms = bool((above.count_nonzero(0) >= _FEWEST).any())
    return has_terms and row.double().allclose(above.double().sum(0), rtol=1e-3, atol=0)
