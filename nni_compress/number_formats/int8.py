"""Eight-bit integers."""

import torch
from torch import Tensor

from nni_compress.number_formats.integer import SymmetricInteger


class Int8(SymmetricInteger):
    name, bits = "int8", 8
    low, high = -127, 127

    def round_tokens(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Use all 256 bytes, as `compressed-tensors` defines it. vLLM's kernel leaves out -128."""
        scales = (x.abs().amax(1, keepdim=True) / 127.5).clamp(min=torch.finfo(x.dtype).tiny)
        return (x / scales).round_().clamp_(-128, 127), scales
