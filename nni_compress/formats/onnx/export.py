"""`export_onnx`, and its report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nni_compress.config import values
from nni_compress.errors import ConfigError, warn
from nni_compress.execution.batches import Forward, fresh_example, map_tensors, run_example
from nni_compress.execution.models import clean_copy, unwrap
from nni_compress.execution.modes import entry_point, keeping_random_state, unfused_attention
from nni_compress.formats.onnx.axes import DynamicAxes, spec_of
from nni_compress.formats.onnx.cache import cached_specs
from nni_compress.formats.onnx.verify import require_onnx
from nni_compress.formats.onnx.writer import Written, write_checked
from nni_compress.formats.tracing import ExportError
from nni_compress.kernels.sparse.layers import as_dense
from nni_compress.number_formats.integer import SymmetricInteger
from nni_compress.quantized.swapping import places_of_weights
from nni_compress.support.files import PathLike, files_in, publish, staging_folder
from nni_compress.surgery.probes import with_noise


@dataclass(frozen=True, repr=False)
class OnnxReport:
    """What `export_onnx` wrote.

    Attributes:
        files: The model's file, then its encoder's if that has its own, and then any `.data` files.
        inputs: The shape of each input of the first file. A free axis has its name.
        outputs: The names of that file's outputs.
        fixed: For each axis that the model allows to vary and the file doesn't, the reason.
    """

    files: tuple[Path, ...]
    inputs: Mapping[str, tuple[int | str, ...]]
    outputs: tuple[str, ...]
    fixed: Mapping[str, str]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        lines = [f"Wrote {' and '.join(map(str, self.files))}, and checked it in onnxruntime."]
        lines += [f"input {name}: {list(shape)}" for name, shape in self.inputs.items()]
        return "\n".join([*lines, f"outputs: {', '.join(self.outputs)}", *self.notes])


@entry_point("exporting")
def export_onnx(
    model: nn.Module,
    dummy_input: Any,
    path: PathLike,
    *,
    dynamic_axes: DynamicAxes = "auto",
    cache: bool = False,
    forward: Forward | None = None,
    accept_branches: Sequence[str] = (),
) -> OnnxReport:
    """Write the model, in eval mode, as an ONNX file, and return a report.

    The file is kept only if onnxruntime computes from it what torch does. Each free axis is checked
    at small and large sizes; one that fails is fixed in the file, with a warning. The model itself
    isn't touched. Weights of over 1.5 GiB go in a `.data` file beside it.

    Args:
        dynamic_axes: With "auto", each axis is free that the model lets vary. Or name them, as in
            `{"input": {0: "batch"}}`. With None, all are fixed.
        cache: Export one step of generation of a transformers model, with its key-value cache as
            inputs and outputs. An encoder gets a file of its own, such as `model.encoder.onnx`.
        forward: `forward(model, dummy_input)` runs the model, and returns the outputs to export.
        accept_branches: Lines such as "model.py:12", at which the code branches on values, but goes
            the same way for all your inputs. Any other such line is refused, and named.

    Examples:
        >>> nc.export_onnx(nn.Linear(8, 4), torch.randn(2, 8), "model.onnx").inputs
        {'input': ('batch', 8)}
    """
    accepted = (
        values.check(accept_branches, values.NAMES, "accept_branches") if accept_branches else ()
    )
    return write_onnx(model, dummy_input, path, dynamic_axes, cache, forward, accepted)


def write_onnx(
    model: nn.Module,
    dummy_input: Any,
    path: PathLike,
    dynamic_axes: DynamicAxes = None,
    cache: bool = False,
    forward: Forward | None = None,
    accept_branches: Sequence[str] = (),
    *,
    is_compared: bool = True,
) -> OnnxReport:
    """Do the work of `export_onnx`. A file that is only to be timed needn't be compared."""
    require_onnx()
    if (target := Path(path).resolve()).is_dir():
        raise ConfigError(f"can't write {str(path)!r}: it is a folder; name a file")
    if cache and forward is not None:
        raise ConfigError("cache=True calls the model in its own way; leave forward out")
    if others := {
        w.format.name
        for w in places_of_weights(unwrap(model))
        if not isinstance(w.format, SymmetricInteger)
    }:
        raise ConfigError(
            f'ONNX has no form for {min(others)}; quantise with runtime="onnxruntime"'
        )
    twin = clean_copy(as_dense(unwrap(model))).cpu().eval()
    example = fresh_example(twin, with_noise(dummy_input))
    dtypes = {p.dtype for p in twin.parameters() if p.is_floating_point()}
    dtypes = (dtypes | {weight.dtype for weight in places_of_weights(twin)}) - {torch.float32}
    # onnxruntime's CPU has no kernels for bfloat16, and only some for float16 and float64.
    may_keep = not dtypes or not (torch.bfloat16 in dtypes or places_of_weights(twin))

    def write(file: Path) -> dict[str, Written]:
        if cache:
            specs = cached_specs(twin, example, dynamic_axes)
        else:
            run_example(twin, map_tensors(torch.clone, example), forward)
            specs = {"": spec_of(twin, example, dynamic_axes, forward)}
            specs[""].is_compared = is_compared
        for spec in specs.values():
            spec.accepted_branches = accept_branches
        names = {f"{file.stem}{part}{file.suffix}": each for part, each in specs.items()}
        return {name: write_checked(each, file.with_name(name)) for name, each in names.items()}

    notes: list[str] = []
    with staging_folder(target.parent) as folder, keeping_random_state(), unfused_attention():
        for is_cast in [False] * may_keep + [True] * bool(dtypes):
            if is_cast:
                twin.float()
                example = map_tensors(lambda t: t.float() if t.is_floating_point() else t, example)
                notes = [f"The file is in float32, as onnxruntime can't run it in {dtypes.pop()}."]
            try:
                written = write(folder / target.name)
                break
            except ExportError as error:
                failure = error
        else:
            raise RuntimeError(f"no ONNX file was written: {failure}") from None
        files = [*written, *(name for name in files_in(folder) if name not in written)]
        publish(folder, target.parent, remove=_in_the_way(target, files), last=files[:1])
    return _report(Path(path), files, written, notes)


def _in_the_way(target: Path, files: list[str]) -> list[str]:
    """Return the old files to delete first. One file alone replaces another in a single step."""
    graphs = [target.with_name(name) for name in files if not name.endswith(".data")]
    data = [name for file in graphs if _refers_to(file, name := f"{file.name}.data")]
    return [target.name, *data] if data or len(files) > 1 else []


def _refers_to(file: Path, name: str) -> bool:
    """Tell whether an ONNX file keeps its weights in the file of this name, which is beside it."""
    return file.is_file() and file.with_name(name).exists() and name.encode() in file.read_bytes()


def _report(
    path: Path, files: list[str], written: Mapping[str, Written], notes: list[str]
) -> OnnxReport:
    fixed = {axis: fault for each in written.values() for axis, fault in each.faults.items()}
    warnings = [f"The axis {axis!r} is fixed in the file: {why}." for axis, why in fixed.items()]
    for warning in warnings:
        warn(warning)
    paths, first = (path, *map(path.with_name, files[1:])), written[files[0]]
    return OnnxReport(paths, first.inputs, tuple(first.outputs), fixed, (*notes, *warnings))
