"""Which quantised layers can skip their zeros, and switching that on and off.

No layer is replaced for it. The weight's mode has a flag, and the kernel's layout is derived from
the stored integers at first use, so a file has no indices that could be damaged.
"""

from __future__ import annotations

import math
from dataclasses import replace

from torch import nn
from torch.nn import functional as F

from nni_compress.kernels.integer import operators, packing
from nni_compress.quantized.weight import QuantizedWeight


def zero_blocks(weight: QuantizedWeight) -> float:
    """Return the share of the blocks of 1x4 weights that are all zero."""
    is_set = F.pad(weight.decoded() != 0, (0, -weight.inputs % packing.QUAD))
    blocks = is_set.view(-1, packing.QUAD).any(1)
    return 1 - int(blocks.count_nonzero()) / blocks.numel()


def obstacle(weight: QuantizedWeight, layer: nn.Module | None = None) -> str | None:
    """Return the reason why the sparse kernel can't apply a weight, or None if it can."""
    if type(weight.format) not in packing.FORMATS:
        return f"the kernel doesn't have the format {weight.format.name}"
    if weight.mode.activations is None or weight.group_size is not None:
        return "it takes float inputs, and the sparse kernel for integers takes bytes"
    if weight.inputs > operators.MAX_INPUTS:
        return f"it has over {operators.MAX_INPUTS} inputs"
    if weight.ndim > 4 or math.prod(weight.shape[2:]) > 1 or max(getattr(layer, "stride", [1])) > 1:
        return "the kernel has only 1x1 convolutions in one or two dimensions, without a stride"
    if getattr(layer, "groups", 1) > 1:
        return "the kernel has no grouped convolutions"
    if weight.ndim > 2 and weight.mode.activations != "static":
        return "the kernel needs a static range for a convolution"
    return None


def set_sparse(weight: QuantizedWeight, is_sparse: bool) -> None:
    """The sparse kernel always gives floats."""
    changes = {"outputs_uint8": False} if is_sparse else {}
    weight.mode = replace(weight.mode, is_sparse=is_sparse, **changes)  # type: ignore[arg-type]
