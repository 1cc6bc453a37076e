"""`export_executorch`, and its report."""

from __future__ import annotations

import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError, listing
from nni_compress.execution.batches import Forward, fresh_example, map_tensors, run_example
from nni_compress.execution.models import clean_copy, unwrap
from nni_compress.execution.modes import entry_point, keeping_random_state, unfused_attention
from nni_compress.formats.comparing import Comparison
from nni_compress.formats.executorch import runner
from nni_compress.formats.executorch.integers import (
    expanded_weights,
    has_fast_groups,
    in_xnnpack_forms,
)
from nni_compress.formats.spec import ExportSpec, Flat, Tensors, function_of, named_inputs
from nni_compress.formats.tracing import ExportError, quiet, reason_of
from nni_compress.kernels.sparse.layers import as_dense
from nni_compress.number_formats.integer import SymmetricInteger
from nni_compress.quantized.swapping import places_of_weights
from nni_compress.support.extras import MissingExtraError, require
from nni_compress.support.files import PathLike, atomic_write
from nni_compress.support.progress import Progress
from nni_compress.surgery.probes import with_noise

Event = tuple[str, int]  # the name of a kernel or of a span of them, and its time

_BOOKKEEPING = re.compile(r"getitem|_assert")
_PURPOSE = "export to ExecuTorch"


@dataclass(frozen=True, repr=False)
class ExecuTorchReport:
    """What `export_executorch` wrote.

    Attributes:
        inputs: The shape of each input, in the order in which the method `forward` takes them.
        outputs: The names of what it returns, in their order.
        delegated: The share of the graph's operations that XNNPACK took.
        portable: The number of each other operation. ExecuTorch's own, slower kernels run those.
        float_weights: The quantised weights that the file holds as floats, for want of a kernel.
    """

    file: Path
    size: int
    inputs: Mapping[str, tuple[int, ...]]
    outputs: tuple[str, ...]
    delegated: float
    portable: Mapping[str, int]
    float_weights: tuple[str, ...]

    def __repr__(self) -> str:
        lines = [f"Wrote {self.file}, of {self.size:,} bytes, and checked it in ExecuTorch."]
        lines += [f"input {name}: {list(shape)}" for name, shape in self.inputs.items()]
        others = listing(f"{count} x {name}" for name, count in self.portable.items())
        taken = f"XNNPACK runs {self.delegated:.0%} of the operations"
        taken += f", and leaves {others}." if self.portable else "."
        lines += [f"outputs: {', '.join(self.outputs)}", taken]
        if self.float_weights:
            floats = listing(self.float_weights)
            lines.append(f"These layers compute in float, and so hold floats: {floats}.")
        return "\n".join(lines)


@entry_point("exporting")
def export_executorch(
    model: nn.Module, dummy_input: Any, path: PathLike, *, forward: Forward | None = None
) -> ExecuTorchReport:
    """Write the model, in eval mode, as a `.pte` file for XNNPACK, and return a report.

    The file takes inputs of exactly the shapes of `dummy_input`. It is kept only if ExecuTorch
    computes from it what torch does. The model itself isn't touched.

    Args:
        forward: `forward(model, dummy_input)` runs the model, and returns the outputs to export.

    Examples:
        >>> nc.export_executorch(nn.Linear(8, 4), torch.randn(2, 8), "model.pte").delegated
        1.0
    """
    with atomic_write(path) as file:
        spec = spec_of(model, dummy_input, forward)
        expected = spec.run(inputs := spec.inputs_at({}))
        try:
            contents, operations = lower(spec)
            with Progress("checking in ExecuTorch"):
                (outputs,), _ = run_programs([contents], inputs)
            comparison = Comparison("ExecuTorch", is_rounded=spec.is_rounded)
            if fault := comparison.fault(dict(zip(expected, outputs, strict=False)), expected):
                raise ExportError(fault)
        except ExportError as error:
            raise RuntimeError(f"no ExecuTorch file was written: {error}") from None
        file.write_bytes(contents)
    others = Counter(each.name for each in operations if not each.is_delegated)
    return ExecuTorchReport(
        Path(path),
        len(contents),
        {name: tuple(tensor.shape) for name, tensor in inputs.items()},
        tuple(expected),
        sum(each.is_delegated for each in operations) / max(1, len(operations)),
        dict(others.most_common()),
        tuple(expanded_weights(spec.model)),
    )


def require_executorch() -> None:
    """Its compiled parts load only with the versions of torch that it was built for."""
    try:
        with quiet():
            require("executorch.runtime", extra="executorch", purpose=_PURPOSE)
    except MissingExtraError:
        raise
    except (ImportError, OSError) as error:
        raise MissingExtraError(
            f"{_PURPOSE} can't load executorch {metadata.version('executorch')} beside torch "
            f"{torch.__version__}; install the release that was built for this torch, as 1.5 was "
            f"for 2.14 ({error.__cause__ or error!s:.200})"
        ) from error


def spec_of(model: nn.Module, dummy_input: Any, forward: Forward | None = None) -> ExportSpec:
    """Describe a copy of the model, in float32 and on the CPU."""
    require_executorch()
    for weight in places_of_weights(unwrap(model)):
        if not (isinstance(weight.format, SymmetricInteger) and has_fast_groups(weight)):
            raise ConfigError(
                f"XNNPACK can't run this model's groups of {weight.format.name}; quantise with "
                'runtime="executorch"'
            )
    twin = clean_copy(as_dense(unwrap(model))).cpu().float().eval()
    example = fresh_example(twin, with_noise(dummy_input))
    example = map_tensors(lambda t: t.float() if t.is_floating_point() else t, example)
    run_example(twin, map_tensors(torch.clone, example), forward)
    inputs = {name: tensor.contiguous() for name, tensor in named_inputs(example).items()}
    return ExportSpec(twin, function_of(twin, example, forward), lambda _: inputs)


class Operation(NamedTuple):
    """A node of the graph, with the modules that it came from, the outermost first."""

    name: str
    modules: Sequence[str]
    is_delegated: bool


class Program(NamedTuple):
    """A file's contents, and its operations in the order in which they run."""

    contents: bytes
    operations: Sequence[Operation]


def lower(spec: ExportSpec) -> Program:
    inputs = spec.inputs_at({})
    with Progress("converting"), quiet(), keeping_random_state(), unfused_attention():
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

        try:
            with in_xnnpack_forms(spec) as traced, torch.no_grad():
                flat = Flat(spec.model, traced.function, inputs)
                program = torch.export.export(flat, tuple(t.clone() for t in inputs.values()))
            lowered = to_edge_transform_and_lower(
                program,
                partitioner=[XnnpackPartitioner()],
                compile_config=EdgeCompileConfig(_check_ir_validity=False),
            )
            operations = list(_operations(lowered.exported_program().graph_module))
            return Program(lowered.to_executorch().buffer, operations)
        except Exception as error:
            raise ExportError(reason_of(error, "ExecuTorch")) from None


def _operations(module: Any, *, is_delegated: bool = False) -> Iterator[Operation]:
    for node in (each for each in module.graph.nodes if each.op == "call_function"):
        if (name := node.target.__name__) == "executorch_call_delegate":
            part = getattr(module, node.args[0].target).original_module
            yield from _operations(part, is_delegated=True)
        elif not _BOOKKEEPING.search(name):
            paths = (path for path, _ in node.meta.get("nn_module_stack", {}).values())
            modules = [path.partition(".")[2] for path in paths if path]  # `Flat` holds the model
            yield Operation(name.removesuffix(".default"), modules, is_delegated)


def run_programs(
    programs: Sequence[bytes], inputs: Tensors, seconds: float = 0
) -> tuple[list[list[Tensor]], list[float]]:
    """Return each one's outputs, and with `seconds` its median time."""
    return _in_runner("run", programs, inputs, seconds)  # type: ignore[no-any-return]


def profile_program(program: bytes, inputs: Tensors, seconds: float) -> list[list[Event]]:
    """Return the events of several runs. A build without the event tracer has none."""
    return _in_runner("profile", [program], inputs, seconds)  # type: ignore[no-any-return]


def _in_runner(task: str, programs: Sequence[bytes], inputs: Tensors, seconds: float) -> Any:
    with TemporaryDirectory() as folder:
        given, result = Path(folder, "inputs"), Path(folder, "result")
        torch.save([tensor.clone() for tensor in inputs.values()], given)
        files = [Path(folder, f"{index}.pte") for index in range(len(programs))]
        for file, contents in zip(files, programs, strict=True):
            file.write_bytes(contents)
        arguments = runner.__file__, task, given, result, torch.get_num_threads(), seconds, *files
        command = [sys.executable, "-P", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise ExportError(_failure(done.stderr))
        return torch.load(result)


def _failure(log: str) -> str:
    if missing := re.search(r"kernel '([\w.:]+)' not found|Missing operator: \S+ ([\w.:]+)", log):
        return f"ExecuTorch has no kernel for the operation {missing[1] or missing[2]}"
    lines = [line for line in log.splitlines() if re.match(r"\[(?!cpuinfo|threadpool)", line)]
    return f"ExecuTorch fails ({' '.join(lines[:2] or log.splitlines()[-1:]):.300})"
