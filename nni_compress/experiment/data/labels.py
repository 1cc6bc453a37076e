"""From the labels in a user's files to the indices of a model's outputs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from nni_compress.errors import ConfigError, suggest
from nni_compress.experiment.data.table import Row, plain

_NUMBER = re.compile(r"\+?\d{1,9}([.,]\d*)?([eE]\+?\d{1,2})?")


def _as_index(label: str) -> int | None:
    """A whole number, also as a spreadsheet writes it: `3.0`, `3,0` or `3E+00`."""
    number = float(label.replace(",", ".")) if _NUMBER.fullmatch(label) else 0.5
    return int(number) if number.is_integer() else None


class Labels:
    """A number is an index as it stands, and a name is looked up. Nothing is renumbered.

    Args:
        train: The training rows. Where nothing else names the classes, their names do, sorted.
        given: `data.classes`: names in the order of the outputs, or a mapping from name to index.
        known: For each of a pretrained model's outputs, the names that it goes by.

    Attributes:
        numbered: The names that were numbered here, for want of any other order.
    """

    def __init__(
        self,
        train: Sequence[Row],
        given: Sequence[str] | Mapping[str, int] | None,
        known: Sequence[Sequence[str]],
    ) -> None:
        self._outputs = len(known)
        self._indices: defaultdict[str, set[int]] = defaultdict(set)
        for index, names in enumerate(known):
            for name in names:
                self._indices[plain(name)].add(index)
        self.numbered: list[str] = []
        # One stray name among numbers mustn't turn them all into names.
        if not given and not self._indices and not any(_NUMBER.fullmatch(r.label) for r in train):
            given = self.numbered = sorted({plain(r.label): r.label for r in train[::-1]}.values())
        if not isinstance(given, Mapping):
            given = {name: index for index, name in enumerate(given or ())}
            if given:
                self._indices.clear()
        self._indices.update({plain(name): {index} for name, index in given.items()})
        self._is_closed = bool(self.numbered)

    def index(self, row: Row) -> int:
        found = self._indices.get(plain(row.label), set())
        if not found and not self._is_closed and (number := _as_index(row.label)) is not None:
            found = {number}
        remedy = f"say which output it is with data.classes: {{{row.label!r}: INDEX}}"
        if not found:
            if _NUMBER.fullmatch(row.label):
                remedy = "for regression, load the data with a factory"
            elif self._outputs and not self._is_closed:
                remedy += ", or for new classes set num_classes (for hf, num_labels) in model.args"
            hint = f" ({suggest(row.label, self._indices)})" if self._indices else ""
            raise ConfigError(
                f"{row.place}: the label {row.label!r} is neither an index nor a known class"
                f"{hint}; mend it, or {remedy}"
            )
        if len(found) > 1:
            raise ConfigError(
                f"{row.place}: {row.label!r} names the classes {sorted(found)}; {remedy}"
            )
        (index,) = found
        if self._outputs and index >= self._outputs:
            raise ConfigError(
                f"{row.place}: the label {row.label!r} is class {index}, but the model has only "
                f"the classes 0 to {self._outputs - 1}"
            )
        return index
