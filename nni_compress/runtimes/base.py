"""What `quantize` and the search ask of a runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from nni_compress.config import values
from nni_compress.errors import ConfigError, listing
from nni_compress.formats.save import to_file
from nni_compress.kernels.integer.operators import GROUP_MULTIPLE
from nni_compress.layers.weight import LayerWeight
from nni_compress.number_formats.base import FORMATS, Format
from nni_compress.number_formats.fp8 import Fp8
from nni_compress.number_formats.int4 import Int4
from nni_compress.number_formats.int8 import Int8
from nni_compress.profiling.by_layer import LayerCosts, seconds_by_layer
from nni_compress.rounders.grid import Constraint
from nni_compress.runtimes.costs import ONNXRUNTIME, Costs

# Times a model and the dense one afresh, and returns both times, the dense model's first.
Timer = Callable[[], list[float]]
RUNTIMES: dict[str, Runtime] = {}


class Runtime:
    """Which formats and activations a program executes, and how to time it.

    Attributes:
        formats: For each number of bits, the formats that it runs. Of those that fit a layer, the
            first is the most accurate.
        table_bits: For each number of bits, how many an embedding and its head get.
        least_convolution_bits: It has no kernel for a convolution with narrower weights.
        has_only_fast_groups: Whether it can't run a size of groups that `takes_group` declines.
        static_is_faster: Whether a range for each token costs a linear layer time.
        keeps_bytes: Whether a convolution computes with integers only if its output is rounded too.
        costs: Those by which we then choose what to round. Any other model is prepared for ONNX.
        skips_zeros: Whether it can run `compile_sparse`'s layers.
        runs_text: Whether it runs only language models, and from files that hold their tokenizer.
            We then can't time it.
        limit_of_size: If it `runs_text`, a sentence on why its files can't be smaller.
        activations: The ways to round them that a user may ask for. If there are none, it always
            rounds them, as the weights' format has it.
        is_served: Whether it rounds tokens to the weights' own format, and has no step for
            smoothing, which must then be folded away.
    """

    name: ClassVar[str]
    formats: ClassVar[Mapping[int, Sequence[type[Format]]]] = {8: [Int8], 4: [Int4]}
    table_bits: ClassVar[Mapping[int, int]] = {}
    least_convolution_bits: ClassVar[int] = 0
    has_only_fast_groups: ClassVar[bool] = False
    static_is_faster: ClassVar[bool] = False
    keeps_bytes: ClassVar[bool] = False
    costs: ClassVar[Costs] = ONNXRUNTIME
    skips_zeros: ClassVar[bool] = False
    runs_text: ClassVar[bool] = False
    limit_of_size: ClassVar[str]
    activations: ClassVar[Sequence[str]] = ("dynamic", "static")
    is_served: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        RUNTIMES[cls.name] = cls()

    def own_formats(self, least_bits: int = 0) -> list[type[Format]]:
        """Return them from the fewest bits to the most."""
        return [
            f for bits in sorted(self.formats) if bits >= least_bits for f in self.formats[bits]
        ]

    def named_formats(self) -> list[type[Format]]:
        """Return those that `format` may name, which `bits` alone might never choose."""
        return self.own_formats()

    def choices(self, inputs: int) -> list[Format]:
        """Return those among which a size is filled, for rows of this length."""
        return [kind() for kind in self.own_formats() if kind.fits(inputs)]

    def find_formats(self, bits: int, name: str | None = None) -> list[type[Format]]:
        """Return the format of this name, or else of these bits, and those to fall back on."""
        if name is None:
            if bits not in self.formats:
                known = " or ".join(map(str, self.formats))
                raise ConfigError(
                    f"the weights' bits are {bits}, but must be {known} for {self.name}",
                    path=("bits",),
                )
            return self.own_formats(bits)
        if (format := FORMATS.find(name)) not in self.named_formats():
            own = listing((each.name for each in self.named_formats()), 12)
            raise ConfigError(f"{self.name} can't run {name!r}, but only {own}", path=("format",))
        return [format, *self.own_formats(format.bits)]

    def check_installed(self) -> None:
        """Raise if a package that runs its files is missing."""

    def prepared(self, model: nn.Module, tokenizer: Any) -> nn.Module:
        """Return the model, or a copy in the shapes that it needs. Raise if it can't run it."""
        return model

    def keeps_float(self, layer: LayerWeight) -> bool:
        """Tell whether it can't take this weight quantised."""
        return False

    def fused_name(self, name: str) -> str:
        """Return the same name for all weights that it fuses, and that must be quantised alike."""
        return name

    def file_size(self, model: nn.Module, tokenizer: Any = None) -> int:
        return to_file(model).size()

    def takes_group(self, size: int) -> bool:
        """Tell whether it is fast with groups of so many weights."""
        return size % GROUP_MULTIPLE == 0

    def takes_bytes(self, format: Format) -> bool:
        """Tell whether weights of this format are faster with inputs that are rounded to bytes."""
        return type(format) in (*self.own_formats(), Fp8) and format.group_size is None

    def constraint(
        self, format: Format, layer: LayerWeight, *, rounds_input: bool
    ) -> Constraint | None:
        """Return what it asks of a layer's codes and scales."""
        return None

    def gains_from_integers(self, device: torch.device) -> bool:
        """Tell whether a model on this device gets faster at eight bits."""
        return True

    def layer_times(
        self, model: nn.Module, dummy_input: Any, timer: Timer, seconds: float
    ) -> LayerCosts:
        """Return the time of each layer, in any unit. `timer` is the model's, from `timing`."""
        return seconds_by_layer(model, dummy_input, seconds)

    def timing(
        self, dense: nn.Module, dummy_input: Any, seconds: float
    ) -> Callable[[nn.Module], Timer]:
        """Return a function that makes a model ready to be timed, for about so many seconds."""
        raise ConfigError(f"we can't time {self.name}; give a budget in bytes", path=("latency",))


def find_runtime(name: Any) -> Runtime:
    return RUNTIMES[values.check(name, values.one_of(list(RUNTIMES)), "runtime")]
