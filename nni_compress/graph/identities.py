"""Channel identities, and the record of which must be treated as one."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Identities, in an array with as many dimensions as the tensor that they label. It has size 1
# along each axis that doesn't tell channels apart: `[1, C, 1, 1]` for an image, and
# `[1, H, 1, D]` for attention's queries.
Labels = NDArray[np.int64]


class State(enum.IntEnum):
    """What a channel's values depend on, given the zeros in the weights."""

    ZERO = 0  # used only within a product, where it silences the other factor
    CONSTANT = 1  # not on the model's input
    VARYING = 2


def labelled_axes(labels: Labels | None) -> list[int]:
    return [] if labels is None else [axis for axis, n in enumerate(labels.shape) if n > 1]


def along(ids: Labels, axis: int, ndim: int) -> Labels:
    """A vector of identities as the labels of a tensor's axis."""
    return ids.reshape([-1 if dim == axis % ndim else 1 for dim in range(ndim)])


def components(count: int, pairs: list[tuple[Labels, Labels]]) -> Labels:
    """For each of `count` items, the lowest that a chain of pairs joins it to.

    This is union-find on whole arrays: hook roots onto lower ones, then shorten the paths.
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
    """Hands out identities, and collects what the rules learn about them.

    Attributes:
        pins: Identities that must stay, by the reason.
        balances: Arrays of `[parts, width]` in which every part must lose equally many.
        grids: Labels that run along several axes. Only one of those can lose anything, since a
            tensor stays rectangular.
        named: Identities that are something other than filters, such as `heads`.
    """

    def __init__(self) -> None:
        self.count = 0
        self.pins: dict[str, list[Labels]] = {}
        self.balances: list[Labels] = []
        self.grids: list[Labels] = []
        self.named: list[tuple[Labels, str]] = []
        self._states = np.empty(1024, dtype=np.int8)
        self._pairs: list[tuple[Labels, Labels]] = []

    def new(self, shape: int | tuple[int, ...], state: Any = State.VARYING) -> Labels:
        ids = np.arange(self.count, self.count + np.prod(shape, dtype=int)).reshape(shape)
        self.count += ids.size
        if self.count > len(self._states):
            self._states = np.resize(self._states, 2 * self.count)
        self._states[ids] = state
        return ids

    def state(self, ids: Labels) -> NDArray[np.int8]:
        return self._states[ids]

    def with_state(self, ids: Labels, state: Any) -> Labels:
        """The same channels at a later point of the computation, where their state is `state`."""
        if np.all(self.state(ids) == state):
            return ids
        later = self.new(ids.shape, state)
        self.merge(ids, later)
        return later

    def merge(self, first: Labels, second: Labels) -> None:
        """Make identities one, pair by pair. The arrays broadcast."""
        left, right = (side.ravel() for side in np.broadcast_arrays(first, second))
        if (differ := left != right).any():
            self._pairs.append((left[differ], right[differ]))

    def tie(self, labels: Labels, axis: int) -> Labels:
        """Make the identities along an axis one, and return labels without that axis."""
        first = labels.take([0], axis)
        self.merge(labels, first)
        return self.with_state(first, self.state(labels).max(axis, keepdims=True))

    def pin(self, ids: Labels, reason: str) -> None:
        self.pins.setdefault(reason, []).append(ids.ravel())

    def hold(self, labels: Labels | None, axes: list[int], reason: str) -> Labels | None:
        """Keep the size of some axes. If no other axis is labelled, nothing can go at all."""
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
        """For each identity, the one that stands for all that it was merged with."""
        return components(self.count, self._pairs)
