"""Hashing tensors. Stored files hold these hashes, so the bytes that go in must never change."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor


def bytes_of(tensor: Tensor) -> memoryview:
    """Return a tensor's elements in row-major order, without a copy if they lie so already."""
    flat = tensor.detach().cpu().to_dense().flatten()
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data if flat.numel() else memoryview(b"")


def sha256(parts: Iterable[Tensor | str | bytes]) -> str:
    """Return the hash of the parts, one after the other."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(bytes_of(part))
        else:
            digest.update(part.encode() if isinstance(part, str) else part)
    return digest.hexdigest()
