"""How a quantised layer treats its activations."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Mode:
    """These fields are stored in files and pickles, and none depends on a machine.

    Attributes:
        activations: "static" or "dynamic" if the input is rounded to bytes, and otherwise None.
        is_optional: Whether that is only for speed. In a kind of layer that the integer
            kernel lacks, torch then leaves its input as it is.
        is_float_if_grouped: Whether a grouped convolution counts as such a kind. It does in models
            from before the kernel had groups, whose results must stay as they were.
        is_symmetric: Whether its static ranges have their zero point in the middle.
        rounds_output: Whether the output is rounded to `output_range` too.
        outputs_uint8: Whether the output may be `Deferred`, in the next layer's range.
        fused: The activation function that is then expected, and applied before the rounding.
        channels_last: Whether a convolution may return that memory format, which is faster.
        shares_format: Whether a dynamic input is rounded as the weights' format has it, in
            `round_tokens`, and so without a zero point.
        is_served: Whether it was made for vLLM, which then has the last word on its folder.
        is_sparse: Whether the product skips the blocks of 1x4 weights that are zero.
    """

    activations: str | None = None
    is_optional: bool = False
    rounds_output: bool = False
    outputs_uint8: bool = False
    fused: str = "relu"
    channels_last: bool = True
    is_sparse: bool = False
    is_float_if_grouped: bool = False
    is_symmetric: bool = False
    shares_format: bool = False
    is_served: bool = False

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(with_present_names(state))


def with_present_names(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Read a mode from a saved model of version 2, or from a pickle of that time.

    Its `is_slower` said that one machine had no integer kernel for the layer, or a slow one.
    """
    mode = {**asdict(Mode()), **stored}
    if "is_slower" in mode:
        mode["is_optional"] = mode["is_float_if_grouped"] = mode.pop("is_slower")
        mode["outputs_uint8"] = mode.pop("hands_on_bytes")
    return mode
