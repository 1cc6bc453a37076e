"""What each unit costs when a layer's inputs are given up, the cheapest first."""

from __future__ import annotations

import torch
from torch import Tensor

_ROUNDS = 24


def elimination_costs(inverse: Tensor, weight: Tensor, units: Tensor) -> dict[int, float]:
    """The squared error that each unit adds at its turn, with the others refitted each time.

    A unit with the columns `c` costs `trace(W_c [H^-1]_cc^-1 W_c')` (Hassibi and Stork, 1993).
    Costs never fall from one turn to the next, so the lowest few are those that went first.

    Args:
        inverse: Of the inputs' second moments `H`.
        weight: `[outputs, inputs]`, the best fit with all inputs.
        units: The unit of each input; -1 for those that stay.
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
        coupling = inverse[out][:, stay]
        shift = torch.linalg.solve(inverse[out][:, out], coupling)
        weight = weight[:, stay] - weight[:, out] @ shift
        inverse, units = inverse[stay][:, stay].addmm_(coupling.T, shift, alpha=-1), units[stay]
    return costs


def _prices(inverse: Tensor, weight: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
    """The units that are left, and what each would cost if it alone went now."""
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
    """The first few ranked units, but not two that are cheap as stand-ins for each other."""
    candidates = ranked[:count]
    first = (units[None] == candidates[:, None]).int().argmax(1)
    block = inverse[first][:, first]
    correlation = block.square() / (block.diagonal()[:, None] * block.diagonal())
    return set(candidates[~(correlation.tril(-1) > 0.1).any(1)].tolist())
