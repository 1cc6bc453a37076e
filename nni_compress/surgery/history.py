"""The notes that edits leave on the modules that they change.

They are plain attributes, so copies and pickles of a model keep them. Users' pickles hold them,
and therefore their names and contents never change.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import nn

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Note(Generic[_Value]):
    """One kind of note, with the value that a module has without it."""

    attribute: str
    absent: _Value

    def of(self, module: nn.Module) -> _Value:
        value: _Value = vars(module).get(self.attribute, self.absent)
        return value

    def write(self, module: nn.Module, value: _Value) -> None:
        vars(module)[self.attribute] = value


# What each changed attribute was in the dense model. For a tensor that is its shape, or None.
DENSE = Note[dict[str, Any]]("_shrunk_from", {})
CONFIG = Note[dict[str, float]]("_shrunk_config", {})  # the new values of the changed keys
# The name of each dropped child in order, and how many children there were then.
DROPS = Note[list[tuple[str, int]]]("_dropped_children", [])
ALIGNMENT_HEADS = Note[list[list[int]]]("_shrunk_alignment_heads", [])  # Whisper's, renumbered
# The dense model's ids of the tokens that are left, and how many that model had.
TOKENS = Note[tuple[list[int], int] | None]("_kept_tokens", None)
FOLDED_WEIGHT = Note("_weight_was_folded", False)  # the dense model computed it from others
FOLDED_NORM = Note("_norm_was_folded", False)  # the module is what is left of a norm


def note_dense(module: nn.Module, attribute: str, value: Any) -> None:
    """Note an attribute's value before an edit, unless an earlier edit has noted an older one."""
    DENSE.write(module, {attribute: value} | DENSE.of(module))


def note_config(module: nn.Module, key: str, value: float) -> None:
    CONFIG.write(module, CONFIG.of(module) | {key: value})


def note_drop(module: nn.Module, child: str, children: int) -> None:
    if (child, children) not in DROPS.of(module):
        DROPS.write(module, [*DROPS.of(module), (child, children)])


def note_tokens(module: nn.Module, kept: list[int], dense: int) -> None:
    if (earlier := TOKENS.of(module)) is not None and len(earlier[0]) == dense:
        kept, dense = [earlier[0][index] for index in kept], earlier[1]
    TOKENS.write(module, (kept, dense))
