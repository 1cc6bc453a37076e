"""What `quantize` and the search ask of a runtime."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn

from nni_compress.config import values
from nni_compress.errors import ConfigError, listing
from nni_compress.layers.weight import LayerWeight
from nni_compress.number_formats.base import FORMATS, Format
from nni_compress.number_formats.int4 import Int4
from nni_compress.number_formats.int8 import Int8
from nni_compress.rounders.grid import Constraint

# Times a model and the dense one afresh, and returns both times, the dense model's first.
Timer = Callable[[], list[float]]
RUNTIMES: dict[str, Runtime] = {}


class Runtime(ABC):
    """Which formats and activations a program executes, and how to time it.

    Attributes:
        formats: By their bits, the formats that it runs best.
        static_is_faster: Whether a range for each token costs a linear layer time.
        skips_zeros: Whether it can run `compile_sparse`'s layers.
    """

    name: ClassVar[str]
    formats: ClassVar[dict[int, type[Format]]] = {each.bits: each for each in (Int8, Int4)}
    static_is_faster: ClassVar[bool]
    skips_zeros: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        RUNTIMES[cls.name] = cls()

    def executes(self, format: type[Format]) -> bool:
        return format in self.formats.values()

    def find_format(self, bits: int, name: str | None) -> type[Format]:
        """Return the format of this name, or without one, the best that has so many bits."""
        if name is None:
            return self.formats[bits]
        if not self.executes(format := FORMATS.find(name)):
            own = listing(each.name for each in self.formats.values())
            raise ConfigError(f"{self.name} can't run {name!r}, but only {own}", path=("format",))
        return format

    def takes_bytes(self, format: Format) -> bool:
        """Tell whether weights of this format are faster with inputs that are rounded to bytes."""
        return type(format) in self.formats.values() and format.group_size is None

    def constraint(self, format: Format, layer: LayerWeight) -> Constraint | None:
        """Return what it asks of the codes of a layer whose inputs are rounded."""
        return None

    def gains_from_integers(self, device: torch.device) -> bool:
        """Tell whether a model on this device gets faster at eight bits."""
        return True

    @abstractmethod
    def timing(
        self, dense: nn.Module, dummy_input: Any, seconds: float
    ) -> Callable[[nn.Module], Timer]:
        """Return a function that makes a model ready to be timed, for about so many seconds."""


def find_runtime(name: Any) -> Runtime:
    return RUNTIMES[values.check(name, values.one_of(list(RUNTIMES)), "runtime")]
