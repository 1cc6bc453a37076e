"""Rules for operations that pick or write elements by position: indexing, gathers and scatters."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nni_compress.execution.batches import tensors_in
from nni_compress.graph.call import Call
from nni_compress.graph.identities import Labels, labelled_axes
from nni_compress.graph.record import heads_in
from nni_compress.graph.rules.broadcast import line_up, meet
from nni_compress.graph.rules.registry import rule


@rule("narrow index_select")
def _pick(call: Call) -> None:
    call.label_output(
        call.held(call.input, [call.arg(1, "dim")], f"{call.place} picks them by position")
    )


def _indexed(call: Call) -> Labels | None:
    """Return the labels of `tensor[index]`, after holding each axis that isn't taken whole."""
    tensor, index = call.args[:2]
    given = index if isinstance(index, tuple) else (index,)
    items: list[Any] = [
        torch.as_tensor(item) if isinstance(item, list | np.ndarray) else item for item in given
    ]
    spans = [_span(item) for item in items]
    held: list[int] = []
    same_on_labels: list[Any] = []  # the same index, adapted to labels of size 1 on the held axes
    labels, axis = call.labels(tensor), 0
    for item, span in zip(items, spans, strict=True):
        if axis in labelled_axes(labels) and _follows_heads(item):
            call.record.note_config_sizes(call.scope, (item.start, item.stop))
            same_on_labels.append(item)
            axis += 1
            continue
        if item is Ellipsis:
            axis += tensor.ndim - sum(spans)
        elif span and not (isinstance(item, slice) and _is_whole(item, tensor.shape[axis])):
            held += range(axis, axis + span)
        axis += span
        if isinstance(item, Tensor):
            shape = (1,) if item.dtype == torch.bool else (1,) * item.ndim
            same_on_labels += [torch.zeros(shape, dtype=torch.long, device="cpu")] * span
        else:
            same_on_labels.append(slice(None) if isinstance(item, slice) else 0 if span else item)
    labels = call.held(
        tensor, held, f"indexing in {call.scope or 'forward'!r} picks them by position"
    )
    return (
        None
        if labels is None
        else torch.tensor(labels, device="cpu")[tuple(same_on_labels)].numpy()
    )


def _span(item: Any) -> int:
    """Return how many of the tensor's axes one item of an index applies to."""
    if isinstance(item, Tensor) and item.dtype == torch.bool:
        return item.ndim
    return 0 if item is None or item is Ellipsis or isinstance(item, bool) else 1


def _follows_heads(item: Any) -> bool:
    """Tell whether an item is a slice whose bounds the code computes from numbers of heads."""
    if not isinstance(item, slice) or item.step is not None:
        return False
    bounds = [bound for bound in (item.start, item.stop) if bound]
    return bool(bounds) and all(map(heads_in, bounds))


def _is_whole(part: slice, size: int) -> bool:
    return part.indices(size) == (0, size, 1)


@rule("__getitem__")
def _get_item(call: Call) -> None:
    labels = _indexed(call)
    if labels is not None and labels.ndim != call.output.ndim:
        call.ids.pin(labels, f"{call.place} picks them by position")
    elif labels is not None:
        call.label_output(labels)


@rule("__setitem__")
def _set_item(call: Call) -> None:
    """Hold the indexed axes. If a tensor is assigned to whole rows, merge the channels of both."""
    target, index, value = call.args
    if not isinstance(value, Tensor):
        _indexed(call)
        return
    items = index if isinstance(index, tuple) else (index,)
    if call.ref(target) is not None or any(item is None or item is Ellipsis for item in items):
        return
    whole = min(value.ndim, target.ndim - sum(map(_span, items)))  # how many of the last axes
    source = call.held(value, range(value.ndim - whole))
    free = {axis - value.ndim for axis in labelled_axes(source)}
    written = call.held(target, set(range(-target.ndim, 0)) - free)
    lead = [None] * (target.ndim - whole)
    parts = [
        line_up(tensor, labels, [*lead, *range(tensor.ndim - whole, tensor.ndim)])
        for tensor, labels in ((target, written), (value, source))
    ]
    call.label_output(call.varying(meet(call, parts)), target)


@rule("gather index_add index_copy index_reduce scatter scatter_add scatter_reduce", in_place=True)
def _scatter(call: Call) -> None:
    """Hold the axis that the index runs along, and merge the tensors' channels on the others."""
    dim, ndim = call.arg(1, "dim") % call.output.ndim, call.output.ndim
    tensors = [tensor for tensor in tensors_in((call.args, call.kwargs)) if tensor.ndim == ndim]
    dims = [None if axis == dim else axis for axis in range(ndim)]
    labels = meet(call, [line_up(tensor, call.held(tensor, [dim]), dims) for tensor in tensors])
    call.label_output(call.varying(labels))
