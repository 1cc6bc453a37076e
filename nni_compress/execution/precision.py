"""Computing in full float32, even where the user has allowed TF32 or autocast for training."""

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
    """Turn off TF32 matrix products, which keep only three decimal digits, inside the block."""
    # Since torch 2.9 each backend has its own setting too. The common setting can't be read while
    # the two disagree, so we align them first.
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
    """Turn off both TF32 and the caller's autocast inside the block."""
    with without_tf32(), torch.autocast(device.type, enabled=False):
        yield
