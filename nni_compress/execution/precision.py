"""Keeping all of float32's digits, whatever the user allows their training to drop."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_PRODUCTS: list[Any] = [torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)]


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@contextmanager
def without_tf32() -> Iterator[None]:
    """Undo `torch.set_float32_matmul_precision`, with which products keep only three digits."""
    # Since 2.9 each backend has a setting too, and the common one can't be read if they disagree.
    own = [(each, each.fp32_precision) for each in _PRODUCTS if hasattr(each, "fp32_precision")]
    if own and all(setting in ("none", "ieee") for _, setting in own):
        yield
        return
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


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """For our own arithmetic, which also ignores the caller's autocast."""
    with without_tf32(), torch.autocast(device.type, enabled=False):
        yield
