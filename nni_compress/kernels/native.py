"""What the C kernels have in common: finding them, and running them on torch's threads."""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

# Floats in a SIMD vector, by torch's CPU capability, so ATEN_CPU_CAPABILITY limits our kernels too.
_LANES = {"DEFAULT": 4, "AVX2": 8}
_library = torch.library.Library("nni_compress", "DEF")


def compiled_kernel(name: str) -> ModuleType | None:
    """Return a kernel's extension, or None if the package was installed without a compiler."""
    try:
        return importlib.import_module(f"nni_compress.kernels.{name}._kernel")
    except ImportError:
        return None


@functools.cache
def thread_pool() -> int:
    """Return the address of `GOMP_parallel`, which runs work on torch's threads, or 0 if absent."""
    try:
        function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def threads_for(shares: int) -> int:
    """Return how many threads to use for work that is worth this many more than one."""
    return min(torch.get_num_threads(), 1 + shares) if thread_pool() else 1


@functools.cache
def lanes() -> int:
    """Return the widest SIMD vector that a kernel may use, in floats."""
    return _LANES.get(torch.backends.cpu.get_cpu_capability(), 16)


def as_operator(function: Callable[..., Any], shape_only: Callable[..., Any]) -> Any:
    """Register a function as a custom operator, which `torch.compile` doesn't trace into.

    We do that by hand, as the overhead of `torch.library.custom_op` shows in a call on one token.
    """
    name = function.__name__.lstrip("_")
    _library.define(torch.library.infer_schema(function, op_name=name, mutates_args=()))
    _library.impl(name, function, "CPU")
    _library.impl(name, shape_only, "Meta")
    return getattr(torch.ops.nni_compress, name).default
