"""The adapter for `nn.MultiheadAttention`.

This layer applies its projections through one function, so they fire no hooks of their own. What
they receive and produce is worked out here from the call of the whole layer.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from nni_compress.execution.modes import disable_fused_paths
from nni_compress.execution.torch_private import disable_fused_attention
from nni_compress.layers.adapter import LayerAdapter, host_of
from nni_compress.layers.calls import LayerInput, ModuleCall
from nni_compress.layers.layout import Kind, WeightLayout
from nni_compress.layers.shrunk_attention import ShrunkMultiheadAttention, input_projections

_PACKED = "in_proj_weight"  # the projections of the queries, keys and values, stacked
_OUTPUT = "weight"  # that of the child `out_proj`


class AttentionAdapter(LayerAdapter):
    type_names = ("MultiheadAttention",)
    kind = Kind.FILTERS
    is_matrix = True
    runs_children = True

    def fits(self) -> bool:
        return isinstance(self.module, nn.MultiheadAttention)

    def weights(self) -> list[WeightLayout]:
        if self.module.in_proj_weight is not None:
            return [WeightLayout(_PACKED, self.kind, self.present("in_proj_bias"))]
        return [WeightLayout(f"{part}_proj_weight", self.kind) for part in "qkv"]

    def sizes(self) -> dict[str, int]:
        widths = [weight.shape[1] for weight, _ in input_projections(self.module)]
        return dict(zip(["embed_dim", "kdim", "vdim"], widths, strict=True))

    def after_edit(self, model: nn.Module, *, is_resized: bool) -> None:
        """Switch to our subclass, since torch's class must be as wide inside as outside."""
        if is_resized:
            self._use_subclass(model)

    def expose_products(self, model: nn.Module) -> None:
        if self.module.bias_k is None and not self.module.add_zero_attn:
            self._use_subclass(model)

    def _use_subclass(self, model: nn.Module) -> None:
        if type(self.module) is nn.MultiheadAttention:
            self.module.__class__ = ShrunkMultiheadAttention
            disable_fused_attention(self.module)
            disable_fused_paths(model, [self.module])

    def input_of(self, attribute: str, call: ModuleCall) -> LayerInput:
        if attribute == _OUTPUT:
            return LayerInput(_mixed_heads(self.module, call))
        inputs = self._inputs(call)
        if attribute == _PACKED:
            return packed_input(inputs)
        return LayerInput(inputs["qkv".index(attribute[0])])

    def output_of(self, attribute: str, call: ModuleCall) -> Tensor:
        if attribute == _OUTPUT:
            return call.result[0]  # type: ignore[no-any-return]
        inputs, projections = self._inputs(call), input_projections(self.module)
        if attribute != _PACKED:
            index = "qkv".index(attribute[0])
            return F.linear(inputs[index], *projections[index])
        outputs = [F.linear(x, *pair) for x, pair in zip(inputs, projections, strict=True)]
        if all(each.shape == outputs[0].shape for each in outputs):
            return torch.cat(outputs, dim=-1)
        # Cross-attention has more or fewer queries than keys, so the shorter side is repeated.
        rows = [each.flatten(0, -2) for each in outputs]
        samples = torch.arange(max(map(len, rows)), device=rows[0].device)
        return torch.cat([each[samples % len(each)] for each in rows], dim=1)

    def _inputs(self, call: ModuleCall) -> list[Tensor]:
        given = inspect.signature(self.module.forward).bind(*call.args, **call.kwargs).arguments
        return [given["query"], given["key"], given["value"]]


def packed_input(inputs: Sequence[Tensor]) -> LayerInput:
    """Return the samples that the stacked projection sees, given the queries, keys and values."""
    if all(x.shape == inputs[0].shape and x.equal(inputs[0]) for x in inputs):
        return LayerInput(inputs[0])
    return LayerInput(torch.cat([x.flatten(0, -2) for x in inputs]))


class _Forward(nn.Module):
    """Calls a layer's `forward` without firing its hooks."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer.forward(*args, **kwargs)


def _mixed_heads(attention: nn.MultiheadAttention, call: ModuleCall) -> Tensor:
    """Return the concatenated heads, which are the input of the output projection.

    We get them by running the layer again, without dropout, with the identity as that projection.
    """
    weight = attention.out_proj.weight
    identity = {
        "layer.out_proj.weight": torch.eye(weight.shape[1]).to(weight),
        "layer.out_proj.bias": weight.new_zeros(weight.shape[1]),
    }
    training, attention.training = attention.training, False
    try:
        heads: Tensor = functional_call(
            _Forward(attention), identity, call.args, dict(call.kwargs)
        )[0]
    finally:
        attention.training = training
    return heads


def is_batch_first(model: nn.Module, name: str, *, inside_attention: bool) -> bool | None:
    """Tell whether the batch comes before the sequence in a layer's input, or None if we can't.

    Args:
        inside_attention: Whether an attention layer's input is taken from inside its `forward`,
            which has brought it into the order that it works in.
    """
    host = host_of(model, name)
    if isinstance(host, nn.MultiheadAttention):
        return (
            isinstance(host, ShrunkMultiheadAttention)
            if inside_attention
            else bool(host.batch_first)
        )
    parent = model.get_submodule(name.rpartition(".")[0])
    if isinstance(parent, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
        return bool(parent.self_attn.batch_first)
    flags = {
        vars(module)["batch_first"] for module in model.modules() if "batch_first" in vars(module)
    }
    return True if flags == {True} else None
