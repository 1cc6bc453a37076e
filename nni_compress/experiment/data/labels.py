"""Map the labels in a user's files to the indices of a model's outputs."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from nni_compress.errors import ConfigError, listing, suggest, warn
from nni_compress.experiment.data.table import Row, plain

_NUMBER = re.compile(r"\+?\d{1,9}([.,]\d*)?([eE]\+?\d{1,2})?")


def _as_index(label: str) -> int | None:
    """Return the label as a whole number, or None if it isn't one.

    The forms that spreadsheets write, such as `3.0`, `3,0` and `3E+00`, are accepted.
    """
    number = float(label.replace(",", ".")) if _NUMBER.fullmatch(label) else 0.5
    return int(number) if number.is_integer() else None


def _class_names(rows: Sequence[Row]) -> list[str]:
    """Return the sorted names of the classes in `rows`.

    Each folder is a class. In a table, spellings of one label are merged under the commonest.
    """
    counts = Counter(row.label for row in rows)
    if any(row.is_folder for row in rows):
        return sorted(counts)
    spellings = defaultdict(list)
    for label in sorted(counts, key=lambda label: (counts[label], label), reverse=True):
        spellings[plain(label)].append(label)
    alike = defaultdict(list)  # a stray full stop or full-width letters may be a typing mistake
    for name, same in spellings.items():
        alike[unicodedata.normalize("NFKC", name).rstrip(".,;:")].append(same[0])
    for groups, outcome in ((spellings, "one class"), (alike, "different classes")):
        for labels in groups.values():
            if len(labels) > 1:
                warn(
                    f"the labels {listing(labels)} count as {outcome}; if that is wrong, mend "
                    "them, or give each its index in data.classes"
                )
    return sorted(same[0] for same in spellings.values())


class _Names:
    """Class names with their output indices, which can be looked up exactly or in any spelling."""

    def __init__(self, pairs: Iterable[tuple[str, int]]) -> None:
        self.exact: defaultdict[str, set[int]] = defaultdict(set)
        self._loose: defaultdict[str, list[tuple[str, int]]] = defaultdict(list)
        for name, index in pairs:
            self.exact[name].add(index)
            self._loose[plain(name)].append((unicodedata.normalize("NFC", name), index))

    def find(self, label: str) -> set[int]:
        """Return the indices of the names that match `label` most closely."""
        if label in self.exact:
            return self.exact[label]
        similar, composed = self._loose.get(plain(label), []), unicodedata.normalize("NFC", label)
        return {i for name, i in similar if name == composed} or {i for _, i in similar}


class Labels:
    """The mapping from labels to output indices.

    A label that is a class name is looked up, and one that is a number is used as the index itself.
    Numbers are never renumbered. A name with the label's exact spelling wins over other spellings.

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
        own = [(name, index) for index, names in enumerate(known) for name in names]
        self.numbered: list[str] = []
        # Labels are numbered here only if none of them is a number. Otherwise one stray name in a
        # column of numbers would cause all the numbers to be sorted as names, and renumbered.
        if not given and not own and not any(_NUMBER.fullmatch(row.label) for row in train):
            given = self.numbered = _class_names(train)
        if isinstance(given, Mapping):
            replaced = set(map(plain, given))
            own = [*given.items(), *(pair for pair in own if plain(pair[0]) not in replaced)]
        elif given:
            own = [(name, index) for index, name in enumerate(given)]
        self._names = _Names(own)
        self._is_closed = bool(self.numbered)  # if so, a number isn't accepted as an index

    def indices(self, rows: Sequence[Row]) -> list[int]:
        """Return the output index for each row of a split.

        Two folders whose names differ only in spelling share a class only if both are its names.
        """
        folders: dict[tuple[str, int], str] = {}
        indices = list(map(self.index, rows))
        for row, index in zip(rows, indices, strict=True):
            if row.is_folder:
                pair = {row.label, folders.setdefault((plain(row.label), index), row.label)}
                if len(pair) > 1 and not pair <= self._names.exact.keys():
                    raise ConfigError(
                        f"{row.place}: the folders {listing(sorted(pair))} would both be class "
                        f"{index}; give each its index in data.classes"
                    )
        return indices

    def index(self, row: Row) -> int:
        """Return the output index for the row's label.

        A label that is unknown, ambiguous or beyond the model's outputs raises a `ConfigError`.
        """
        found = self._names.find(row.label)
        if not found and not self._is_closed and (number := _as_index(row.label)) is not None:
            found = {number}
        remedy = f"say which output it is with data.classes: {{{row.label!r}: INDEX}}"
        if not found:
            if _NUMBER.fullmatch(row.label):
                remedy = (
                    "for regression on a table of numbers, name the column in data.columns.target"
                )
            elif self._outputs and not self._is_closed:
                remedy += ", or for new classes set num_classes (for hf, num_labels) in model.args"
            hint = f" ({suggest(row.label, self._names.exact)})" if self._names.exact else ""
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
