"""Writing one ONNX file, with as many free axes as prove to be right."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from nni_compress.errors import ConfigError, listing
from nni_compress.formats.onnx.exporters import Draft, Exporter, exporters_for
from nni_compress.formats.onnx.float_parts import tidy_transformer
from nni_compress.formats.onnx.integers import in_onnx_forms
from nni_compress.formats.onnx.not_a_number import passing_nan_on
from nni_compress.formats.onnx.tidying import tidy_integers
from nni_compress.formats.onnx.verify import Session
from nni_compress.formats.spec import ExportSpec, Sizes, Tensors
from nni_compress.formats.tracing import ExportError, reason_of
from nni_compress.support.progress import Progress

_FEW_OUTPUTS = 64
_TIES = (
    ". The model picks its highest scores, and rounding decides between those that are nearly "
    "equal, as all of an untrained detector's are; use trained weights, and a real image"
)


class _DiffersError(ExportError):
    """A file was made, but gives other outputs for the example."""


@dataclass
class Written:
    """A file that was run.

    Attributes:
        faults: For each axis that isn't right at every size, what went wrong.
    """

    inputs: dict[str, tuple[int | str, ...]]
    outputs: list[str]
    faults: dict[str, str]


def write_checked(spec: ExportSpec, file: Path) -> Written:
    """Export with every axis free. Those that prove wrong are fixed, and it is exported again."""
    if spec.is_quantized and spec.is_compared:
        spec.function = passing_nan_on(spec.function, spec.inputs_at(spec.sizes))
    writer, fixed = _Writer(spec, file), dict[str, str]()
    exporters = exporters_for(spec.model)
    while True:
        free = [axis for axis in spec.sizes if axis not in fixed]
        faults, errors = dict[Exporter, dict[str, str]](), list[ExportError]()
        for exporter in exporters:
            try:
                written = writer.write(exporter, free)
            except ExportError as error:
                # A file that differs says more than an exporter that gave up.
                errors.insert(0 if isinstance(error, _DiffersError) else len(errors), error)
                continue
            if not written.faults:
                written.faults = fixed
                return written
            faults[exporter] = written.faults
        if faults:
            exporters = [min(faults, key=lambda exporter: len(faults[exporter]))]
            fixed |= faults[exporters[0]]
        elif free and not spec.required:  # the graph may hold only at the example's own sizes
            fixed |= dict.fromkeys(free, str(errors[0]))
        else:
            raise errors[0]
        if lost := sorted(spec.required & fixed.keys()):
            raise ExportError(f"the axis {lost[0]!r} must be free, but {fixed[lost[0]]}")


class _Writer:
    def __init__(self, spec: ExportSpec, file: Path) -> None:
        self._spec, self._file = spec, file
        self._example = spec.inputs_at(spec.sizes)
        self._outputs = spec.run(self._example)
        empty = [name for name, tensor in self._outputs.items() if not tensor.numel()]
        if empty and spec.is_compared:
            raise ConfigError(
                f"{listing(empty)} can't be checked, being empty for dummy_input; for a detector, "
                "pass an image that has detections, and otherwise leave it out with forward="
            )
        self._cases: dict[tuple[int, ...], tuple[Tensors, Tensors] | None] = {}  # the small ones

    def write(self, exporter: Exporter, free: list[str]) -> Written:
        """Write the file and check it. It must be right at the example's sizes."""
        spec = self._spec
        with Progress("converting"):
            draft, session = self._convert(exporter, free)
        branches = [line for line in draft.branches if line not in spec.accepted_branches]
        if branches and spec.is_compared:
            raise ConfigError(
                f"the model's code branches on the values of its input at {listing(branches)}, and "
                "a file would always do there what dummy_input does. Write that with torch.where "
                "or torch.cond. If it goes the same way for all your inputs, give export_onnx "
                f"accept_branches={draft.branches}"
            )
        session.comparison.note_scales(self._outputs)
        # A classifier's few logits may all be near zero, if the example is a close call.
        has_few = min(map(Tensor.numel, self._outputs.values())) <= _FEW_OUTPUTS
        if spec.is_compared and spec.is_quantized and has_few:
            for case in (self._case({a: size}) for a in free for size in spec.trials[a]):
                session.comparison.note_scales(case[1] if case else {})
        if spec.is_compared and (fault := session.fault(self._example, self._outputs)):
            raise _DiffersError(fault + (_TIES if session.comparison.selects else ""))
        for axis in draft.doubts.keys() & free:
            spec.trials[axis] = sorted({*spec.trials[axis], *draft.doubts[axis]})
        with Progress("checking in onnxruntime"):
            faults = self._faults(session, draft, free) if spec.is_compared else {}

        inputs = {
            value.name: tuple(size if isinstance(size, int) else str(size) for size in value.shape)
            for value in draft.program.model.graph.inputs
        }
        return Written(inputs, list(self._outputs), faults)

    def _convert(self, exporter: Exporter, free: list[str]) -> tuple[Draft, Session]:
        spec, sizes = self._spec, dict(self._spec.sizes)
        for axis in free:  # torch takes a size of 0 or 1 for a constant
            if sizes[axis] < 2:
                sizes[axis] = self._other_than(axis, sizes[axis])
        for earlier in self._file.parent.glob("*.data"):
            if earlier.stem == self._file.name:
                earlier.unlink()
        inputs = spec.inputs_at(sizes)
        # A model may keep what it computed for its last input's size, as YOLO does its anchors.
        # After a run at other sizes, the graph has that computation instead of its result.
        self._case({axis: self._other_than(axis, sizes[axis]) for axis in free})
        try:
            with in_onnx_forms(spec) as traced:
                draft = exporter(traced, inputs, list(self._outputs), _with_derived(spec, free))
        except Exception as error:
            raise ExportError(reason_of(error, "ONNX")) from None
        if spec.is_quantized:
            tidy_transformer(draft.program.model.graph)
            tidy_integers(draft.program.model, is_symmetric=spec.is_symmetric)
        draft.program.save(self._file, external_data=False)
        operations = {node.op_type for node in draft.program.model.graph.all_nodes()}
        try:
            return draft, Session(self._file, operations, is_rounded=spec.is_rounded)
        except Exception as error:
            raise ExportError(f"onnxruntime can't load it ({error!s:.200})") from None

    def _other_than(self, axis: str, size: int) -> int:
        """Return the smallest other size above 1 that the model takes, or else `size`."""
        others = (n for n in self._spec.trials[axis] if n not in (0, 1, size))
        return next((n for n in others if self._takes({axis: n})), size)

    def _takes(self, changes: Sizes) -> bool:
        sizes = self._spec.sizes | changes
        if (key := tuple(sizes.values())) not in self._cases:
            self._cases[key] = self._case(sizes)
        return self._cases[key] is not None

    def _case(self, sizes: Sizes) -> tuple[Tensors, Tensors] | None:
        """Return inputs of these sizes and torch's outputs, or None if the model refuses them."""
        with suppress(Exception):  # a model refuses a size with whatever error it runs into
            inputs = self._spec.inputs_at(self._spec.sizes | sizes)
            return inputs, self._spec.run(inputs)
        return None

    def _faults(self, session: Session, draft: Draft, free: list[str]) -> dict[str, str]:
        faults: dict[str, str] = {}
        for axis, sizes in self._trials(free, faults):
            # Two sizes show a mistranslation, and the others are only to find branches.
            is_needed = sizes[axis] in (1, self._other_than(axis, self._spec.sizes[axis]))
            if not is_needed and draft.holds_at(self._spec.sizes | sizes):
                continue
            key = tuple((self._spec.sizes | sizes).values())
            case = self._cases[key] if key in self._cases else self._case(sizes)
            if case and (fault := session.fault(*case)):
                faults[axis] = f"at size {sizes[axis]} {fault}"
        return faults

    def _trials(self, free: list[str], faults: dict[str, str]) -> Iterator[tuple[str, Sizes]]:
        """Yield sizes to check, each with the axis to blame. The caller adds to `faults`.

        Each axis is first tried alone at small sizes. To bound the work, its large sizes are then
        tried with the other axes small, which also shows whether they can vary together.
        """
        spec = self._spec
        for are_large in (False, True):
            for axis in free:
                for size in spec.trials[axis]:
                    if axis in faults or (size > spec.sizes[axis] + 1) != are_large:
                        continue
                    others = [a for a in free if are_large and a != axis and a not in faults]
                    yield axis, {other: self._small(other) for other in others} | {axis: size}

    def _small(self, axis: str) -> int:
        size = self._spec.sizes[axis]
        return min(size, self._other_than(axis, size))


def _with_derived(spec: ExportSpec, free: list[str]) -> set[str]:
    """Add the axes whose sizes follow from those of others, such as a mask's total length."""
    return {*free, *(axis for axis in spec.dims.values() if axis not in spec.sizes)}
