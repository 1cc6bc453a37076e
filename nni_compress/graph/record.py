"""The data that a trace collects, for the analysis and for shrinking.

Besides identities and their constraints, it holds *readings*, which say what one call of a layer
received in each input channel, and *extents*, which say how a size depends on what is cut.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from nni_compress.execution.tensors import TensorRef
from nni_compress.graph.groups import Role, Span
from nni_compress.graph.identities import Identities, Labels
from nni_compress.layers.layout import Axis

COUNTS_HEADS = re.compile(r"(^|_|n|num)heads?($|_(q|k|v|kv)$)")
IN_CONFIG = "config."  # how the name of a head count begins if it is in a module's config


class Marked(int):
    """An `int` that remembers which head counts it was computed from, by sums and products.

    A slice that ends at `num_heads * head_dim` moves along when heads are cut. One that ends at a
    plain number doesn't.

    Attributes:
        heads: The attributes' names, such as `num_heads` or `config.num_attention_heads`.
    """

    heads: frozenset[str] = frozenset()

    def _combined(self, other: Any, result: Any) -> Any:
        heads = self.heads | heads_in(other)
        if heads and type(result) is int:
            result = Marked(result)
            result.heads = heads
        return result

    def __add__(self, other: Any) -> Any:
        return self._combined(other, int.__add__(self, other))

    def __mul__(self, other: Any) -> Any:
        return self._combined(other, int.__mul__(self, other))

    __radd__, __rmul__ = __add__, __mul__


def heads_in(value: object) -> frozenset[str]:
    return value.heads if isinstance(value, Marked) else frozenset()


class Size(Marked):
    """An `int` that remembers which attribute of which module it came from.

    It replaces the attribute during a trace. When `self.num_heads` is passed to `view`, for
    example, the rule can then tell which attribute has to change if that axis shrinks.
    """

    module: str
    attribute: str
    position: int | None  # its index, if the attribute is a list or tuple of sizes

    @classmethod
    def of(cls, module: str, attribute: str, value: int, position: int | None = None) -> Size:
        size = cls(value)
        size.module, size.attribute, size.position = module, attribute, position
        if COUNTS_HEADS.search(attribute):
            size.heads = frozenset([attribute])
        return size


@dataclass(frozen=True, eq=False)
class Extent:
    """A size that depends on what is cut: the length of one axis of some labels."""

    labels: Labels
    axis: int = 0

    @property
    def size(self) -> int:
        return int(self.labels.shape[self.axis])

    def left(self, kept: NDArray[np.bool_]) -> int:
        """Return the size after a cut. `kept` has a flag for each identity of the trace."""
        return int(np.moveaxis(kept[self.labels], self.axis, 0).reshape(self.size, -1).any(1).sum())


@dataclass(eq=False)
class Reading:
    """What one call of a layer received in each of its input channels.

    Shrinking uses this to remove constant input channels, by folding their effect into a bias.

    Attributes:
        inputs: The weight's axis of input channels.
        outputs: The weight's axis of output channels.
        ids: The identities of the input channels.
        received: Their identities in the tensor that the layer was given, if that had any.
        varies: For each channel, whether it depends on the model's input.
        value: For each channel that doesn't, its mean.
        is_uniform: For each such channel, whether it has that value at every position, so that a
            bias can replace it.
        can_fold: Whether the operation takes a bias, and that bias is either stored or absent.
        is_padded: Whether the layer is a padded or transposed convolution, in which a constant
            input doesn't have the same effect at every position.
        spread: The product of a transposed convolution's strides: the number of output positions
            over which the effect of each input position is shared.
        readers: How many operations use the layer's output. Returning it from the model counts too.
        next_mean: The running mean of a BatchNorm that reads the layer's output. It can absorb a
            constant in place of a bias, provided that it is the only reader.
    """

    weight: TensorRef
    inputs: Axis
    outputs: Axis
    ids: Labels
    varies: NDArray[np.bool_]
    value: Tensor
    is_uniform: NDArray[np.bool_]
    received: Labels | None = None
    can_fold: bool = False
    bias: TensorRef | None = None
    is_padded: bool = False
    spread: int = 1
    readers: int = 0
    next_mean: TensorRef | None = None


@dataclass(eq=False)
class TensorAxis:
    """One axis of a parameter or buffer, with its identities and the roles it was used in."""

    axis: Axis
    ids: Labels
    roles: set[Role] = field(default_factory=set)


class Record:
    """The state of a trace, which the rules fill in through `Call`.

    Attributes:
        refs: The model's parameters and buffers, keyed by the tensor's `id`.
        labels: The labels of each intermediate tensor that has any, for as long as it exists.
        given: The `id` of each of the model's input tensors.
        axes: The axes of parameters and buffers that have identities, keyed by tensor and
            dimension.
        fixed_axes: Axes of parameters and buffers that must keep their size, with the reason.
        has_training_path: Whether the model's training-mode branches were traced too.
        used: The parameters and buffers that some traced operation used.
        produced_by: For a layer's output tensor, the `Reading` of the call that produced it.
        summaries: For an unlabelled tensor that depends on some channels, such as attention weights
            averaged over the heads, the identities to pin if the tensor is used, and the reason.
        sizes: For each `(module, attribute)` that was used as a size, the extent that it stood for
            at each use. None means that this use needs the value to stay as it is.
        config_sizes: For each module, the head counts that its `forward` took from its config.
        filled: The tensors that were created with one value, and haven't been written to since.
        reshapes: For each module, the labels of the tensors that its own `forward` reshaped or
            split.
        routed: The identities of each mixture's experts, by the name of their module.
        routers: The modules of experts whose router can do without some of them.
    """

    def __init__(self, tensors: Mapping[str, TensorRef]) -> None:
        self.ids = Identities()
        self.refs = {id(ref.tensor): ref for ref in tensors.values()}
        self.labels = WeakIdKeyDictionary()
        self.given: set[int] = set()
        self.axes: dict[tuple[TensorRef, int], TensorAxis] = {}
        self.fixed_axes: dict[tuple[TensorRef, int], str] = {}
        self.has_training_path = False
        self.used: set[TensorRef] = set()
        self.readings: list[Reading] = []
        self.produced_by = WeakIdKeyDictionary()
        self.summaries = WeakIdKeyDictionary()
        self.sizes: dict[tuple[str, str], list[tuple[Size, Extent | None]]] = {}
        self.reshapes: dict[str, list[Labels]] = {}
        self.config_sizes: dict[str, set[str]] = {}
        self.spans: list[Span] = []
        self.routed: dict[str, Labels] = {}
        self.routers: set[nn.Module] = set()
        self.filled = WeakIdKeyDictionary()
        self._nonzero: dict[tuple[TensorRef, Axis], NDArray[np.bool_]] = {}

    def axis_ids(self, ref: TensorRef, axis: Axis, role: Role) -> Labels:
        """Return the identities along an axis of a parameter or buffer, the same at each use.

        If the axis is used again with a different number of convolution groups, the tensor keeps
        its shape, and new pinned identities are returned.
        """
        if (ref, axis.dim) not in self.axes:
            self.axes[ref, axis.dim] = TensorAxis(axis, self.ids.new(axis.size(ref.tensor.shape)))
        known = self.axes[ref, axis.dim]
        known.roles.add(role)
        if known.axis == axis:
            return known.ids
        reason = f"{ref.name} is used with different groups"
        self.ids.pin(other := self.ids.new(axis.size(ref.tensor.shape)), reason)
        self.fix(ref, reason)
        return other

    def fix(self, ref: TensorRef, reason: str, but: tuple[int, ...] = ()) -> None:
        """Record that every axis of a parameter or buffer, except `but`, must keep its size."""
        for dim in set(range(ref.tensor.ndim)).difference(but):
            self.fixed_axes.setdefault((ref, dim), reason)

    def nonzero(self, ref: TensorRef, axis: Axis) -> NDArray[np.bool_]:
        """Return, for each channel along `axis`, whether it has any non-zero value.

        A tensor that is all zeros is taken to be zero-initialised rather than pruned, so all its
        channels count as non-zero.
        """
        if (ref, axis) not in self._nonzero:
            flags = any_nonzero(ref.tensor.detach(), axis)
            self._nonzero[ref, axis] = flags if flags.any() else ~flags
        return self._nonzero[ref, axis]

    def note_size(self, value: object, extent: Extent | None) -> None:
        """Record that `value` is the size of `extent`, if `value` is a module's attribute."""
        if isinstance(value, Size) and value >= 0:  # -1 stands for any size
            self.sizes.setdefault((value.module, value.attribute), []).append((value, extent))

    def note_config_sizes(self, module: str, values: Iterable[object]) -> None:
        """Record the head counts of a config from which a module has computed these sizes."""
        for name in (name for value in values for name in heads_in(value)):
            if name.startswith(IN_CONFIG):
                self.config_sizes.setdefault(module, set()).add(name.removeprefix(IN_CONFIG))


def any_nonzero(tensor: Tensor, axis: Axis) -> NDArray[np.bool_]:
    """Return, for each channel along `axis`, whether it has any non-zero value."""
    if axis.groups > 1:
        tensor, axis = axis.first(tensor), Axis(0)
    others = [dim for dim in range(tensor.ndim) if dim != axis.dim]
    if not others:
        return (tensor != 0).cpu().numpy()
    # Unlike `(tensor != 0).any(...)`, these vectorised reductions need no full-size temporary.
    return ((tensor.amax(others) != 0) | (tensor.amin(others) != 0)).cpu().numpy()
