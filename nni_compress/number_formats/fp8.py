"""Eight-bit floats with four bits of exponent, which GPUs multiply since NVIDIA's Ada."""

from __future__ import annotations

import torch
from torch import Tensor

from nni_compress.number_formats.base import Format

E4M3 = torch.float8_e4m3fn
_LARGEST, _TINY = torch.finfo(E4M3).max, torch.finfo(torch.float32).tiny
_SIGN = 128


class Fp8(Format):
    """A code counts the floats from zero. The stored bytes are the floats themselves."""

    name, bits = "fp8", 8
    low, high = -126, 126

    def fit(self, weight: Tensor, importance: Tensor | None = None) -> Tensor:
        return (self.grouped(weight).abs().amax(2) / _LARGEST).clamp(min=_TINY)

    def affine(self, parameters: Tensor) -> tuple[Tensor, None]:
        return parameters, None

    def round(self, x: Tensor) -> Tensor:
        return self.unpack(self.as_element(x).view(torch.uint8), x.shape[-1]).to(x.dtype)

    def levels(self, codes: Tensor) -> Tensor:
        return self.pack(codes).view(E4M3).float()

    def snap(self, x: Tensor) -> Tensor:
        return self.as_element(x).to(x.dtype)

    def as_element(self, x: Tensor) -> Tensor:
        """Return the nearest levels in torch's own type, whose cast would overflow to NaN."""
        return x.clamp(-_LARGEST, _LARGEST).to(E4M3)

    def pack(self, codes: Tensor) -> Tensor:
        return (codes.abs().to(torch.uint8) | (codes < 0).to(torch.uint8) * _SIGN).contiguous()

    def unpack(self, packed: Tensor, inputs: int) -> Tensor:
        magnitudes = (packed & (_SIGN - 1)).to(torch.int8)
        return magnitudes.where(packed < _SIGN, -magnitudes)

    def unpack_levels(self, packed: Tensor, inputs: int) -> Tensor:
        return packed.view(E4M3).float()
