"""Profiling a model: its parameters, multiply-accumulates (MACs), file size and latency."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from nni_compress.errors import listing
from nni_compress.execution.models import unwrap
from nni_compress.execution.modes import entry_point
from nni_compress.execution.offloading import is_offloaded, offloaded_tensors
from nni_compress.formats.quantized import placeholder
from nni_compress.formats.save import to_file
from nni_compress.kernels.sparse.layers import as_dense
from nni_compress.profiling.macs import count_macs
from nni_compress.profiling.timing import latencies_ms
from nni_compress.profiling.unhandled import unhandled_weights
from nni_compress.quantized.swapping import places_of_weights, with_floats
from nni_compress.quantized.weight import QuantizedWeight
from nni_compress.support.tables import Rows, format_table


@dataclass(frozen=True)
class LayerProfile:
    """The parameters and MACs of one module, not counting those of its submodules.

    Attributes:
        bits: Those of each number in its weight.
        bytes: What its parameters take in memory, with any scales and ranges.
    """

    name: str
    type: str
    params: int
    nonzeros: int
    macs: int
    bits: int = 0
    bytes: int = 0


@dataclass(frozen=True, repr=False)
class Profile(Rows[LayerProfile]):
    """A model's costs on one example input. It prints as a table with a row for each layer.

    MACs and latency are for the whole example; they are not divided by its batch size.

    Attributes:
        macs: Multiply-accumulates in matrix products, convolutions and attention.
            Multiplications by zero weights are counted too.
        bytes: The size of the file that `save` writes; for an offloaded model, of its parameters.
        latency_ms: The median time of a forward pass on the model's device.
        uncounted: The large weights whose products are missing from `macs`.
    """

    layers: tuple[LayerProfile, ...]
    params: int
    nonzeros: int
    macs: int
    bytes: int
    latency_ms: float
    uncounted: tuple[str, ...] = ()

    def __repr__(self) -> str:
        size = sum(row.bytes for row in self)
        total = LayerProfile("total", "", self.params, self.nonzeros, self.macs, 0, size)
        rows = [
            [
                *(row.name, row.type, f"{row.params:,}", f"{row.nonzeros:,}", f"{row.macs:,}"),
                *(str(row.bits or ""), f"{row.bytes:,}"),
            ]
            for row in (*self.layers, total)
        ]
        header = ["layer", "type", "params", "non-zeros", "MACs", "bits", "bytes"]
        shown = 7 if any(0 < row.bits <= 8 for row in self) else 5  # floats need neither
        table = format_table(header[:shown], [row[:shown] for row in rows], "<<>>>>>"[:shown])
        lines = [table, f"{self.bytes:,} bytes when saved; {self.latency_ms:.3g} ms a call"]
        if self.uncounted:
            lines.append(
                f"The MACs of {listing(self.uncounted)} can't be counted, and are missing."
            )
        return "\n".join(lines)


@entry_point("profiling")
def profile(model: nn.Module, dummy_input: Any) -> Profile:
    """Measure a model's costs in eval mode, without changing it. Tied tensors count once.

    Examples:
        >>> costs = nc.profile(nn.Linear(8, 4), torch.randn(10, 8))
        >>> costs.params, costs.macs
        (36, 320)
    """
    dense = with_floats(as_dense(unwrap(model)), placeholder)
    macs = count_macs(dense, dummy_input)
    params, nonzeros, sizes, bits = (Counter[str]() for _ in range(4))
    for name, value in each_parameter(unwrap(model)):
        layer = name.rpartition(".")[0]
        params[layer] += value.numel()
        nonzeros[layer] += count_nonzeros(value)
        sizes[layer] += value.nbytes
        if isinstance(value, QuantizedWeight):
            bits[layer] = value.bits
        else:
            bits.setdefault(layer, 8 * value.itemsize)
    layers = tuple(
        LayerProfile(
            name,
            type(module).__name__,
            *(each[name] for each in (params, nonzeros, macs, bits, sizes)),
        )
        for name, module in dense.named_modules()
        if params[name] or macs[name]
    )
    (latency,) = latencies_ms([model], dummy_input)
    size, uncounted = sizes.total(), []
    if not is_offloaded(model):
        size, unhandled = to_file(model).size(), unhandled_weights(dense, dummy_input)
        uncounted = [name for name, use in unhandled.items() if not use.is_counted]
    totals = params.total(), nonzeros.total(), macs.total()
    return Profile(layers, *totals, size, latency, tuple(uncounted))


def each_parameter(model: nn.Module) -> Iterator[tuple[str, Tensor | QuantizedWeight]]:
    """Yield each parameter once. Those that are offloaded are read one at a time."""
    model = as_dense(model)
    integers = {places[0].name: weight for weight, places in places_of_weights(model).items()}
    readers = offloaded_tensors(model)
    # Offloading unties tensors, but a model of transformers remembers which were tied.
    ties: Mapping[str, str] = getattr(model, "all_tied_weights_keys", {}) if readers else {}
    seen = set()
    for name, parameter in with_floats(model, placeholder).named_parameters():
        if name in integers:
            yield name, integers[name]
        elif ties.get(name, name) not in seen:
            seen.add(ties.get(name, name))
            yield name, readers[name]() if name in readers else parameter


def count_nonzeros(value: Tensor | QuantizedWeight) -> int:
    tensor = value if isinstance(value, Tensor) else value.decoded()
    return int(tensor.count_nonzero())
