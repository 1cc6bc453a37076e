"""What a number format is, and the table in which each is found by its name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from nni_compress.support.registry import Registry


@dataclass(frozen=True)
class Format(ABC):
    """A weight is `levels(code) * scale + offset`, with a scale and an offset for each group.

    Weights and codes are `[outputs, inputs]`. The *parameters* are one tensor with a row for each
    output. Only the format knows what they hold: scales, offsets too, or scales of scales.

    Attributes:
        group_size: The number of inputs in a group, or None for a whole row.
        name: What users call the format, and what files store.
        bits: Of a code, which is a whole number from `low` to `high`.
        block_size: If it has one, a row must have a multiple of so many inputs, and its groups
            always have the default size.
    """

    group_size: int | None = None

    name: ClassVar[str]
    bits: ClassVar[int]
    low: ClassVar[int]
    high: ClassVar[int]
    default_group_size: ClassVar[int | None] = None
    block_size: ClassVar[int | None] = None
    fits_groups: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.block_size is not None:
            object.__setattr__(self, "group_size", self.default_group_size)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" in vars(cls):
            FORMATS.decorator(cls.name)(cls)

    @classmethod
    def fits(cls, inputs: int) -> bool:
        return inputs % (cls.block_size or 1) == 0

    @abstractmethod
    def fit(self, weight: Tensor, importance: Tensor | None = None) -> Tensor:
        """Return float32 parameters for a weight.

        Args:
            importance: The cost of a squared error in each weight. With it, a format may clip the
                largest weights to round the others better.
        """

    @abstractmethod
    def affine(self, parameters: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the scales, none of which is zero, and any offsets, as `[outputs, groups]`."""

    def fit_group(
        self, weight: Tensor, importance: Tensor, parameters: Tensor, index: int
    ) -> tuple[Tensor, Tensor | None]:
        """Fit one group's parameters again, in place, and return its scales and any offsets.

        GPTQ calls this just before it rounds the group, if the format `fits_groups`. By then the
        weights have moved, to make up for the errors of other groups.
        """
        raise NotImplementedError

    def round(self, x: Tensor) -> Tensor:
        """Return the codes whose levels are nearest to `x`, as floats."""
        return x.round().clamp_(self.low, self.high)

    def levels(self, codes: Tensor) -> Tensor:
        """Return what codes stand for before scaling. It must rise with the code."""
        return codes

    def snap(self, x: Tensor) -> Tensor:
        """Return the levels that are nearest to `x`."""
        return self.levels(self.round(x))

    def round_tokens(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return levels and scales for activations, which have a row for each token."""
        scales = self.fit(x)
        return self.snap(x / scales), scales

    def rescaled(self, parameters: Tensor, gains: Tensor) -> Tensor:
        """Return parameters with which the same codes give each row times its gain."""
        return parameters * gains.view(-1, *[1] * (parameters.ndim - 1))

    def pack(self, codes: Tensor) -> Tensor:
        """Return the stored form: bytes in two's complement, or halves with the first one low."""
        codes = codes.to(torch.int16).to(torch.int8).contiguous()
        if self.bits > 4:
            return codes
        halves = F.pad(codes, (0, codes.shape[-1] % 2)).view(torch.uint8) & 15
        return halves[..., ::2] | halves[..., 1::2] << 4

    def unpack(self, packed: Tensor, inputs: int) -> Tensor:
        """Undo `pack`, for rows of so many inputs."""
        whole = packed.to(torch.int8 if self.low < 0 else torch.uint8)
        if self.bits > 4:
            return whole
        return (torch.stack([whole << 4, whole], -1) >> 4).flatten(-2)[..., :inputs]

    def unpack_levels(self, packed: Tensor, inputs: int) -> Tensor:
        """Return the levels of stored codes. A format may know a shorter way."""
        return self.levels(self.unpack(packed, inputs))

    def pack_parameters(self, parameters: Tensor) -> Tensor:
        """Return their stored form, which `unpack_parameters` turns into exactly these."""
        return parameters

    def unpack_parameters(self, packed: Tensor) -> Tensor:
        return packed.float()

    def encode(self, weight: Tensor, parameters: Tensor) -> Tensor:
        """Return the nearest code for each weight."""
        scales, offsets = self.affine(parameters)
        groups = self.grouped(weight)
        groups = groups if offsets is None else groups - offsets[..., None]
        return self.round(groups / scales[..., None]).flatten(1)

    def decode(self, codes: Tensor, parameters: Tensor) -> Tensor:
        """Return the float32 weights that codes stand for."""
        return self.scaled(self.levels(codes), parameters)

    def scaled(self, levels: Tensor, parameters: Tensor) -> Tensor:
        """Return the float32 weights that levels stand for."""
        scales, offsets = self.affine(parameters)
        groups = self.grouped(levels) * scales[..., None]
        return (groups if offsets is None else groups + offsets[..., None]).flatten(1)

    def grouped(self, matrix: Tensor) -> Tensor:
        """Return a matrix as `[outputs, groups, inputs in a group]`."""
        return torch.unflatten(matrix, 1, (-1, self.group_size or matrix.shape[1]))

    def row_bytes(self, inputs: int) -> int:
        """Return what one output's codes and parameters take."""
        row = torch.ones(1, inputs)
        return self.pack(row).nbytes + self.pack_parameters(self.fit(row)).nbytes


FORMATS = Registry(Format, "format", argument="format")  # type: ignore[type-abstract]
