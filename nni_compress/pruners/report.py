"""What a pruner has done to each layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from nni_compress.errors import listing
from nni_compress.layers.adapter import kind_of
from nni_compress.layers.layout import Kind
from nni_compress.layers.weight import unknown_weights
from nni_compress.maskers.plan import Outcome
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.support.tables import Rows, format_table


@dataclass(frozen=True)
class LayerReport:
    """The report's row for one pruned tensor.

    Attributes:
        asked: The current target sparsity.
        reached: The share of its units (weights, blocks, filters or heads) that are cut.
        zeros: How many of its `weights` are zero, counted in the tensor itself.
        note: Why `reached` differs from `asked`, and what else a reader should know.
    """

    name: str
    type: str
    asked: float
    reached: float
    units: str
    weights: int
    zeros: int
    note: str


@dataclass(frozen=True, repr=False)
class PruningReport(Rows[LayerReport]):
    """A row for each pruned tensor. It prints as a table."""

    layers: tuple[LayerReport, ...]
    note: str = ""

    @property
    def sparsity(self) -> float:
        """The fraction of zeros over all the pruned tensors."""
        return sum(row.zeros for row in self) / max(1, sum(row.weights for row in self))

    def __repr__(self) -> str:
        rows = [
            [
                row.name,
                row.type,
                f"{row.asked:.1%}",
                f"{row.reached:.1%}",
                row.units,
                f"{row.zeros / max(1, row.weights):.1%}",
                row.note,
            ]
            for row in self
        ]
        rows.append(["total", "", "", "", "", f"{self.sparsity:.1%}", self.note])
        header = ["layer", "type", "asked", "reached", "cut", "zeros", "note"]
        return format_table(header, rows, align="<<>>>><")


def report_layer(
    model: nn.Module, wrapper: Wrapper, asked: float, outcome: Outcome | None, notes: Sequence[str]
) -> LayerReport:
    tensor = wrapper.ref.tensor
    try:
        is_present = model.get_submodule(wrapper.name) is wrapper.module
    except AttributeError:
        is_present = False
    notes = notes if is_present else ["this layer is no longer in the model", *notes]
    tied = [
        f"tied to {place.name}, which is cut too"
        for place in wrapper.ref.places
        if place.module is not wrapper.module
    ]
    return LayerReport(
        name=wrapper.label,
        type=wrapper.type,
        asked=asked,
        reached=outcome.cut / max(1, outcome.total) if outcome else 0.0,
        units=f"{outcome.cut:,}/{outcome.total:,} {outcome.unit}" if outcome else "",
        weights=tensor.numel(),
        zeros=tensor.numel() - int(wrapper.stored.count_nonzero()),
        note="; ".join([*notes, *(outcome.notes if outcome else []), *tied]),
    )


def skipped_layers(model: nn.Module, wrappers: Sequence[Wrapper]) -> str:
    """Return a note naming the large weights that `op_types: [default]` left out, or ""."""
    if not any("default" in wrapper.config.get("op_types", ()) for wrapper in wrappers):
        return ""
    pruned = {wrapper.module for wrapper in wrappers}
    names = [
        n for n, m in model.named_modules() if kind_of(m) is Kind.RECURRENT and m not in pruned
    ]
    notes = [f"without {listing(names)}: 'default' leaves recurrent layers out"] if names else []
    selected = {id(wrapper.ref.tensor) for wrapper in wrappers}
    if unknown := [n for n, weight in unknown_weights(model).items() if id(weight) not in selected]:
        notes.append(f"without {listing(unknown)}: in no known layer type; select by 'tensor_fqn'")
    return "; ".join(notes)
