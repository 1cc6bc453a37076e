"""Channel identities, and the constraints that tracing finds between them.

An *identity* is an integer that stands for one channel during a trace. A tensor's *labels* are an
array of identities that broadcasts over the tensor, and so says which channel each element belongs
to. An axis is *labelled* if the labels are longer than 1 along it.

The rule for an operation can constrain identities in these ways:

- *Merge* two identities: they are cut together or not at all, like the two sides of an addition.
- *Tie* an axis: merge all the identities along it.
- *Pin* an identity: its channel can't be cut. The reason is kept for the report.
- *Hold* an axis: it must keep its size, which takes a tie or a pin. See `Identities.hold`.
- *Balance* sets of identities: each set must lose the same number, like the groups of a grouped
  convolution.
"""

from __future__ import annotations

import enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

# An array of identities. As the labels of a tensor, it has as many dimensions as the tensor, and
# size 1 along each axis that doesn't tell channels apart: `[1, C, 1, 1]` for an image, and
# `[1, H, 1, D]` for attention's queries. The type is also used for plain vectors of identities.
Labels = NDArray[np.int64]


class State(enum.IntEnum):
    """Whether a channel's values depend on the model's input, given the zeros in the weights.

    The order matters: the state of a sum is the maximum of the states of its terms.
    """

    ZERO = 0  # always zero; used only within a product, whose result it makes constant
    CONSTANT = 1  # independent of the model's input, like the output of a zeroed filter
    VARYING = 2  # may depend on the model's input


def labelled_axes(labels: Labels | None) -> list[int]:
    """Return the axes along which the labels are longer than 1."""
    return [] if labels is None else [axis for axis, n in enumerate(labels.shape) if n > 1]


def along(ids: Labels, axis: int, ndim: int) -> Labels:
    """Reshape a vector of identities into labels for `axis` of a tensor with `ndim` dimensions.

    For example, `along(ids, 1, 4)` has the shape `[1, len(ids), 1, 1]`.
    """
    return ids.reshape([-1 if dim == axis % ndim else 1 for dim in range(ndim)])


def components(count: int, pairs: list[tuple[Labels, Labels]]) -> Labels:
    """Return, for each of `count` items, the lowest item in its connected component.

    Each pair `(left, right)` joins `left[i]` to `right[i]` for every `i`. This is a vectorised
    union-find: each round attaches roots to lower roots, and then compresses the paths.
    """
    roots = np.arange(count)
    if not pairs:
        return roots
    left, right = (np.concatenate(side) for side in zip(*pairs, strict=True))
    while len(left):
        np.minimum.at(roots, np.maximum(left, right), np.minimum(left, right))
        while not np.array_equal(shorter := roots[roots], roots):
            roots = shorter
        left, right = roots[left], roots[right]
        apart = left != right
        left, right = left[apart], right[apart]
    return roots


class Identities:
    """The identities of one trace, and the constraints that the rules have put on them.

    Attributes:
        pins: The identities that can't be cut, keyed by the reason.
        balances: Arrays of shape `[parts, width]`. Every row of one must lose the same number.
        grids: Labels with several labelled axes. A tensor must stay rectangular, so the analysis
            lets only one of those axes shrink, unless the rows are already balanced.
        multiples: Identities of which each balanced part must keep a multiple of some number.
        minimums: Identities of which each balanced part must keep at least some number.
        named: Identities that reports call something other than "filters", with that word, such as
            "heads".
    """

    def __init__(self) -> None:
        self.count = 0
        self.pins: dict[str, list[Labels]] = {}
        self.balances: list[Labels] = []
        self.grids: list[Labels] = []
        self.multiples: list[tuple[Labels, int]] = []
        self.minimums: list[tuple[Labels, int]] = []
        self.named: list[tuple[Labels, str]] = []
        self._states = np.empty(1024, dtype=np.int8)
        self._pairs: list[tuple[Labels, Labels]] = []

    def new(self, shape: int | tuple[int, ...], state: Any = State.VARYING) -> Labels:
        """Return an array of new identities, whose `State` is `state` (a scalar or an array)."""
        ids = np.arange(self.count, self.count + np.prod(shape, dtype=int)).reshape(shape)
        self.count += ids.size
        if self.count > len(self._states):
            self._states = np.resize(self._states, 2 * self.count)
        self._states[ids] = state
        return ids

    def state(self, ids: Labels) -> NDArray[np.int8]:
        return self._states[ids]

    def with_state(self, ids: Labels, state: Any) -> Labels:
        """Return identities for the same channels, but with the given `State`.

        An identity's state never changes, whereas a channel's can from one operation to the next.
        So if any state differs, new identities are made and merged with `ids`.
        """
        if np.all(self.state(ids) == state):
            return ids
        later = self.new(ids.shape, state)
        self.merge(ids, later)
        return later

    def merge(self, first: Labels, second: Labels) -> None:
        """Merge each identity in `first` with its counterpart in `second`, with broadcasting."""
        left, right = (side.ravel() for side in np.broadcast_arrays(first, second))
        if (differ := left != right).any():
            self._pairs.append((left[differ], right[differ]))

    def tie(self, labels: Labels, axis: int) -> Labels:
        """Merge all the identities along `axis`, and return labels of size 1 along it."""
        first = labels.take([0], axis)
        self.merge(labels, first)
        return self.with_state(first, self.state(labels).max(axis, keepdims=True))

    def pin(self, ids: Labels, reason: str) -> None:
        """Record that these channels can't be cut, and why."""
        self.pins.setdefault(reason, []).append(ids.ravel())

    def hold(self, labels: Labels | None, axes: list[int], reason: str) -> Labels | None:
        """Make sure that `axes` keep their size, and return the labels that can still be cut.

        If another axis is labelled too, the held axes are tied. For example, holding the last axis
        of `[1, H, 1, D]` returns `[1, H, 1, 1]`, so that only whole heads can be cut. If the held
        axes are the only labelled ones, the labels are pinned for `reason` and None is returned.
        """
        held = {axis % labels.ndim for axis in axes} if labels is not None else set()
        varying = set(labelled_axes(labels))
        if labels is None or held.isdisjoint(varying):
            return labels
        if varying <= held:
            self.pin(labels, reason)
            return None
        for axis in held & varying:
            labels = self.tie(labels, axis)
        return labels

    def roots(self) -> Labels:
        """Return, for each identity, the lowest one that it is merged with, even indirectly."""
        return components(self.count, self._pairs)
