"""How long a runtime takes for the operations of a convolutional network, in float and in bytes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


class Cost(NamedTuple):
    """A time, in units of one float multiply-add of a dense convolution."""

    per_output: float
    per_mac: float = 0

    def of(self, outputs: int, macs: float) -> float:
        return self.per_output * outputs + self.per_mac * macs


@dataclass(frozen=True)
class Costs:
    """These are constants, so that a model doesn't depend on the machine that quantised it.

    `benchmarks/operation_costs.py` measures them.

    Attributes:
        steps: For each kind of operation that it has on bytes, the cost in float and in bytes.
        conversion: Of turning one element into a byte or back, with any change of layout.
        call: What any one conversion costs besides.
        price: The share of the fastest model's time that removing a squared error of 1 is worth.
        float_weight: A price for each weight of a float layer, where that makes the file larger.
    """

    steps: Mapping[str, tuple[Cost, Cost]]
    conversion: float
    call: float
    price: float
    float_weight: float = 0


# A product on bytes takes 0.5 with AVX2 alone, and 0.28 with VNNI, which most servers have. The
# rest is with AVX2. A float convolution takes in the sum after it.
ONNXRUNTIME = Costs(
    {
        "convolution": (Cost(4, 1), Cost(7, 0.33)),
        "depthwise": (Cost(0, 2.7), Cost(10, 2)),
        "add": (Cost(0), Cost(9)),
        "mul": (Cost(9), Cost(14)),
        "cat": (Cost(8), Cost(8)),
        "pool": (Cost(5), Cost(5)),
        "hardswish": (Cost(9), Cost(14)),
        "silu": (Cost(24), Cost(30)),
        "sigmoid": (Cost(16), Cost(17)),
    },
    conversion=25,
    call=100_000,
    price=10,
)
# Its products on bytes are as on a CPU with dot-product instructions, which phones have. Without
# those they are no faster than in float. A function of one byte is a lookup in a table.
XNNPACK = Costs(
    {
        "convolution": (Cost(0, 1), Cost(7, 0.4)),
        "depthwise": (Cost(0, 3.3), Cost(0, 3.3)),
        "add": (Cost(6), Cost(8)),
        "mul": (Cost(3), Cost(8)),
        "pool": (Cost(5), Cost(5)),
        "hardswish": (Cost(3), Cost(8)),
        "silu": (Cost(22), Cost(16)),
        "sigmoid": (Cost(16), Cost(8)),
    },
    conversion=6,
    call=20_000,
    price=25,  # its conversions are cheap, so a few steps in float remove much noise
    float_weight=30,
)
