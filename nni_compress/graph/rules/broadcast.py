"""Helpers for operations that combine tensors element by element, with broadcasting.

Channels that land on the same position of the output are merged, so they are cut together.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from nni_compress.graph.call import Call
from nni_compress.graph.identities import Labels, State, labelled_axes


@dataclass
class Operand:
    """An argument of an operation, aligned with the axes of the output.

    Attributes:
        dims: For each axis of the output, the tensor's matching dimension, or None if it has none.
        labels: The tensor's labels, rearranged to have the output's axes.
    """

    tensor: Tensor
    dims: Sequence[int | None]
    labels: Labels | None

    def spans(self, axis: int) -> bool:
        """Return whether the tensor extends along an output axis, rather than being broadcast."""
        dim = self.dims[axis]
        return dim is not None and self.tensor.shape[dim] > 1

    def is_rigid(self, call: Call, axis: int) -> bool:
        """Return whether the tensor extends along an output axis, and can't shrink along it."""
        if (dim := self.dims[axis]) is None or not self.spans(axis):
            return False
        if self.labels is None:
            return not call.is_resizable(self.tensor, dim)
        return bool(self.labels.shape[axis] == 1)


def line_up(tensor: Tensor, labels: Labels | None, dims: Sequence[int | None]) -> Operand:
    """Return an `Operand` whose labels are rearranged to the output's axes.

    Any dimension that `dims` omits must be unlabelled.
    """
    if labels is not None:
        order = [dim for dim in dims if dim is not None]
        rest = [dim for dim in range(labels.ndim) if dim not in order]
        shape = [1 if dim is None else labels.shape[dim] for dim in dims]
        labels = labels.transpose(order + rest).reshape(shape)
    return Operand(tensor, dims, labels)


def trailing(ndim: int, out_ndim: int) -> list[int | None]:
    """Return the `dims` of ordinary broadcasting: `trailing(2, 4)` is `[None, None, 0, 1]`."""
    return [*[None] * (out_ndim - ndim), *range(ndim)]


def operands(call: Call, tensors: Sequence[Tensor], ndim: int) -> list[Operand]:
    """Align tensors with an output of `ndim` dimensions, by ordinary broadcasting.

    A parameter or buffer among them is labelled, if possible, along an axis on which the other
    tensors have channels.
    """
    seen = [call.labels(tensor) for tensor in tensors if call.ref(tensor) is None]
    from_end = [
        axis - found.ndim for found in seen if found is not None for axis in labelled_axes(found)
    ]
    parts = [
        line_up(t, call.labels(t, [t.ndim + axis for axis in from_end]), trailing(t.ndim, ndim))
        for t in tensors
    ]
    for first, second in itertools.permutations(parts, 2):
        # A table that all heads share, such as rotary angles, is labelled only along the head
        # dimension. Merging with it would merge the heads with each other, so that none could be
        # cut alone. Hold the head dimension instead.
        axes = labelled_axes(first.labels)
        is_table = len(axes) > 1 and labelled_axes(second.labels) == axes[-1:]
        if is_table and not any(second.spans(axis) for axis in axes[:-1]):
            first.labels, second.labels = (call.hold(p.labels, axes[-1:]) for p in (first, second))
    return parts


def find_zeros(call: Call, tensor: Tensor, labels: Labels | None) -> Labels | None:
    """Return the labels with each constant channel that is all zeros marked as `State.ZERO`.

    Nothing is marked if the whole tensor is zero, which suggests zero-initialisation rather than
    pruning, or if an in-place operation has overwritten it.
    """
    if labels is None or tensor is call.output or (call.ids.state(labels) == State.VARYING).all():
        return labels
    others = tuple(axis for axis in range(tensor.ndim) if labels.shape[axis] == 1)
    is_zero = ~(tensor != 0).cpu().numpy().any(others, keepdims=True)
    state = call.ids.state(labels)
    if is_zero.all():
        return labels
    return call.ids.with_state(
        labels, np.where(is_zero & (state == State.CONSTANT), State.ZERO, state)
    )


def meet(call: Call, parts: Sequence[Operand], *, is_product: bool = False) -> Labels | None:
    """Merge the operands' channels position by position, and return the labels of the result.

    An axis is held first if any operand can't shrink along it. A channel of the result is constant
    if it is constant in every operand or, with `is_product`, if it is zero in any.
    """
    why = f"{call.place} combines them with a tensor of a fixed size"
    while rigid := [
        axis
        for axis in {axis for part in parts for axis in labelled_axes(part.labels)}
        if any(part.is_rigid(call, axis) for part in parts)
    ]:
        for part in parts:
            part.labels = call.hold(part.labels, rigid, why)

    labelled = [part.labels for part in parts if part.labels is not None]
    if not labelled:
        return None
    for labels in labelled[1:]:
        call.ids.merge(labelled[0], labels)
    states = [call.ids.state(labels) for labels in labelled]
    # Nothing is known about an unlabelled activation, so assume that it depends on the input.
    has_unknown = any(part.labels is None and call.ref(part.tensor) is None for part in parts)
    least = State.VARYING if has_unknown else State.CONSTANT
    state = np.maximum(functools.reduce(np.maximum, states), least)
    if is_product:
        state = np.where(functools.reduce(np.minimum, states) == State.ZERO, State.CONSTANT, state)
    return call.ids.with_state(np.broadcast_to(labelled[0], np.shape(state)), state)
