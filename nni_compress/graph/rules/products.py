"""Rules for matrix products and `einsum`.

An axis that is summed over is held, unless the product is really a linear layer. In hand-written
attention, `q @ k.mT` sums over the head dimension, so only whole heads can be cut.
"""

from __future__ import annotations

import string
from collections.abc import Sequence

from torch import Tensor

from nni_compress.graph.call import Call
from nni_compress.graph.identities import Labels, labelled_axes
from nni_compress.graph.rules.broadcast import Operand, find_zeros, line_up, meet, operands
from nni_compress.graph.rules.layers import describe_layer
from nni_compress.graph.rules.registry import rule
from nni_compress.layers.layout import Axis


def contract(
    call: Call, tensors: Sequence[Tensor], terms: Sequence[str], out: str
) -> Labels | None:
    """Return the labels of the result of an `einsum`.

    Args:
        terms: The subscripts of each tensor, one character for each dimension and no ellipsis.
        out: The subscripts of the result.
    """
    parts = []
    for tensor, term in zip(tensors, terms, strict=True):
        summed = [
            dim for dim, letter in enumerate(term) if letter not in out or term.count(letter) > 1
        ]
        labels = find_zeros(call, tensor, call.labels(tensor))
        labels = call.hold(labels, summed, f"{call.place} sums over them")
        # A labelled axis that every operand has is a batch axis of the product: report it as heads.
        is_batched = [all(term[axis] in each for each in terms) for axis in labelled_axes(labels)]
        if labels is not None and summed and any(is_batched):
            call.ids.named.append((labels, "heads"))
        parts.append(line_up(tensor, labels, [term.index(x) if x in term else None for x in out]))
    return meet(call, parts, is_product=True)


def _batch_letters(count: int) -> str:
    """Return subscripts for `count` batch axes, numbered from the right: "210" for three.

    Digits can't clash with an equation's letters, and this order aligns them as broadcasting does.
    """
    return string.digits[:count][::-1]


def _matrix_product(call: Call, left: Tensor, right: Tensor) -> Labels | None:
    """Return the labels of `left @ right`, by writing it as an `einsum`."""
    rows = "m" if left.ndim > 1 else ""
    columns = "n" if right.ndim > 1 else ""
    terms = [
        f"{_batch_letters(max(0, left.ndim - 2))}{rows}k",
        f"{_batch_letters(max(0, right.ndim - 2))}k{columns}",
    ]
    out = _batch_letters(max(2, left.ndim, right.ndim) - 2) + rows + columns
    return contract(call, [left, right], terms, out)


@rule("matmul __matmul__ mm bmm")
def _matmul(call: Call) -> None:
    left, right = call.input, call.arg(1, "other", call.kwargs.get("mat2"))
    weight = call.ref(right)
    if weight is not None and right.ndim == 2:
        # This is a linear layer, but it has no bias into which constants could be folded.
        describe_layer(call, left, -1, weight, (Axis(0), Axis(1)), None).can_fold = False
    else:
        call.label_output(_matrix_product(call, left, right))


@rule("baddbmm")
def _baddbmm(call: Call) -> None:
    labels = _matrix_product(call, call.arg(1, "batch1"), call.arg(2, "batch2"))
    parts = [Operand(call.output, range(3), labels)]
    if call.kwargs.get("beta", 1) == 0:
        call.ignore(call.input)
    else:
        parts += operands(call, [call.input], 3)
    call.label_output(meet(call, parts))


@rule("einsum")
def _einsum(call: Call) -> None:
    equation, *tensors = call.args
    if isinstance(tensors[0], tuple | list):
        tensors = list(tensors[0])
    if not isinstance(equation, str) or "->" not in equation:
        return
    left, out = equation.replace(" ", "").split("->")
    terms = [
        term.replace("...", _batch_letters(max(0, tensor.ndim - len(term) + 3)))
        for term, tensor in zip([*left.split(","), out], [*tensors, call.output], strict=True)
    ]
    call.label_output(contract(call, tensors, terms[:-1], terms[-1]))
