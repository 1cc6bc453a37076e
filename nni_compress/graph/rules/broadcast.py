"""Where tensors meet position by position, their channels merge."""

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
    """A tensor, lined up with the output.

    Attributes:
        dims: For each axis of the output, the tensor's dimension there, if it has one.
        labels: Its labels, with the output's axes.
    """

    tensor: Tensor
    dims: Sequence[int | None]
    labels: Labels | None

    def spans(self, axis: int) -> bool:
        """Whether it has values of its own along an axis, and isn't broadcast."""
        dim = self.dims[axis]
        return dim is not None and self.tensor.shape[dim] > 1

    def is_rigid(self, call: Call, axis: int) -> bool:
        """Whether it spans an axis at a size that can't follow a cut."""
        if (dim := self.dims[axis]) is None or not self.spans(axis):
            return False
        if self.labels is None:
            return not call.is_elastic(self.tensor, dim)
        return bool(self.labels.shape[axis] == 1)


def line_up(tensor: Tensor, labels: Labels | None, dims: Sequence[int | None]) -> Operand:
    """Rearrange labels for the output. They must not run along a dimension that `dims` omits."""
    if labels is not None:
        order = [dim for dim in dims if dim is not None]
        rest = [dim for dim in range(labels.ndim) if dim not in order]
        shape = [1 if dim is None else labels.shape[dim] for dim in dims]
        labels = labels.transpose(order + rest).reshape(shape)
    return Operand(tensor, dims, labels)


def trailing(ndim: int, out_ndim: int) -> list[int | None]:
    """The `dims` of ordinary broadcasting."""
    return [*[None] * (out_ndim - ndim), *range(ndim)]


def operands(call: Call, tensors: Sequence[Tensor], ndim: int) -> list[Operand]:
    """Line tensors up by broadcasting. A parameter is labelled where the others have channels."""
    seen = [call.labels(tensor) for tensor in tensors if call.ref(tensor) is None]
    from_end = [
        axis - found.ndim for found in seen if found is not None for axis in labelled_axes(found)
    ]
    parts = [
        line_up(t, call.labels(t, [t.ndim + axis for axis in from_end]), trailing(t.ndim, ndim))
        for t in tensors
    ]
    for first, second in itertools.permutations(parts, 2):
        # Merging with a table along a head's width, such as rotary angles, would make all heads
        # one. So that width stays.
        axes = labelled_axes(first.labels)
        is_table = len(axes) > 1 and labelled_axes(second.labels) == axes[-1:]
        if is_table and not any(second.spans(axis) for axis in axes[:-1]):
            first.labels, second.labels = (call.hold(p.labels, axes[-1:]) for p in (first, second))
    return parts


def find_zeros(call: Call, tensor: Tensor, labels: Labels | None) -> Labels | None:
    """Mark the constant channels that are zero, unless all are: that is an initialisation."""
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
    """Merge the operands' channels, and return the labels of the result."""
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
    has_unknown = any(part.labels is None and call.ref(part.tensor) is None for part in parts)
    least = State.VARYING if has_unknown else State.CONSTANT
    state = np.maximum(functools.reduce(np.maximum, states), least)
    if is_product:
        state = np.where(functools.reduce(np.minimum, states) == State.ZERO, State.CONSTANT, state)
    return call.ids.with_state(np.broadcast_to(labelled[0], np.shape(state)), state)
