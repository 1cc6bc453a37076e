"""Rules for norms whose statistics span the channels."""

from __future__ import annotations

from nni_compress.graph.call import Call
from nni_compress.graph.groups import Role, Span
from nni_compress.graph.identities import along, labelled_axes
from nni_compress.graph.record import Extent, Size, any_nonzero
from nni_compress.graph.rules.registry import adapter_rule, rule
from nni_compress.layers.layout import Axis
from nni_compress.layers.norms import SpanningNormAdapter


@adapter_rule(SpanningNormAdapter)
def _spanning_norm(call: Call) -> None:
    """Note the channels as a `Span`. Within heads, the norm only holds each head's width."""
    x, adapter = call.input, SpanningNormAdapter(call.module)
    labels = call.labels(x)
    dim = adapter.channel_dim(x, labelled_axes(labels))
    why = f"the {adapter.title} {call.scope or 'in forward'!r} spans them"
    if labels is None or labelled_axes(labels) != [dim] or adapter.weight is None:
        spanned = range(1, x.ndim) if adapter.is_response_norm else [dim]
        _pass_held(call, list(spanned), f"{why}, and can't take in another width")
        return

    ids = labels.ravel()
    for tensor in call.state:
        axis = Axis(list(tensor.shape).index(len(ids)))
        call.ids.merge(ids, call.own_ids(call.parameter(tensor), axis, Role.FOLLOWS))
    for value in vars(call.module).values():
        for size in value if isinstance(value, tuple | list) else [value]:
            if isinstance(size, Size) and size == len(ids):
                call.record.note_size(size, Extent(ids))
    # With identities of their own, the layers that read this norm can be told from the others.
    call.ids.merge(ids, outputs := call.ids.new(len(ids)))
    is_zero = ~any_nonzero(x.detach(), Axis(dim))
    span = Span(call.scope, adapter, adapter.behaviour(x), dim - x.ndim, ids, outputs, is_zero, why)
    call.record.spans.append(span)
    call.label_output(along(outputs, dim, x.ndim))


@rule("layer_norm rms_norm")
def _layer_norm(call: Call) -> None:
    """Outside a module that we know, nothing could take in a new width."""
    shape = call.arg(1, "normalized_shape")
    spanned = 1 if isinstance(shape, int) else len(shape)
    kind = "LayerNorm" if call.name == "layer_norm" else "RMSNorm"
    why = f"the {kind} {call.scope or 'in forward'!r} spans them"
    _pass_held(call, list(range(-spanned, 0)), why)


def _pass_held(call: Call, axes: list[int], why: str) -> None:
    labels = call.labels(call.input)
    held = call.hold(labels, axes, why)
    # The output gets the labels even if they were pinned, so that channels that are added to it
    # later are reported as pinned for the same reason.
    call.label_output(call.varying(labels if held is None else held))
