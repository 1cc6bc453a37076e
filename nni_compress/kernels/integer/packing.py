"""How integer weights are stored, and how they are laid out for the kernel.

*Codes* are the stored form: a row for each output, of int8, or of uint8 that each hold two 4-bit
numbers in two's complement, the first in the low half. They are the same on every machine.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.weak import WeakIdKeyDictionary

from nni_compress.kernels.sparse.packing import Packed, pack

_Value = TypeVar("_Value")
QUAD = 4  # weights that the kernels multiply at a time
_DERIVED = WeakIdKeyDictionary()


def to_codes(integers: Tensor, bits: int) -> Tensor:
    integers = integers.to(torch.int8).contiguous()
    if bits == 8:
        return integers
    nibbles = F.pad(integers, (0, integers.shape[-1] % 2)).view(torch.uint8) & 15
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def to_integers(codes: Tensor, inputs: int) -> Tensor:
    """Undo `to_codes`."""
    if codes.dtype == torch.int8:
        return codes
    halves = torch.stack([codes << 4, codes], -1).to(torch.int8) >> 4
    return halves.flatten(-2)[..., :inputs]


def to_floats(codes: Tensor, scales: Tensor, inputs: int) -> Tensor:
    """Return the float32 rows that codes stand for, given a scale for each group of each row."""
    groups: Tensor = to_integers(codes, inputs).unflatten(-1, (scales.shape[-1], -1))
    return (groups * scales.float()[..., None]).flatten(-2)


def to_panels(runs: Tensor, lanes: int, panel: int) -> tuple[Tensor, Tensor]:
    """Return the panels that convolution.h describes, and the sum of each output's weights.

    Args:
        runs: int8 of `[outputs, runs, weights in a run]`.
    """
    runs = F.pad(runs, (0, -runs.shape[2] % QUAD, 0, 0, 0, -len(runs) % lanes))
    quads = runs.contiguous().view(torch.int32).flatten(1)
    panels = torch.cat([each.T.flatten() for each in quads.split(panel)])
    return panels, runs.sum((1, 2), dtype=torch.int32)


def as_words(codes: Tensor, inputs: int) -> Tensor:
    """Return an int32 for each four adjacent weights of a row. It is 0 only if all four are."""
    return F.pad(to_integers(codes, inputs), (0, -inputs % QUAD)).contiguous().view(torch.int32)


def to_quads(codes: Tensor, inputs: int) -> tuple[Packed, Tensor]:
    """Return the layout for the sparse kernel, and the sum of each output's weights."""
    return pack(as_words(codes, inputs)), to_integers(codes, inputs).sum(1, dtype=torch.int32)


def derived(sources: Sequence[Tensor], purpose: Hashable, build: Callable[[], _Value]) -> _Value:
    """Return what `build` returns, and keep it until a source changes or the first one is freed."""
    first = sources[0]
    known: dict[Any, Any] = _DERIVED.setdefault(first.untyped_storage(), {})
    key = purpose, first.storage_offset(), first.shape
    state = [(each.data_ptr(), each.is_inference() or each._version) for each in sources]
    if key not in known or known[key][0] != state:
        with torch.inference_mode(False), torch.no_grad():
            known[key] = state, build()
    value: _Value = known[key][1]
    return value


def forget_derived(source: Tensor) -> None:
    """Drop what was derived from a tensor. Changes in inference mode don't show in its version."""
    _DERIVED.pop(source.untyped_storage(), None)
