"""Runs `.pte` files. It is a program of its own, since ExecuTorch ends the process on some errors,
and has one pool of threads for all its models, which the caller's own may be using.

Its arguments are a file with the inputs, a file for the results, the number of threads, the seconds
to spend on timing, and the models.
"""

import statistics
import sys
import time
from pathlib import Path

import torch


def main(given: str, result: str, threads: str, seconds: str, *files: str) -> None:
    import executorch.kernels.quantized  # noqa: F401, for roundings that XNNPACK didn't take
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime

    portable_lib._unsafe_reset_threadpool(int(threads))  # noqa: SLF001, nothing is loaded yet
    programs = [Runtime.get().load_program(Path(file)) for file in files]
    methods, inputs = [each.load_method("forward") for each in programs], torch.load(given)
    outputs = [[y.clone() for y in each.execute(inputs)] for each in methods]
    times: list[list[float]] = [[] for _ in methods]
    while float(seconds) and (len(times[0]) < 5 or sum(map(sum, times)) < float(seconds)):
        for method, own in zip(methods, times, strict=True):
            start = time.perf_counter()
            method.execute(inputs)
            own.append(time.perf_counter() - start)
    torch.save((outputs, [statistics.median(each) for each in times if each]), result)


if __name__ == "__main__":
    main(*sys.argv[1:])
