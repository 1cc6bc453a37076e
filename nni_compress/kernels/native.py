"""What the C kernels have in common: finding them, and running them on torch's threads."""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

# As in common.h. The later, the faster.
INSTRUCTION_SETS = ("portable", "avx2", "avx512", "avx_vnni", "avx512_vnni", "arm_dot")
# Floats in a SIMD vector, by torch's CPU capability, so ATEN_CPU_CAPABILITY limits our kernels too.
_LANES = {"DEFAULT": 4, "AVX2": 8}
_CPU = torch.device("cpu")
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


def usable_sets(kernel: ModuleType | None) -> list[int]:
    """Return the indices of a kernel's instruction sets that this CPU has and torch allows."""
    lanes = _LANES.get(torch.backends.cpu.get_cpu_capability(), 16)
    found = {} if kernel is None else {i: kernel.geometry(i) for i in range(len(INSTRUCTION_SETS))}
    return [index for index, sizes in found.items() if sizes and sizes[0] <= lanes]


class Launch:
    """A call of a kernel with all settled but the addresses of the input and the output.

    Settling those takes longer than the product of one token does, so layers keep their latest.

    Args:
        shares: How many more threads than one the work is worth.
        result: The output's shape and dtype.
    """

    def __init__(
        self,
        function: Any,
        instructions: int | None,
        shares: int,
        result: tuple[Sequence[int], torch.dtype],
        tensors: Sequence[Tensor | None],
        sizes: Sequence[int],
    ) -> None:
        self._function, self._instructions, self._pool = function, instructions, thread_pool()
        self._threads = 1 + shares if self._pool else 1
        self._shape, self._dtype = tuple(result[0]), result[1]
        self._layout = torch.contiguous_format
        self._tensors = tensors  # so that their addresses stay valid
        self._fixed = *(0 if each is None else each.data_ptr() for each in tensors), *sizes

    def for_images(self) -> Launch:
        """Take and return images with their channels second, which saves the caller two views."""
        images, *pixels, channels = self._shape
        self._shape, self._layout = (images, channels, *pixels), torch.channels_last
        return self

    def __call__(self, x: Tensor | None, y: Tensor | None = None) -> Tensor | None:
        """Return the output for an input of the settled shape, or None if it can't be rounded."""
        x = x if x is None else x.contiguous(memory_format=self._layout)
        if y is None:  # torch parses separate sizes twice as fast as a `Size`
            y = torch.empty(
                *self._shape, dtype=self._dtype, device=_CPU, memory_format=self._layout
            )
        call = self._instructions, min(torch.get_num_threads(), self._threads), self._pool
        addresses = 0 if x is None else x.data_ptr(), y.data_ptr()
        return None if self._function(*call, *addresses, *self._fixed) is False else y


def as_operator(function: Callable[..., Any], shape_only: Callable[..., Any]) -> Any:
    """Register a function as a custom operator, which `torch.compile` doesn't trace into.

    We do that by hand, as the overhead of `torch.library.custom_op` shows in a call on one token.
    """
    name = function.__name__.lstrip("_")
    _library.define(torch.library.infer_schema(function, op_name=name, mutates_args=()))
    _library.impl(name, function, "CompositeExplicitAutograd")
    _library.impl(name, shape_only, "Meta")
    return getattr(torch.ops.nni_compress, name).default
