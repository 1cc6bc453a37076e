"""Rules for attention that runs as a single operation. Only whole heads can be cut."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from nni_compress.graph.call import Call
from nni_compress.graph.identities import Labels, State, along
from nni_compress.graph.record import Extent
from nni_compress.graph.rules.broadcast import Operand, line_up, meet, trailing
from nni_compress.graph.rules.registry import rule
from nni_compress.layers.layout import Axis
from nni_compress.layers.shrunk_attention import ShrunkMultiheadAttention


@rule("scaled_dot_product_attention")
def _scaled_dot_product(call: Call) -> None:
    """Merge the heads of the query, key, value and mask, and give them to the output.

    With grouped-query attention, a key head is merged with all the query heads that share it.
    """
    query, key, value = (call.arg(i, name) for i, name in enumerate(["query", "key", "value"]))
    mask, ndim = call.arg(3, "attn_mask"), call.output.ndim
    why = f"{call.place} sums over them"
    shares_keys = call.kwargs.get("enable_gqa") and key.shape[-3] != query.shape[-3]

    def operand(tensor: Tensor, held: list[int]) -> Operand:
        labels = call.held(tensor, [axis for axis in held if -axis <= tensor.ndim], why)
        is_shared = shares_keys and tensor is not query and tensor is not mask
        if is_shared and labels is not None and labels.shape[-3] > 1:
            labels = labels.repeat(query.shape[-3] // tensor.shape[-3], -3)
        dims = trailing(tensor.ndim, ndim)
        return line_up(
            tensor, labels, [None if i - ndim in held else d for i, d in enumerate(dims)]
        )

    parts = [operand(tensor, [-2, -1]) for tensor in (query, key, mask) if tensor is not None]
    if shares_keys and key.shape[-3] == 1:
        parts[0].labels = call.hold(parts[0].labels, [-3], "they share a single key head")
    if parts[0].labels is not None:
        call.ids.named.append((parts[0].labels, "heads"))
    values = operand(value, [-2])
    labels = meet(call, [*parts, values])
    if labels is not None and values.labels is not None:
        # The attention weights sum to one, so a constant value channel gives a constant output.
        labels = call.ids.with_state(labels, call.ids.state(values.labels))
    call.label_output(labels)


@rule("multi_head_attention_forward shrunk_attention")
def _multihead(call: Call) -> None:
    """Describe a whole `nn.MultiheadAttention`: its input projections, heads and `out_proj`."""
    layer, mask = call.module, call.kwargs.get("attn_mask")
    if type(layer) not in (nn.MultiheadAttention, ShrunkMultiheadAttention):
        return  # shrinking can't replace a subclass by a ShrunkMultiheadAttention
    assert isinstance(layer, nn.MultiheadAttention)
    separate = [layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight]
    projections = separate if layer.in_proj_weight is None else [layer.in_proj_weight]
    is_plain = layer.bias_k is None and not layer.add_zero_attn and (mask is None or mask.ndim == 2)
    if not is_plain or not all(map(call.ref, [*projections, layer.out_proj.weight])):
        return

    heads = _heads(call, layer, projections)
    out_proj = call.parameter(layer.out_proj.weight)
    call.read_ids(heads.ravel(), out_proj, Axis(1))
    output, weights = call.output
    call.label_output(
        along(call.new_channels(out_proj, Axis(0), layer.out_proj.bias), -1, output.ndim), output
    )
    if weights is not None and weights.ndim == 4 and call.name == "shrunk_attention":
        call.label_output(along(heads[:, 0], 1, 4), weights)
    elif weights is not None:
        # The returned attention weights change if a head is cut, so any use of them pins the heads.
        why = f"the attention weights of {call.scope or 'the model'!r} are used"
        call.record.summaries[weights] = heads, why


def _heads(call: Call, layer: nn.MultiheadAttention, projections: Sequence[Tensor]) -> Labels:
    """Describe the query, key and value projections, and merge the rows of each head.

    Returns:
        The identities of the channels that `out_proj` receives, as `[heads, head_dim]`.
    """
    refs = [call.parameter(weight) for weight in projections]
    for tensor, ref in zip(call.args[:3], refs * (3 // len(refs)), strict=True):
        call.read(tensor, -1, ref, Axis(1))
    rows = np.concatenate([call.new_channels(ref, Axis(0), None) for ref in refs])
    is_live = call.ids.state(rows) == State.VARYING
    if layer.in_proj_bias is not None:
        call.attach(layer.in_proj_bias, rows)
        is_live |= (layer.in_proj_bias != 0).cpu().numpy()

    grid = rows.reshape(3, int(layer.num_heads), -1)
    heads = call.ids.tie(call.ids.tie(grid, 0), 2).ravel()
    call.ids.named.append((heads, "heads"))
    call.record.note_size(layer.num_heads, Extent(heads))
    values_live = is_live.reshape(grid.shape)[2]
    return call.ids.with_state(grid[2], np.where(values_live, State.VARYING, State.CONSTANT))
