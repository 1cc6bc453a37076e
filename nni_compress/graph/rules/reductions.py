"""Rules for operations that work along some axes, such as sums, softmax, pooling and padding.

Those axes are held, so they keep their size. Channels on the other axes pass through.
"""

from __future__ import annotations

import re
from typing import Any

from torch import Tensor

from nni_compress.execution.batches import tensors_in
from nni_compress.graph.call import Call
from nni_compress.graph.rules.pointwise import elementwise
from nni_compress.graph.rules.registry import rule

_POOLS = " ".join(
    f"{kind}_pool{n}d{suffix}"
    for kind in ("avg", "max", "lp", "adaptive_avg", "adaptive_max")
    for n in (1, 2, 3)
    for suffix in ("", "_with_indices")
)


def _axes(dim: Any, tensor: Tensor) -> list[int]:
    """Turn a `dim` argument into a list of non-negative axes: all of them, if it names none."""
    dims = [dim] if type(dim) is not bool and isinstance(dim, int) else dim
    if not isinstance(dims, tuple | list) or not dims:
        return list(range(tensor.ndim))
    return [axis % max(1, tensor.ndim) for axis in dims]


def _give_all(call: Call, axes: list[int], why: str = "") -> None:
    """Hold `axes` of the input, and give its remaining labels to every output."""
    labels = call.held(call.input, axes, why)
    for output in tensors_in(call.output):
        is_reduced = labels is not None and output.ndim < labels.ndim
        call.label_output(labels.squeeze(tuple(axes)) if is_reduced else labels, output)  # type: ignore[union-attr]


@rule(
    """sum mean prod amax amin std var var_mean std_mean logsumexp any all argmax argmin median
    softmax log_softmax softmin cumsum cumprod"""
)
def _reduce(call: Call) -> None:
    dim = call.arg(1, "dim")
    _give_all(call, _axes(dim, call.input), f"{call.place} reduces over them")


@rule("max min")
def _extreme(call: Call) -> None:
    """Treat `max(a, b)` as element-wise, and `max(a)` or `max(a, dim)` as a reduction."""
    (elementwise if isinstance(call.arg(1, "other"), Tensor) else _reduce)(call)


@rule("norm linalg_norm linalg_vector_norm normalize")
def _norm(call: Call) -> None:
    _give_all(call, _axes(call.arg(2, "dim"), call.input), f"{call.place} reduces over them")


@rule("sort topk")
def _sort(call: Call) -> None:
    _give_all(call, _axes(call.arg(1 + (call.name == "topk"), "dim", -1), call.input))


@rule("flip")
def _flip(call: Call) -> None:
    _give_all(call, _axes(call.args[1:] if len(call.args) > 2 else call.arg(1, "dims"), call.input))


@rule("roll")
def _roll(call: Call) -> None:
    _give_all(call, _axes(call.arg(2, "dims"), call.input))


@rule("tril triu")
def _triangle(call: Call) -> None:
    _give_all(call, [-2, -1])


@rule(_POOLS)
def _pool(call: Call) -> None:
    dimensions = int(re.findall(r"(\d)d", call.name)[0])
    _give_all(call, list(range(-dimensions, 0)))


@rule("interpolate")
def _resize(call: Call) -> None:
    _give_all(call, list(range(2, call.input.ndim)))


@rule("grid_sample torchvision.roi_align torchvision.roi_pool")
def _sample(call: Call) -> None:
    call.passes(call.input, fixed=[0, *range(2, call.input.ndim)])


@rule("pad")
def _pad(call: Call) -> None:
    amounts = call.arg(1, "pad")
    _give_all(call, [-1 - index // 2 for index, amount in enumerate(amounts) if amount])
