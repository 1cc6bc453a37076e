"""Map the labels in a user's files to the indices of a model's outputs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from nni_compress.errors import ConfigError, suggest
from nni_compress.experiment.data.table import Row, plain

_NUMBER = re.compile(r"\+?\d{1,9}([.,]\d*)?([eE]\+?\d{1,2})?")


def _as_index(label: str) -> int | None:
    """Return the label as a whole number, or None if it isn't one.

    The forms that spreadsheets write, such as `3.0`, `3,0` and `3E+00`, are accepted.
    """
    number = float(label.replace(",", ".")) if _NUMBER.fullmatch(label) else 0.5
    return int(number) if number.is_integer() else None


class Labels:
    """The mapping from labels to output indices.

    A label that is a class name is looked up, and one that is a number is used as the index itself.
    Numbers are never renumbered.

    Args:
        train: The training rows. If neither `given` nor `known` names any class, and no label in
            these rows is a number, their labels are numbered in sorted order.
        given: The value of `data.classes`: names in the order of the outputs, which replace those
            in `known`, or a mapping from name to index, which adds to them.
        known: For each output of a pretrained model, the names of its class, if it has any.

    Attributes:
        numbered: The class names in index order if they were taken from `train`, and otherwise
            empty.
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
        # Labels are numbered here only if none of them is a number. Otherwise one stray name in a
        # column of numbers would cause all the numbers to be sorted as names, and renumbered.
        if not given and not self._indices and not any(_NUMBER.fullmatch(r.label) for r in train):
            given = self.numbered = sorted({plain(r.label): r.label for r in train[::-1]}.values())
        if not isinstance(given, Mapping):
            given = {name: index for index, name in enumerate(given or ())}
            if given:
                self._indices.clear()
        self._indices.update({plain(name): {index} for name, index in given.items()})
        self._is_closed = bool(self.numbered)  # if so, a number isn't accepted as an index

    def index(self, row: Row) -> int:
        """Return the output index for the row's label.

        A label that is unknown, ambiguous or beyond the model's outputs raises a `ConfigError`.
        """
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
