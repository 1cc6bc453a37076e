"""What a traced run leaves behind."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nni_compress.execution.tensors import TensorRef
from nni_compress.graph.groups import Role
from nni_compress.graph.identities import Identities, Labels
from nni_compress.layers.adapter import Axis


class Size(int):
    """A module's integer attribute during a trace, so that its use as a size can be seen."""

    module: str
    attribute: str
    position: int | None  # if the attribute is a list of sizes

    @classmethod
    def of(cls, module: str, attribute: str, value: int, position: int | None = None) -> Size:
        size = cls(value)
        size.module, size.attribute, size.position = module, attribute, position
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
        """The size that remains, given which identities do."""
        return int(np.moveaxis(kept[self.labels], self.axis, 0).reshape(self.size, -1).any(1).sum())


@dataclass(eq=False)
class Reading:
    """One call of a layer: what it received in each input channel.

    Attributes:
        varies: Whether the channel depends on the model's input.
        value: The channel's mean, where it doesn't vary.
        is_uniform: Whether it has that value everywhere, so that the bias can stand in for it.
        spread: How many outputs share the effect of each input: a transposed convolution's stride.
        next_mean: The running mean of the BatchNorm that alone reads the layer's output.
    """

    weight: TensorRef
    inputs: Axis
    outputs: Axis
    ids: Labels
    varies: NDArray[np.bool_]
    value: Tensor
    is_uniform: NDArray[np.bool_]
    can_fold: bool = False
    bias: TensorRef | None = None
    is_padded: bool = False
    spread: int = 1
    readers: int = 0
    next_mean: TensorRef | None = None


@dataclass(eq=False)
class TensorAxis:
    """One axis of a parameter or buffer, whose channels have identities."""

    axis: Axis
    ids: Labels
    roles: set[Role] = field(default_factory=set)


class Record:
    """The state of a trace, which the rules fill in through `Call`.

    Attributes:
        labels: The labels of each live tensor that has any.
        fixed_axes: Axes of parameters and buffers that must keep their size, with the reason.
        sizes: For each module's attribute that was used as a size, what it measured each time.
            None stands for an axis without channels.
        reshapes: For each module, the labels of what its own `forward` reshaped.
    """

    def __init__(self, tensors: Mapping[str, TensorRef]) -> None:
        self.ids = Identities()
        self.refs = {id(ref.tensor): ref for ref in tensors.values()}
        self.labels = WeakIdKeyDictionary()
        self.given: set[int] = set()  # the model's inputs
        self.axes: dict[tuple[TensorRef, int], TensorAxis] = {}
        self.fixed_axes: dict[tuple[TensorRef, int], str] = {}
        self.has_training_path = False
        self.used: set[TensorRef] = set()
        self.readings: list[Reading] = []
        self.produced_by = WeakIdKeyDictionary()  # a layer's output, and its reading
        self.summaries = WeakIdKeyDictionary()  # a tensor, and the channels that it averages over
        self.sizes: dict[tuple[str, str], list[tuple[Size, Extent | None]]] = {}
        self.reshapes: dict[str, list[Labels]] = {}
        self._nonzero: dict[tuple[TensorRef, Axis], NDArray[np.bool_]] = {}

    def axis_ids(self, ref: TensorRef, axis: Axis, role: Role) -> Labels:
        """The identities along a tensor's axis: the same ones at each use."""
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
        """Keep the size of a tensor's axes."""
        for dim in set(range(ref.tensor.ndim)).difference(but):
            self.fixed_axes.setdefault((ref, dim), reason)

    def nonzero(self, ref: TensorRef, axis: Axis) -> NDArray[np.bool_]:
        """Which channels of a tensor hold anything but zeros.

        A wholly zero tensor is an initialisation, not a cut, and counts as full.
        """
        if (ref, axis) not in self._nonzero:
            flags = any_nonzero(ref.tensor.detach(), axis)
            self._nonzero[ref, axis] = flags if flags.any() else ~flags
        return self._nonzero[ref, axis]

    def note_size(self, value: object, extent: Extent | None) -> None:
        """If `value` is a module's attribute, remember what it is the size of."""
        if isinstance(value, Size):
            self.sizes.setdefault((value.module, value.attribute), []).append((value, extent))


def any_nonzero(tensor: Tensor, axis: Axis) -> NDArray[np.bool_]:
    """For each channel, whether it holds anything but zeros."""
    if axis.groups > 1:
        tensor, axis = axis.first(tensor), Axis(0)
    others = [dim for dim in range(tensor.ndim) if dim != axis.dim]
    if not others:
        return (tensor != 0).cpu().numpy()
    # Two vectorised reductions, with no temporary of the tensor's size.
    return ((tensor.amax(others) != 0) | (tensor.amin(others) != 0)).cpu().numpy()
