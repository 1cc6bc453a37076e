"""Rules for operations that rearrange data, such as reshaping, joining, splitting and indexing.

Each rule rearranges the labels in the same way as the operation rearranges the data.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nni_compress.execution.batches import tensors_in
from nni_compress.graph.call import Call
from nni_compress.graph.identities import Labels, along, labelled_axes
from nni_compress.graph.record import Extent
from nni_compress.graph.rules.broadcast import meet, operands
from nni_compress.graph.rules.registry import rule


def _listed(call: Call, start: int, *names: str) -> Sequence[Any]:
    """Return a call's sizes, whether it was written as `view(2, 3)` or as `view((2, 3))`."""
    given = call.args[start:] or [call.kwargs[name] for name in names if name in call.kwargs]
    return given[0] if given and isinstance(given[0], tuple | list) else given


def reshaped(labels: Labels, old: Sequence[int], new: Sequence[int]) -> Labels:
    """Return the labels of a tensor after it is reshaped from `old` to `new`.

    The two shapes are split into matching runs of axes that have the same number of elements. The
    labels are expanded to full size only in the runs that have a labelled axis. For example,
    flattening `[N, C, H, W]` to `[N, C * H * W]` turns labels of shape `[1, C, 1, 1]` into `[1, C *
    H * W]`, in which each identity is repeated `H * W` times.
    """
    spelt_out, result, i, j = list(labels.shape), [1] * len(new), 0, 0
    while i < len(old) and j < len(new):
        stop_i, stop_j = i + 1, j + 1
        while (have := math.prod(old[i:stop_i])) != (want := math.prod(new[j:stop_j])):
            stop_i, stop_j = (stop_i + 1, stop_j) if have < want else (stop_i, stop_j + 1)
        if math.prod(labels.shape[i:stop_i]) > 1:
            spelt_out[i:stop_i], result[j:stop_j] = old[i:stop_i], new[j:stop_j]
        i, j = stop_i, stop_j
    labels = np.broadcast_to(labels, spelt_out).reshape(result)
    for axis in labelled_axes(labels):
        if (labels == (first := labels.take([0], axis))).all():
            labels = first
    return labels


@rule("view reshape flatten unflatten squeeze unsqueeze view_as reshape_as ravel")
def _reshape(call: Call) -> None:
    source, output = call.input, call.output
    if output.dtype != source.dtype or not source.numel():
        return
    call.ignore(call.args[1:])
    labels = call.labels(source)
    if labels is not None:
        labels = reshaped(labels, source.shape, output.shape)
        call.record.reshapes.setdefault(call.scope, []).append(labels)
    call.label_output(labels)

    # Note the sizes that came from attributes, such as `self.num_heads`, so they can be updated.
    sizes: dict[int, Any] = {}
    if call.name in ("view", "reshape"):
        sizes = dict(enumerate(_listed(call, 1, "shape", "size")))
    elif call.name == "unflatten":
        sizes = dict(enumerate(call.arg(2, "sizes"), start=call.arg(1, "dim") % source.ndim))
    call.record.note_config_sizes(call.scope, (sizes.get(axis) for axis in labelled_axes(labels)))
    for axis in labelled_axes(labels):
        call.record.note_size(sizes.get(axis), Extent(labels, axis))  # type: ignore[arg-type]


@rule("permute transpose swapaxes swapdims movedim moveaxis t T mT")
def _permute(call: Call) -> None:
    if (labels := call.labels(call.input)) is None:
        return
    moved = getattr(torch.tensor(labels, device="cpu"), call.name)
    if call.name not in ("T", "mT"):
        moved = moved(*call.args[1:], **{k: v for k, v in call.kwargs.items() if k != "input"})
    call.label_output(moved.numpy())


@rule("expand expand_as broadcast_to")
def _expand(call: Call) -> None:
    source, target = call.input, call.arg(1, "other")
    if isinstance(target, Tensor):
        call.label_output(meet(call, operands(call, [source, target], target.ndim)))
    elif (labels := call.labels(source)) is not None:
        call.label_output(labels.reshape((1,) * (call.output.ndim - labels.ndim) + labels.shape))


@rule("repeat tile")
def _repeat(call: Call) -> None:
    if (labels := call.labels(call.input)) is not None:
        labels = labels.reshape((1,) * (call.output.ndim - labels.ndim) + labels.shape)
        sizes = zip(labels.shape, call.output.shape, strict=True)
        call.label_output(
            np.tile(labels, [after // before if before > 1 else 1 for before, after in sizes])
        )


@rule("repeat_interleave")
def _repeat_each(call: Call) -> None:
    repeats, dim = call.arg(1, "repeats"), call.arg(2, "dim")
    if isinstance(repeats, int) and dim is not None:
        labels = call.labels(call.input)
        is_labelled = labels is not None and labels.shape[dim] > 1
        call.label_output(labels.repeat(repeats, dim) if is_labelled else labels)  # type: ignore[union-attr]


@rule("cat concat concatenate")
def _concatenate(call: Call) -> None:
    """Join the labels if `dim` is labelled. Otherwise merge the tensors' channels, as for a sum."""
    ndim = call.output.ndim
    dim = call.arg(1, "dim", 0) % ndim
    call.ignore([tensor for tensor in call.arg(0, "tensors") if not tensor.numel()])
    parts = operands(call, [tensor for tensor in call.arg(0, "tensors") if tensor.numel()], ndim)
    if not any(dim in labelled_axes(part.labels) for part in parts):
        call.label_output(meet(call, parts))
        return

    shared = set.intersection(*(set(labelled_axes(part.labels)) for part in parts)) | {dim}
    pieces = []
    for part in parts:
        shape = tuple(n if axis in shared else 1 for axis, n in enumerate(part.tensor.shape))
        labels = call.hold(part.labels, set(range(ndim)) - shared)
        if labels is None:
            labels = call.ids.new(shape)
            call.ids.pin(labels, f"{call.place} joins them to channels of a fixed number")
        pieces.append(np.broadcast_to(labels, shape))
    call.label_output(np.concatenate(pieces, dim))


@rule("stack")
def _stack(call: Call) -> None:
    labels = meet(call, operands(call, call.arg(0, "tensors"), call.output.ndim - 1))
    call.label_output(None if labels is None else np.expand_dims(labels, call.arg(1, "dim", 0)))


@rule("chunk split split_with_sizes")
def _split(call: Call) -> None:
    """Give each piece its share of the labels.

    With a chunk count or a single split size, equal pieces are balanced so that they stay equal.
    The axis is held if such pieces are unequal, or if any piece has size 1.
    """
    sizes = call.arg(1, "split_size_or_sections", call.kwargs.get("split_size"))
    dim = call.arg(2, "dim", 0) % call.input.ndim
    widths = [output.shape[dim] for output in call.output]
    is_listed = isinstance(sizes, tuple | list)
    is_ragged = not is_listed and len(set(widths)) > 1
    labels = call.held(call.input, [dim] if is_ragged or 1 in widths else [])
    if labels is None or labels.shape[dim] == 1:
        for output in call.output:
            call.label_output(labels, output)
        return

    call.record.reshapes.setdefault(call.scope, []).append(labels)
    pieces = np.split(labels, np.cumsum(widths)[:-1], dim)
    if len(set(widths)) == 1 and not is_listed:
        call.ids.balances.append(np.stack([piece.ravel() for piece in pieces]))
    for index, (piece, output) in enumerate(zip(pieces, call.output, strict=True)):
        call.label_output(piece, output)
        call.record.reshapes.setdefault(call.scope, []).append(piece)
        if call.name != "chunk":
            call.record.note_size(sizes[index] if is_listed else sizes, Extent(piece, dim))


@rule("glu")
def _glu(call: Call) -> None:
    """Merge each channel in the first half with its gate in the second half."""
    labels, dim = call.labels(call.input), call.arg(1, "dim", -1)
    if labels is not None and labels.shape[dim] > 1:
        labels, gates = np.split(labels, 2, dim)
        call.ids.merge(labels, gates)
    call.label_output(call.varying(labels))


@rule("unbind select")
def _remove_axis(call: Call) -> None:
    dim = call.arg(1, "dim", 0)
    labels = call.held(call.input, [dim], f"{call.place} picks them by position")
    for output in tensors_in(call.output):
        call.label_output(None if labels is None else labels.squeeze(dim), output)


@rule("pixel_shuffle")
def _pixel_shuffle(call: Call) -> None:
    """Merge the input channels that make up each output channel."""
    if (ids := call.channels(call.input, -3)) is not None:
        tied = call.ids.tie(ids.reshape(call.output.shape[-3], -1), 1)
        call.label_output(along(tied, -3, call.output.ndim))


@rule("pixel_unshuffle")
def _pixel_unshuffle(call: Call) -> None:
    if (ids := call.channels(call.input, -3)) is not None:
        call.label_output(
            along(ids.repeat(call.output.shape[-3] // len(ids)), -3, call.output.ndim)
        )


@rule("channel_shuffle")
def _channel_shuffle(call: Call) -> None:
    """Make every group lose the same positions, so that the shuffle keeps the rest in order."""
    if (ids := call.channels(call.input, 1)) is not None:
        grid = ids.reshape(call.arg(1, "groups"), -1)
        call.ids.tie(grid, 0)
        call.label_output(along(grid.T.ravel(), 1, call.output.ndim))
