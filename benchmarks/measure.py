"""Timing and peak memory, shared by the benchmarks. Memory is read from Linux's /proc."""

import multiprocessing
import platform
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch


def describe_machine():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = cpu[1] if cpu else platform.machine()
    return f"{name}, {torch.get_num_threads()} thread(s), torch {torch.__version__}"


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def time_and_memory(function):
    """The result of one call, its seconds, and how far resident memory rose during it."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the recorded peak
    before, start = resident("VmRSS"), time.perf_counter()
    result = function()
    return result, time.perf_counter() - start, resident("VmHWM") - before


def in_new_process(function, *args):
    """Call a function where no earlier work has left memory for it to reuse."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def interleaved(functions, rounds, calls=1):
    """The median seconds per call of each function. Taking turns evens out the machine's drift."""
    times = {name: [] for name in functions}
    for _ in range(rounds + 1):
        for name, function in functions.items():
            start = time.perf_counter()
            for _ in range(calls):
                function()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def verdict(is_met):
    return "met" if is_met else "MISSED"
