"""The report on a quantised model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from nni_compress.errors import listing
from nni_compress.profiling.fidelity import Fidelity
from nni_compress.profiling.timing import latencies_ms
from nni_compress.quantizers.targets import Target
from nni_compress.support.tables import Rows, format_table
from nni_compress.surgery import history
from nni_compress.surgery.report import describe_edits


@dataclass(frozen=True)
class WeightChoice:
    """How one weight was quantised, and why.

    Attributes:
        activations: "static", "dynamic", or None if the layer computes in float.
        error: The noise from rounding its input, as a share of the signal, if that was measured.
        format: Its name. It is empty in the reports and the folders of older releases.
    """

    name: str
    bits: int
    group_size: int | None
    activations: str | None
    error: float | None
    note: str
    format: str = ""


@dataclass(frozen=True, repr=False)
class QuantizeReport(Rows[WeightChoice]):
    """A row for each quantised weight.

    Attributes:
        bytes_before: The size of the float model's tensors.
        dense_ms: The float model's time on `dummy_input`, or None if there was no such input.
    """

    layers: tuple[WeightChoice, ...]
    algorithm: str
    bytes_before: int
    bytes_after: int
    dense_ms: float | None
    quantized_ms: float | None
    fidelity: Fidelity | None
    notes: tuple[str, ...]

    @property
    def speedup(self) -> float | None:
        return self.dense_ms / self.quantized_ms if self.dense_ms and self.quantized_ms else None

    def __repr__(self) -> str:
        rows = [
            [
                *(
                    row.name,
                    _short_format(row),
                    str(row.group_size or ""),
                    row.activations or "float",
                ),
                *("" if row.error is None else f"{row.error:.0e}", row.note),
            ]
            for row in self
        ]
        header = ["layer", "bits", "group", "activations", "noise", "why"]
        lines = [
            format_table(header, rows, "<>><><"),
            f"size: {self.bytes_after:,} bytes, {self.bytes_before / self.bytes_after:.2f} times "
            f"smaller; rounded by {self.algorithm}",
        ]
        if self.speedup is not None:
            lines.append(
                f"speed: {self.quantized_ms:.3g} ms against {self.dense_ms:.3g} ms in float, "
                f"{self.speedup:.2f} times as fast"
            )
        if self.fidelity is not None:
            lines.append(f"fidelity: {self.fidelity}")
        return "\n".join([*lines, *self.notes])


def _short_format(row: WeightChoice) -> str:
    return str(row.bits) if row.format in ("", f"int{row.bits}") else row.format


def choices_of(targets: Sequence[Target]) -> list[WeightChoice]:
    return list(map(_choice_of, targets))


def _choice_of(target: Target) -> WeightChoice:
    format, activations, notes = target.format, target.mode.activations, list(target.reasons)
    if target.smoothing is not None:
        notes.insert(0, "outliers moved into the weights")
    if target.is_float_in_torch:
        activations, notes = None, [*notes, f"{activations} in an ONNX file"]
    label, note = target.layer.label, "; ".join(notes)
    return WeightChoice(
        label, format.bits, format.group_size, activations, target.error, note, format.name
    )


def build_report(
    model: nn.Module,
    dense: nn.Module,
    rows: Sequence[WeightChoice],
    algorithm: str,
    dummy_input: Any,
    fidelity: Fidelity | None,
    first_notes: Sequence[str] = (),
) -> QuantizeReport:
    before, after = _bytes_of(dense), _bytes_of(model)
    notes = [*first_notes, *describe_edits(model, with_configs=False)]
    if folded := sum(map(history.FOLDED_NORM.of, model.modules())):
        notes.append(f"{folded} norms were folded into the layers before them.")
    if left := [n for n, p in model.named_parameters() if p.ndim > 1 and p.nbytes > after / 100]:
        notes.append(f"These weights stay floats, being excluded or unsupported: {listing(left)}.")
    times: Sequence[Any] = (None, None)
    if dummy_input is not None:
        times = latencies_ms([dense, model], dummy_input)
        if times[1] > times[0]:
            notes.append("On this machine and this input, it is smaller but not faster.")
    return QuantizeReport(
        tuple(rows), algorithm, before, after, times[0], times[1], fidelity, tuple(notes)
    )


def _bytes_of(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
