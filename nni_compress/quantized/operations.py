"""What torch's functions mean for a tensor that is held as bytes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from nni_compress.layers.calls import by_name

Limits = tuple[float, float]
UNLIMITED = -math.inf, math.inf

# Their results hold only values of their input, or zeros, so they need no range of their own.
_MOVES = {"contiguous", "clone", "dropout", "flatten", "view", "reshape", "max_pool2d", "pad"}
# For each activation function, the inputs beyond which its output doesn't change, or hardly.
FLAT_BEYOND: Mapping[str, Limits] = {
    "hardswish": (-3, math.inf),
    "hardsigmoid": (-3, 3),
    "silu": (-8, math.inf),
    "sigmoid": (-9, 9),
}
FUSED = ("relu", "relu6", "hardswish", "silu")  # our kernel can apply these to its outputs


def plain_name(name: str) -> str:
    """Return "add" for `add_`, `__iadd__` and the like."""
    return name.removeprefix("__i").strip("_")


def only_moves(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if name == "pad":
        return not by_name("input pad mode value", args, kwargs).get("value")
    if name == "dropout":
        return not by_name("input p training", args, kwargs).get("training", True)
    return name in _MOVES


def clamp_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Limits | None:
    """Return the limits of a ReLU or its kin, which rounding to a range within them includes."""
    if (name := plain_name(name)) == "hardtanh":
        given = by_name("input min_val max_val", args, kwargs)
        low, high = given.get("min_val", -1), given.get("max_val", 1)
        return (low, high) if low <= 0 < high else None
    return {"relu": (0, math.inf), "relu6": (0, 6)}.get(name)


def is_global_pool(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Tell whether a call takes the mean over all the pixels of a batch of images."""
    if name not in ("mean", "adaptive_avg_pool2d") or not args or len(args[0].shape) != 4:
        return False
    if name == "mean":
        dims = by_name("input dim", args, kwargs).get("dim")
        return isinstance(dims, Sequence) and sorted(dim % 4 for dim in dims) == [2, 3]
    return by_name("input output_size", args, kwargs)["output_size"] in (1, (1, 1), [1, 1])


def fusable(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Return which of the functions in `FUSED` a call is, if any."""
    name = "relu6" if clamp_of(name, args, kwargs) == (0, 6) else plain_name(name)
    return name if name in FUSED else None
