"""A subclass of `nn.MultiheadAttention` that can have fewer heads than fill its width."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import handle_torch_function, has_torch_function


class ShrunkMultiheadAttention(nn.MultiheadAttention):
    """Takes the same arguments as its parent, but `num_heads * head_dim` may be any width."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        is_batched = query.ndim == 3
        inputs = [query, key, value]
        if not is_batched:
            inputs = [x[None] for x in inputs]
        elif not self.batch_first:
            inputs = [x.transpose(0, 1) for x in inputs]
        output, weights = shrunk_attention(
            *inputs,
            layer=self,
            key_padding_mask=key_padding_mask,
            attn_mask=attn_mask,
            need_weights=need_weights,
            is_causal=is_causal,
        )
        if weights is not None:
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if is_batched else weights[0]
        if not is_batched:
            return output[0], weights
        return output if self.batch_first else output.transpose(0, 1), weights


def input_projections(layer: nn.MultiheadAttention) -> list[tuple[Tensor, Tensor | None]]:
    """Return the weight and the bias that make the queries, the keys and the values."""
    separate = layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight
    weights = separate if layer.in_proj_weight is None else layer.in_proj_weight.chunk(3)
    biases = [None] * 3 if layer.in_proj_bias is None else layer.in_proj_bias.chunk(3)
    return list(zip(weights, biases, strict=True))


def shrunk_attention(*inputs: Tensor, **settings: Any) -> tuple[Tensor, Tensor | None]:
    """Call `attend` as one operation, so that a trace sees it as it sees torch's attention."""
    if has_torch_function(inputs) and not torch.compiler.is_compiling():
        return handle_torch_function(shrunk_attention, inputs, *inputs, **settings)
    return attend(*inputs, **settings)


def attend(
    *inputs: Tensor,
    layer: nn.MultiheadAttention,
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    need_weights: bool,
    is_causal: bool,
) -> tuple[Tensor, Tensor | None]:
    """Compute attention over queries, keys and values of `[batch, sequence, width]`."""
    query, key, value = (
        F.linear(x, *projection).unflatten(-1, (-1, layer.head_dim)).transpose(1, 2)
        for x, projection in zip(inputs, input_projections(layer), strict=True)
    )
    if is_causal and attn_mask is None:
        attn_mask = query.new_full((query.shape[2], key.shape[2]), -math.inf).triu(1)
    bias = None if attn_mask is None else _additive(attn_mask, query)
    if bias is not None and bias.ndim == 3:
        bias = bias.unflatten(0, (query.shape[0], -1))
    if key_padding_mask is not None:
        padding = _additive(key_padding_mask, query).view(-1, 1, 1, key.shape[2])
        bias = padding if bias is None else bias + padding

    dropout, weights = layer.dropout if layer.training else 0.0, None
    if need_weights:
        scores = query @ key.mT / math.sqrt(layer.head_dim)
        weights = F.dropout((scores if bias is None else scores + bias).softmax(-1), dropout)
        heads = weights @ value
    else:
        heads = F.scaled_dot_product_attention(query, key, value, bias, dropout)
    mixed = heads.transpose(1, 2).flatten(2)
    return F.linear(mixed, layer.out_proj.weight, layer.out_proj.bias), weights


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)
