"""Runs `.pte` files. It is a program of its own, since ExecuTorch ends the process on some errors,
and has one pool of threads for all its models, which the caller's own may be using.

Its arguments are `run` or `profile`, a file with the inputs, a file for the results, the number of
threads, the seconds to spend on timing, and the models.
"""

import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_PROFILED_RUNS = 5, 20


def run(runtime: Any, inputs: list[Tensor], seconds: float, *files: Path) -> Any:
    """Return each model's outputs, and its median time if there are any seconds to spend."""
    programs = [runtime.load_program(file) for file in files]
    methods = [each.load_method("forward") for each in programs]
    outputs = [[y.clone() for y in each.execute(inputs)] for each in methods]
    times: list[list[float]] = [[] for _ in methods]
    while seconds and (len(times[0]) < 5 or sum(map(sum, times)) < seconds):
        for method, own in zip(methods, times, strict=True):
            start = time.perf_counter()
            method.execute(inputs)
            own.append(time.perf_counter() - start)
    return outputs, [statistics.median(each) for each in times if each]


def profile(runtime: Any, inputs: list[Tensor], seconds: float, file: Path) -> Any:
    """Return the name and the time of each event, for each run after the first."""
    from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

    program = runtime.load_program(file, enable_etdump=True)
    method, count, end = program.load_method("forward"), 0, time.perf_counter() + seconds
    while count < _PROFILED_RUNS[0] or (count < _PROFILED_RUNS[1] and time.perf_counter() < end):
        method.execute(inputs)
        count += 1
    dump = file.with_suffix(".etdump")
    program.write_etdump_result_to_file(str(dump), str(file.with_suffix(".debug")))
    blocks = deserialize_from_etdump_flatcc(dump.read_bytes()).run_data if dump.exists() else []
    runs = ([each.profile_event for each in block.events] for block in blocks[1 - count :])
    return [
        [(e.name or e.delegate_debug_id_str, e.end_time - e.start_time) for e in r] for r in runs
    ]


def main(task: str, given: str, result: str, threads: str, seconds: str, *files: str) -> None:
    import executorch.kernels.quantized  # noqa: F401, for roundings that XNNPACK didn't take
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime

    portable_lib._unsafe_reset_threadpool(int(threads))  # noqa: SLF001, nothing is loaded yet
    work = profile if task == "profile" else run
    torch.save(work(Runtime.get(), torch.load(given), float(seconds), *map(Path, files)), result)


if __name__ == "__main__":
    main(*sys.argv[1:])
