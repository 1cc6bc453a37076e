"""Computing in full float32, even where the user has allowed TF32 or autocast for training."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_PRODUCTS: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@contextmanager
def without_tf32() -> Iterator[None]:
    """Turn off TF32 matrix products, which keep only three decimal digits, inside the block."""
    # Each backend has its own setting too. The common one can't be read while the two disagree.
    if all(each.fp32_precision in ("none", "ieee") for each in _PRODUCTS):
        yield
        return
    own = [(each, _own_setting(each)) for each in _PRODUCTS]
    for library, _ in own:
        library.fp32_precision = "ieee"
    common = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(common)
        for library, setting in own:
            library.fp32_precision = setting


def _own_setting(backend: Any) -> str:
    """Return a backend's precision, or "none" if it just follows `torch.backends.fp32_precision`.

    Reading it gives the inherited value, and writing that back would pin it. So we change the
    general setting for a moment, and see whether the backend follows.
    """
    general: Any = torch.backends
    before, setting = general.fp32_precision, backend.fp32_precision
    general.fp32_precision = "tf32" if setting == "ieee" else "ieee"
    follows = backend.fp32_precision != setting
    general.fp32_precision = before
    return "none" if follows else str(setting)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off both TF32 and the caller's autocast inside the block."""
    with without_tf32(), torch.autocast(device.type, enabled=False):
        yield
