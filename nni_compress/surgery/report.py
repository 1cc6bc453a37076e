"""What `shrink` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import nn

from nni_compress.errors import listing
from nni_compress.layers.pretrained import pretrained_parts
from nni_compress.support.tables import Rows, format_table
from nni_compress.surgery import history
from nni_compress.surgery.pretrained_config import unexpressed_parts

_Model = TypeVar("_Model", bound=nn.Module)
_Report = TypeVar("_Report")


@dataclass(frozen=True, repr=False)
class Result(Generic[_Model, _Report]):
    """A new model, and a report on it that prints as a table."""

    model: _Model
    report: _Report

    def __repr__(self) -> str:
        return f"Result(model={type(self.model).__name__}(...), report=\n{self.report}\n)"


@dataclass(frozen=True)
class GroupReport:
    """One group of channels or heads: the layers that produce them, and why any had to stay."""

    layers: tuple[str, ...]
    unit: str
    before: int
    after: int
    note: str

    @property
    def name(self) -> str:
        more = len(self.layers) - 1
        return self.layers[0] + (f" (+{more})" if more else "")


@dataclass(frozen=True, repr=False)
class ShrinkReport(Rows[GroupReport]):
    """A row for each group.

    Attributes:
        difference: The largest change of an output on the example input, as a share of its scale.
    """

    groups: tuple[GroupReport, ...]
    params_before: int
    params_after: int
    difference: float
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        rows = [[g.name, g.unit, str(g.before), str(g.after), g.note] for g in self]
        table = format_table(["layers", "unit", "before", "after", "why some stay"], rows, "<<>><")
        share = self.params_after / max(1, self.params_before)
        summary = (
            f"{self.params_after:,} of {self.params_before:,} parameters are left ({share:.1%}); "
            f"outputs differ by {self.difference:.1e} of their scale"
        )
        return "\n".join([table, summary, *self.notes])


def describe_edits(model: nn.Module, *, with_configs: bool = True) -> list[str]:
    """Return what a user should know of a model's edits, besides its new sizes."""
    notes = []
    if folded := [
        name for name, module in model.named_modules() if history.FOLDED_WEIGHT.of(module)
    ]:
        notes.append(
            f"The weights of {listing(folded)} were computed, as by weight_norm, and are now plain."
        )
    if not with_configs:
        return notes
    unexpressed = unexpressed_parts(model)
    for name, part in pretrained_parts(model).items():
        subject = f"The config of {name!r}" if name else "The config"
        if name in unexpressed:
            notes.append(
                f"{subject} can't express the new widths: use save and load. For from_pretrained, "
                "export_pretrained pads them, and auto_compress with uniform=True avoids them."
            )
        elif changes := history.CONFIG.of(part):
            notes.append(f"{subject} now has {changes}: from_pretrained reads it.")
    return notes
