"""Three lossless ways to store a tensor, and choosing the smallest. See `docs/formats.md`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

PARTS = {"dense": ("",), "bitmask": (":values", ":bitmask"), "gaps": (":values", ":gaps")}
# Types whose bits may be stored as another. Not every release of safetensors knows the first five.
# The last two hold quantised weights, and a wider type then takes a block of 1x4 of those.
STORED_AS = {
    "complex32": torch.float16,
    "complex64": torch.float32,
    "complex128": torch.float64,
    "float8_e4m3fnuz": torch.uint8,
    "float8_e5m2fnuz": torch.uint8,
    "int8": torch.int32,
    "uint8": torch.int16,
}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SKIP = 255  # a gap byte that stands for 255 zeros, and for no value
_HEADER_BYTES = 100  # about what a second entry costs in the file's header


def encode_entry(tensor: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return what the manifest says of a tensor, and its parts by their names' suffixes."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    options: list[tuple[dict[str, str], str, dict[str, Tensor]]] = []
    if dtype not in STORED_AS or tensor.dtype in (torch.int8, torch.uint8):
        options.append(({}, *encode(tensor)))
    if dtype in STORED_AS and not tensor.nbytes % STORED_AS[dtype].itemsize:
        flat = tensor.detach().resolve_conj().flatten()
        flat = flat.clone() if flat.storage_offset() else flat.contiguous()
        options.append(({"dtype": dtype}, *encode(flat.view(STORED_AS[dtype]))))
    keys, coding, parts = min(options, key=lambda each: sum(t.nbytes for t in each[2].values()))
    return {"shape": list(tensor.shape), **keys, "coding": coding}, parts


def decode_entry(entry: Mapping[str, Any], parts: Mapping[str, Tensor]) -> Tensor:
    """Undo `encode_entry`. It raises `ValueError` if the parts don't fit the entry."""
    if "dtype" not in entry:
        return decode(entry["coding"], parts, entry["shape"])
    dtype, stored = getattr(torch, entry["dtype"]), STORED_AS[entry["dtype"]]
    size = math.prod(entry["shape"]) * dtype.itemsize // stored.itemsize
    if (flat := decode(entry["coding"], parts, [size])).dtype != stored:
        raise ValueError("its parts have the wrong type")
    return flat.view(dtype).view(entry["shape"])


def encode(tensor: Tensor) -> tuple[str, dict[str, Tensor]]:
    """Return the name of the tensor's smallest coding, and its parts by their names' suffixes."""
    tensor = tensor.detach().cpu().contiguous()
    if tensor.itemsize not in _INTEGERS or tensor.dtype == torch.bool:
        return "dense", {"": tensor}
    # Zeros are found by their bits, so that -0.0 is kept like any other value.
    bits = tensor.flatten().view(_INTEGERS[tensor.itemsize]).numpy()
    present = bits != 0
    count, bitmask_bytes = int(np.count_nonzero(present)), -(-len(bits) // 8)
    room = (len(bits) - count) * tensor.itemsize - _HEADER_BYTES
    if min(count, bitmask_bytes) >= room:
        return "dense", {"": tensor}

    positions = np.flatnonzero(present)
    values = {":values": torch.from_numpy(bits[positions]).view(tensor.dtype)}
    if count < bitmask_bytes:
        gaps = np.diff(positions, prepend=-1) - 1
        ends = np.cumsum(gaps // _SKIP + 1)
        code = np.full(ends[-1] if count else 0, _SKIP, dtype=np.uint8)
        code[ends - 1] = gaps % _SKIP
        if len(code) < bitmask_bytes:
            return "gaps", values | {":gaps": torch.from_numpy(code)}
    return "bitmask", values | {
        ":bitmask": torch.from_numpy(np.packbits(present, bitorder="little"))
    }


def coded_size(count: int, itemsize: int, density: float) -> int:
    """Return about how many bytes `encode` gives for a tensor with this share of non-zeros."""
    values = round(count * density)
    skips = values / math.expm1(min(density * _SKIP, 50)) if values else 0
    sparse = values * itemsize + min(count / 8, values + skips) + _HEADER_BYTES
    return min(count * itemsize, round(sparse))


def decode(coding: str, parts: Mapping[str, Tensor], shape: Sequence[int]) -> Tensor:
    """Undo `encode`. It raises `ValueError` if the parts don't fit the shape."""
    if coding == "dense":
        if list(parts[""].shape) != list(shape):
            raise ValueError("its shape isn't the declared one")
        return parts[""]

    values, index, size = parts[":values"], parts[f":{coding}"], math.prod(shape)
    if (index.dtype, index.ndim, values.ndim) != (torch.uint8, 1, 1) or values.itemsize > 8:
        raise ValueError("its parts have the wrong type")
    code = index.numpy()
    if coding == "bitmask":
        if len(code) != -(-size // 8):
            raise ValueError("its bitmask has the wrong length")
        positions = np.flatnonzero(np.unpackbits(code, bitorder="little").view(bool))
    else:
        is_value = code != _SKIP
        positions = np.cumsum(code + is_value, dtype=np.int64)[is_value] - 1
    if len(positions) != len(values) or (len(positions) and positions[-1] >= size):
        raise ValueError("its values don't match their positions")
    bits = torch.zeros(size, dtype=_INTEGERS[values.itemsize], device="cpu")
    bits.numpy()[positions] = values.view(bits.dtype).numpy()
    return bits.view(values.dtype).view(list(shape))
