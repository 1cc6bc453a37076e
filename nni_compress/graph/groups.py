"""Groups of channels that are cut together."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nni_compress.execution.tensors import TensorRef
from nni_compress.layers.adapter import Axis


class Role(enum.Enum):
    """What a tensor does with the channels along one of its axes."""

    PRODUCES = enum.auto()  # a layer's filters
    FOLLOWS = enum.auto()  # a bias, or a norm's scale or shift: masked with the channel
    CARRIES = enum.auto()  # any other value for each channel: removed with it, but never masked
    CONSUMES = enum.auto()  # a layer's inputs


@dataclass(frozen=True, eq=False)
class Member:
    """One axis of one tensor in a group."""

    ref: TensorRef
    axis: Axis
    role: Role
    units: Tensor  # the unit of each channel along the axis; -1 where it is in another group

    def per_channel(self, per_unit: Tensor, elsewhere: bool) -> Tensor:
        """Expand a flag for each unit to a flag for each channel."""
        return torch.cat([per_unit, per_unit.new_tensor([elsewhere])])[self.units]

    def any_per_unit(self, per_channel: Tensor, size: int) -> Tensor:
        """Whether any channel of each unit is flagged."""
        flagged = torch.zeros(size + 1, dtype=torch.bool)
        flagged[self.units[per_channel.cpu()]] = True
        return flagged[:size]


@dataclass(eq=False)
class Group:
    """Units that are ranked against each other.

    A unit is the least that can be cut: one channel of every member, or a whole attention head.

    Attributes:
        pins: For each reason why units must stay, which ones it holds.
        parts: Unit indices, `[parts, units in each]`. Every part must lose equally many, as the
            groups of a grouped convolution must.
    """

    size: int
    members: list[Member]
    parts: Tensor
    pins: dict[str, Tensor] = field(default_factory=dict)
    unit: str = "filters"

    @property
    def pinned(self) -> Tensor:
        """Which units must stay."""
        return torch.stack([torch.zeros(self.size, dtype=torch.bool), *self.pins.values()]).any(0)

    @property
    def layers(self) -> list[str]:
        """The names of the layers that produce its channels."""
        places = (m.ref.places[0] for m in self.members if m.role is Role.PRODUCES)
        return list(dict.fromkeys(place.module_name or place.name for place in places))

    def pin(self, units: Tensor, reason: str) -> None:
        """Hold some units. Only the first reason for each is kept."""
        flags = torch.zeros(self.size, dtype=torch.bool)
        flags[units] = True
        if (new := flags & ~self.pinned).any():
            self.pins[reason] = new | self.pins.get(reason, False)


def lone_group(ref: TensorRef, axis: Axis, bias: TensorRef | None, unit: str) -> Group:
    """The channels of one layer by itself, for when the model wasn't traced."""
    units = torch.arange(axis.size(ref.tensor.shape))
    members = [Member(ref, axis, Role.PRODUCES, units)]
    if bias is not None and bias.tensor.shape == units.shape:
        members.append(Member(bias, Axis(0), Role.FOLLOWS, units))
    return Group(len(units), members, parts=units[None], unit=unit)
