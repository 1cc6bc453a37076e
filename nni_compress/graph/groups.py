"""Groups of channels that are cut together: the result of analysing a trace.

A *unit* is the smallest thing that can be cut: a channel together with all those that must go with
it, or a whole attention head. A *group* is a set of units that are ranked against each other. Its
*members* are the axes of parameters and buffers along which its channels lie. A *pinned* unit can't
be cut.

In `Conv2d(3, 8, 3) -> BatchNorm2d(8) -> Conv2d(8, 4, 3)`, for example, the middle channels are a
group of 8 units. Its members are axis 0 of the first convolution's weight and bias, the norm's four
vectors, and axis 1 of the second convolution's weight.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nni_compress.execution.tensors import TensorRef
from nni_compress.graph.identities import Labels
from nni_compress.layers.layout import Axis
from nni_compress.layers.norms import Behaviour, SpanningNormAdapter


class Role(enum.Enum):
    """What a tensor does with the channels along one of its axes."""

    PRODUCES = enum.auto()  # a layer's filters
    FOLLOWS = enum.auto()  # a bias, or a norm's scale or shift: masked with the channel
    CARRIES = enum.auto()  # other per-channel values: removed with the channel, but never masked
    CONSUMES = enum.auto()  # a layer's inputs


EXPERTS, HIDDEN = "experts", "hidden"  # the units that are cut only on request
OWN_OUTPUTS = (Role.PRODUCES, Role.FOLLOWS)  # the roles in which channels are a layer's outputs


@dataclass(frozen=True, eq=False)
class Member:
    """One axis of a parameter or buffer, along which a group's channels lie."""

    ref: TensorRef
    axis: Axis
    role: Role
    units: Tensor  # the unit of each channel along the axis; -1 where it is in another group

    def per_channel(self, per_unit: Tensor, elsewhere: bool) -> Tensor:
        """Expand per-unit flags to per-channel ones. Channels outside the group get `elsewhere`."""
        return torch.cat([per_unit, per_unit.new_tensor([elsewhere])])[self.units]

    def any_per_unit(self, per_channel: Tensor, size: int) -> Tensor:
        """Return, for each of the group's `size` units, whether any of its channels is flagged."""
        flagged = torch.zeros(size + 1, dtype=torch.bool)
        flagged[self.units[per_channel.cpu()]] = True
        return flagged[:size]


@dataclass(frozen=True, eq=False)
class Span:
    """One call of a norm whose statistics run over some channels.

    Attributes:
        name: The norm's.
        dim: That of the channels in its input, counted from the end.
        inputs, outputs: The channels' identities before the norm and after it.
        is_zero: For each channel, whether the norm received only zeros in it.
        reason: Why the channels stay, if they do.
    """

    name: str
    norm: SpanningNormAdapter
    behaviour: Behaviour
    dim: int
    inputs: Labels
    outputs: Labels
    is_zero: NDArray[np.bool_]
    reason: str


@dataclass(eq=False)
class Group:
    """A set of units that are ranked against each other.

    Attributes:
        size: The number of units.
        parts: Unit indices, of shape `[parts, units in each]`. Every part must lose the same number
            of units, as the groups of a grouped convolution must.
        pins: For each reason why units can't be cut, a flag for each unit that says if it applies.
        unit: What reports call the units, such as "filters" or "heads".
        multiple: The number of units that each part keeps must be a multiple of this.
        least: Each part must keep so many units.
        spans: The norms that span its channels, each with the unit of every channel that it has.
        norm_pins: The reasons in `pins` that `release` takes back.
    """

    size: int
    members: list[Member]
    parts: Tensor
    pins: dict[str, Tensor] = field(default_factory=dict)
    unit: str = "filters"
    multiple: int = 1
    least: int = 0
    spans: list[tuple[Span, Tensor]] = field(default_factory=list)
    norm_pins: list[str] = field(default_factory=list)

    @property
    def pinned(self) -> Tensor:
        """A flag for each unit: True if it can't be cut."""
        return torch.stack([torch.zeros(self.size, dtype=torch.bool), *self.pins.values()]).any(0)

    @property
    def layers(self) -> list[str]:
        """The names of the layers that produce its channels."""
        places = (m.ref.places[0] for m in self.members if m.role is Role.PRODUCES)
        return list(dict.fromkeys(place.module_name or place.name for place in places))

    @property
    def is_hidden(self) -> bool:
        """Whether it is a hidden width: one that a LayerNorm or an RMSNorm spans."""
        return any(not span.norm.is_response_norm for span, _ in self.spans)

    def release(self) -> None:
        """Let the units be cut that only norms had pinned."""
        self.pins = {why: flags for why, flags in self.pins.items() if why not in self.norm_pins}

    def pin(self, units: Tensor, reason: str) -> None:
        """Pin the units with these indices. One that is already pinned keeps its first reason."""
        flags = torch.zeros(self.size, dtype=torch.bool)
        flags[units] = True
        if (new := flags & ~self.pinned).any():
            self.pins[reason] = new | self.pins.get(reason, False)


def single_layer_group(ref: TensorRef, axis: Axis, bias: TensorRef | None, unit: str) -> Group:
    """Return a group of just one layer's channels, for when the model wasn't traced."""
    units = torch.arange(axis.size(ref.tensor.shape))
    members = [Member(ref, axis, Role.PRODUCES, units)]
    if bias is not None and bias.tensor.shape == units.shape:
        members.append(Member(bias, Axis(0), Role.FOLLOWS, units))
    return Group(len(units), members, parts=units[None], unit=unit)
