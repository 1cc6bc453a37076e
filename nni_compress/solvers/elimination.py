"""Greedy backward elimination: what it costs to give up a layer's inputs, the cheapest first."""

from __future__ import annotations

import torch
from torch import Tensor

from nni_compress.solvers.linalg import submatrix

_ROUNDS = 24  # several units go in each round, so that wide layers stay fast


def elimination_costs(inverse: Tensor, weight: Tensor, units: Tensor) -> dict[int, float]:
    """Return the squared error that each unit adds when it is removed, in greedy order.

    A *unit* is a set of inputs that go together, such as a channel or a head. Removing the one
    with the columns `c`, and refitting the rest, costs `trace(W_c [H^-1]_cc^-1 W_c')` (Hassibi and
    Stork, 1993). We never let the cost fall from one removal to the next, so the `k` lowest
    costs belong to the units that went first.

    Args:
        inverse: `H^-1`, for one group.
        weight: `[outputs, inputs]`, the best fit that uses all inputs.
        units: The unit of each input, or -1 for an input that must stay.
    """
    costs: dict[int, float] = {}
    per_round, highest = max(1, len(units[units >= 0].unique()) // _ROUNDS), 0.0
    while (units >= 0).any():
        names, prices = _prices(inverse, weight, units)
        going = _cheapest(inverse, units, names[prices.argsort(stable=True)], per_round)
        for name, price in sorted(
            zip(names.tolist(), prices.tolist(), strict=True), key=lambda x: x[1]
        ):
            if name in going:
                costs[name] = highest = max(price, highest * (1 + 1e-9) + 1e-30)

        gone = torch.isin(units, torch.tensor(list(going), device=units.device))
        out, stay = gone.nonzero().flatten(), (~gone).nonzero().flatten()
        coupling = inverse[out].index_select(1, stay)
        shift = torch.linalg.solve(inverse[out][:, out], coupling)
        weight = weight.index_select(1, stay).addmm_(weight[:, out], shift, alpha=-1)
        inverse = submatrix(inverse, stay).addmm_(coupling.T, shift, alpha=-1)
        units = units[stay]
    return costs


def _prices(inverse: Tensor, weight: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
    """Return the units that are left, and what it would cost to remove each by itself."""
    columns = (units >= 0).nonzero().flatten()
    columns = columns[units[columns].argsort(stable=True)]
    names, sizes = units[columns].unique_consecutive(return_counts=True)
    starts, prices = sizes.cumsum(0) - sizes, weight.new_empty(len(names))
    for size in sizes.unique().tolist():
        own = columns[starts[sizes == size, None] + torch.arange(size, device=units.device)]
        blocks, parts = inverse[own[:, :, None], own[:, None]], weight.T[own]
        prices[sizes == size] = (
            torch.linalg.solve(blocks, parts @ parts.mT).diagonal(dim1=1, dim2=2).sum(1)
        )
    return names, prices


def _cheapest(inverse: Tensor, units: Tensor, ranked: Tensor, count: int) -> set[int]:
    """Return up to `count` of the first units in `ranked`, to be removed in one round.

    Two correlated units are each cheap only while the other stays, so the second waits.
    """
    candidates = ranked[:count]
    first = (units[None] == candidates[:, None]).int().argmax(1)
    block = inverse[first][:, first]
    correlation = block.square() / (block.diagonal()[:, None] * block.diagonal())
    return set(candidates[~(correlation.tril(-1) > 0.1).any(1)].tolist())
