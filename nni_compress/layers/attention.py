"""What the projections of `nn.MultiheadAttention` see. They fire no hooks of their own."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from nni_compress.layers.shrunk_attention import input_projections


def projection_activation(
    attention: nn.MultiheadAttention,
    attribute: str,
    side: str,
    call: tuple[tuple[Any, ...], dict[str, Any], Any],
) -> Tensor:
    """The `"inputs"` or `"outputs"` of one projection, from a call of its attention layer.

    Args:
        attribute: The projection's weight; `out_proj`'s is plain `"weight"`.
        call: The arguments, keyword arguments and result of the layer's `forward`.
    """
    args, kwargs, result = call
    if attribute == "weight":
        return result[0] if side == "outputs" else _mixed_heads(attention, args, kwargs)

    given = inspect.signature(attention.forward).bind(*args, **kwargs).arguments
    inputs = [given[name].flatten(0, -2) for name in ("query", "key", "value")]
    projections = input_projections(attention)
    if attribute != "in_proj_weight":
        index = "qkv".index(attribute[0])
        if side == "inputs":
            return inputs[index]  # type: ignore[no-any-return]
        return F.linear(inputs[index], *projections[index])
    if side == "inputs":
        return torch.cat(inputs)
    # In cross-attention there are more or fewer queries than keys: repeat the shorter to fit.
    samples = torch.arange(max(map(len, inputs)), device=inputs[0].device)
    outputs = (F.linear(x, *pair) for x, pair in zip(inputs, projections, strict=True))
    return torch.cat([part[samples % len(part)] for part in outputs], dim=1)


class _Forward(nn.Module):
    """Calls a layer's `forward` without firing its hooks."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer.forward(*args, **kwargs)


def _mixed_heads(
    attention: nn.MultiheadAttention, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    """Run the layer again, without dropout, and with the identity as its output projection."""
    weight = attention.out_proj.weight
    identity = {
        "layer.out_proj.weight": torch.eye(weight.shape[1]).to(weight),
        "layer.out_proj.bias": weight.new_zeros(weight.shape[1]),
    }
    training, attention.training = attention.training, False
    try:
        heads: Tensor = functional_call(_Forward(attention), identity, args, kwargs)[0]
    finally:
        attention.training = training
    return heads
