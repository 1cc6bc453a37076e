"""Which weights are quantised and to what, from the arguments and the `config_list`."""

from __future__ import annotations

import glob
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from torch import Tensor, nn

from nni_compress.calibration.regression import has_room_for_hessian
from nni_compress.config import values
from nni_compress.config.entries import SELECTORS, Entry, check_list, check_selector
from nni_compress.config.resolve import SelectionError, resolve
from nni_compress.errors import ConfigError, inside
from nni_compress.execution.tensors import Place, index_tensors
from nni_compress.layers.adapter import adapter_for
from nni_compress.layers.layout import Kind, StackedAxis
from nni_compress.layers.weight import LayerWeight
from nni_compress.number_formats.base import FORMATS, Format
from nni_compress.number_formats.int8 import Int8
from nni_compress.quantized.activations import dynamically_rounded
from nni_compress.quantized.mode import Mode
from nni_compress.quantized.weight import QuantizedWeight
from nni_compress.rounders.grid import Grid
from nni_compress.runtimes import RUNTIMES, Runtime

TYPES = ("weight", "input", "output")
FORMAT_KEYS = {"quant_bits", "format"}  # of an entry
_SMALLEST_GROUP = 16
_SMALL_HESSIAN = 1 << 25  # elements


def _bits(value: Any) -> int:
    known = sorted(
        {bits for runtime in RUNTIMES.values() for bits in runtime.formats}, reverse=True
    )
    if isinstance(value, int) and value in known:
        return value
    raise values.expected(" or ".join(map(str, known)))


def _types(value: Any) -> list[str]:
    return [values.one_of(TYPES).clean(name) for name in values.NAMES.clean(value)]


def _weight_bits(value: Any) -> int:
    if not isinstance(value, Mapping):
        return _bits(value)
    if any(value[key] != 8 for key in value if values.one_of(TYPES).clean(key) != "weight"):
        raise values.expected("8 for 'input' and 'output', which are rounded to bytes")
    return _bits(value.get("weight", 8))


BITS, FORMAT = values.Value(_bits), values.one_of(FORMATS)
GROUP_SIZE = values.Value(lambda size: size if size is None else values.integer(2).clean(size))
_KEYS = SELECTORS | {
    "exclude": values.FLAG,
    "quant_types": values.Value(_types),
    "quant_bits": values.Value(_weight_bits),
    "format": FORMAT,
    "quant_start_step": values.integer(0),
    "group_size": GROUP_SIZE,
}


@dataclass(eq=False)
class Target:
    """One weight that is being quantised, and what has been decided for it so far.

    Attributes:
        types: The `quant_types` of its entry, or None if that has none.
        is_table: Whether it is an embedding, or the head that has an output for each of its rows.
        ranges: Its `input_range` and `output_range`, as far as they are known.
        most_input: Its input is never larger, as after a ReLU6.
        room: How many times wider a static range is than what calibration showed.
        spare_room: The factor of `room` that the calibration data didn't ask for.
        error: The share of its output's energy that rounding its input adds as noise.
        is_float_in_torch: Whether only other runtimes round its input.
        reasons: What the report says of the choices.
    """

    layer: LayerWeight
    format: Format
    runtime: Runtime
    types: list[str] | None
    is_table: bool
    mode: Mode = field(default_factory=Mode)
    smoothing: Tensor | None = None
    ranges: dict[str, Tensor] = field(default_factory=dict)
    most_input: float = math.inf
    room: float = 1.0
    spare_room: float = 1.0
    error: float | None = None
    is_float_in_torch: bool = False
    reasons: list[str] = field(default_factory=list)

    @property
    def is_convolution(self) -> bool:
        return len(self.layer.shape) > 2

    @property
    def is_stacked(self) -> bool:
        return isinstance(self.layer.layout.outputs, StackedAxis)

    @property
    def is_solvable(self) -> bool:
        """Whether a rounder that needs statistics can have them."""
        is_own = not (self.is_table or self.layer.ref.is_tied)
        return self.layer.is_matrix and is_own and self.has_room

    @property
    def is_narrow_head(self) -> bool:
        """Whether it is a language model's head in a format that gains from the `HeadRounder`."""
        return self.is_table and self.layer.is_matrix and not isinstance(self.format, Int8)

    @property
    def has_room(self) -> bool:
        """A refit gains less in rounding than in pruning, so it is allowed less memory."""
        return has_room_for_hessian(self.layer, _SMALL_HESSIAN)

    def format_for(self, inputs: int, bits: int) -> Format:
        """Return the format that it would get by default, if its rows had this length."""
        kind = next(each for each in self.runtime.find_formats(bits) if each.fits(inputs))
        return kind(_fitting_group(inputs, kind.default_group_size, self.runtime))

    def bytes_in(self, format: Format) -> int:
        return self.layer.shape[0] * _row_bytes(format, self.layer.shape[1:].numel())

    def nearest_values(self) -> Tensor:
        """Return the parameter as it would be with each weight rounded by itself."""
        grid, matrix = self.grid(), self.matrix()
        scales = grid.scales(matrix)
        return self.layer.as_parameter(grid.values(grid.nearest(matrix, scales), scales))

    def dynamically_rounded(self, x: Tensor, dims: int) -> Tensor:
        return dynamically_rounded(x, dims, self.format if self.mode.shares_format else None)

    def set_mode(self, **changes: Any) -> None:
        self.mode = replace(self.mode, **changes)

    def matrix(self) -> Tensor:
        """Return the weight in float32, as `[outputs, inputs]`."""
        return self.layer.weight.flatten(1).float()

    def grid(self) -> Grid:
        rounds = self.mode.activations is not None
        constraint = self.runtime.constraint(self.format, self.layer, rounds_input=rounds)
        return Grid(self.format, self.smoothing, constraint)

    def quantized(self, codes: Tensor, scales: Tensor) -> QuantizedWeight:
        tensor = self.layer.ref.tensor
        return QuantizedWeight(
            tensor.shape,
            self.layer.layout.outputs,
            tensor.dtype,
            self.format,
            self.mode,
            codes=self.format.pack(codes),
            scales=self.format.pack_parameters(scales),
            factors=self.smoothing,
            **{name: each.clone() for name, each in self.ranges.items()},
        )


def check_config(config_list: Any, *, is_training: bool = False) -> list[Entry]:
    """Return a validated copy. None, or a list of only exclusions, stands for all other layers."""
    entries = []
    for index, given in enumerate([] if config_list is None else check_list(config_list)):
        entries.append(values.check_mapping(given, _KEYS, ("config_list", index)))
        with inside("config_list", index):
            check_selector(entry := entries[-1])
            if is_for_activations(entry) and not is_training:
                raise ConfigError(
                    "'quant_types' must be a list with 'weight' here; only QATQuantizer rounds "
                    "activations alone",
                    path=("quant_types",),
                )
            if is_for_activations(entry) and entry.get("quant_bits", 8) != 8:
                raise ConfigError("activations are rounded to 8 bits", path=("quant_bits",))
    return entries


def is_for_activations(entry: Entry) -> bool:
    """Tell whether an entry rounds only the inputs or the outputs of what it selects."""
    return not entry.get("exclude") and "weight" not in entry.get("quant_types", ["weight"])


def find_targets(
    model: nn.Module,
    entries: list[Entry],
    formats: Sequence[type[Format]] = (),
    group_size: int | None = None,
    runtime: Runtime = RUNTIMES["torch"],
) -> list[Target]:
    """Return a target for each weight that is selected and can be quantised.

    The formats and the group size are for those whose entry has none. Tables get more bits.
    """
    tensors, kinds = index_tensors(model), {Kind.FILTERS, Kind.TABLE}
    base = next(iter(base_entries(entries)), None)
    targets, head = [], _untied_head(model)
    for candidate, entry in resolve(model, tensors, entries, kinds, base).pruned:
        ref = tensors[candidate.place.name]
        found = (LayerWeight.at(p, tensors, entry) for p in ref.places if _is_supported(p))
        uses = [use for use in found if use and not runtime.keeps_float(use)]
        if len(uses) < len(ref.places) or len({use.layout.outputs for use in uses}) > 1:
            continue
        layer = min(uses, key=lambda use: use.layout.kind is Kind.TABLE)
        is_table = layer.module is head or any(use.layout.kind is Kind.TABLE for use in uses)
        choices, inputs = formats, layer.shape[1:].numel()
        if not formats or entry.keys() & FORMAT_KEYS:
            choices = runtime.find_formats(entry.get("quant_bits", 8), entry.get("format"))
        elif is_table:
            choices = runtime.find_formats(runtime.table_bits.get(formats[0].bits, 8))
        if len(layer.shape) > 2 and choices[0].bits < runtime.least_convolution_bits:
            choices = runtime.find_formats(runtime.least_convolution_bits)
        if (kind := next((each for each in choices if each.fits(inputs)), None)) is None:
            continue
        default = kind.default_group_size
        asked = entry.get("group_size", (None if is_table else group_size) or default)
        if kind.block_size and asked != default:
            raise ConfigError(f"{kind.name} has groups of {default}; leave group_size out")
        if runtime.is_served and asked and not (kind.bits == 4 and runtime.takes_group(asked)):
            raise ConfigError(
                f"{runtime.name} has groups of 32, 64 or 128, and only at four bits; it can't run "
                f"{kind.name} in groups of {asked}"
            )
        size = default if kind.block_size else _fitting_group(inputs, asked, runtime)
        mode = Mode(is_served=runtime.is_served)
        targets.append(Target(layer, kind(size), runtime, entry.get("quant_types"), is_table, mode))
        if size != asked and asked != default:
            targets[-1].reasons.append(f"groups of {asked} don't divide its width")
        if kind is not (first := choices[0]):
            targets[-1].reasons.append(
                f"{first.name} needs a multiple of {first.block_size} inputs"
            )
    if not targets:
        raise SelectionError(
            "there is nothing to quantise: no linear layer, convolution or embedding is selected "
            "whose width fits the format"
        )
    return targets


def base_entries(entries: list[Entry]) -> list[Entry]:
    """Return the entry that is implied before these, if all of them are exclusions."""
    return [{"op_types": ["default"]}] if all(each.get("exclude") for each in entries) else []


def entries_for(formats: Mapping[Target, Format]) -> list[Entry]:
    """Return the entries of a `config_list` that give these weights these formats."""
    names: dict[Format, list[str]] = {}
    for target, format in formats.items():
        own = (glob.escape(place.name) for place in target.layer.ref.places)
        names.setdefault(format, []).extend(own)
    return [
        {"tensor_fqn": own, "format": format.name}
        | ({} if format.block_size else {"group_size": format.group_size})
        for format, own in names.items()
    ]


def check_finite(targets: Sequence[Target]) -> None:
    for target in targets:
        if not target.layer.stored.isfinite().all():
            raise ConfigError(f"the weights of {target.layer.label!r} contain NaN or infinity")


@cache
def _row_bytes(format: Format, inputs: int) -> int:
    return format.row_bytes(inputs)


def _untied_head(model: nn.Module) -> nn.Module | None:
    """Return the last linear layer, if it has the shape of the largest table."""
    tables = [m.weight.shape for m in model.modules() if isinstance(m, nn.Embedding)]
    layers = [m for m in model.modules() if isinstance(m, nn.Linear)]
    return layers[-1] if layers and layers[-1].weight.shape == max(tables, default=None) else None


def _is_supported(place: Place) -> bool:
    adapter = adapter_for(place.module)
    is_table = adapter.kind is Kind.TABLE and getattr(place.module, "max_norm", None) is None
    return (adapter.is_matrix or is_table) and place.tensor.ndim > 1 and place.tensor.numel() > 0


def _fitting_group(width: int, asked: int | None, runtime: Runtime) -> int | None:
    """Return a size up to `asked` that divides the width, or None for whole rows.

    That is `asked` itself, or the largest that the runtime is fast at, or else the largest.
    """
    if asked is None or asked >= width:
        return None
    sizes = range(asked, min(asked, _SMALLEST_GROUP) - 1, -1)
    fitting = [size for size in sizes if width % size == 0]
    if runtime.has_only_fast_groups:
        return next(filter(runtime.takes_group, fitting), None)
    return min(fitting, key=lambda n: n != asked and not runtime.takes_group(n), default=None)
