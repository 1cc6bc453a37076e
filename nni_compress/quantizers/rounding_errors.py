"""Estimating what each format of a weight would add to the squared error, from its `Gradients`.

We take the errors of different rows to be independent, and a gradient's direction to be independent
of its length. A row's error `e` then costs `r * |Z e|^2 / sum(r)`, where `r` is the row's squared
gradient, summed over the tokens, and each row of `Z` is a token's input times the length of its
gradient. The errors are those of a sample of the rows, as GPTQ would leave them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nni_compress.execution.precision import full_precision
from nni_compress.number_formats.base import Format
from nni_compress.profiling.gradients import Sighting
from nni_compress.quantizers.targets import Target
from nni_compress.rounders.gptq import FactoredHessian
from nni_compress.rounders.grid import Grid
from nni_compress.rounders.head import factor_head

_ROWS = 64
_POSITIONS = 2048  # that are taken from one call of a convolution
_DAMPING, _QUIET = 0.2, 0.03  # about what `refit` has


@dataclass
class _Use:
    """What one way of using a weight has seen: as a product, or as a table to look up in.

    Attributes:
        inputs: The products' inputs, without padding.
        directions: The rows of `Z`. For a table those are the gradients themselves.
        squares: `r`, in parts that each have the indices of their rows.
    """

    inputs: list[Tensor] = field(default_factory=list)
    directions: list[Tensor] = field(default_factory=list)
    squares: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def add_lookup(self, seen: Sighting) -> None:
        for gradient in seen.gradients():
            self.directions.append(rows := gradient.flatten(0, -2) / seen.vectors**0.5)
            self.squares.append((seen.input.tensor.flatten(), rows.square().sum(1)))

    def add_product(self, seen: Sighting, inputs: int) -> None:
        """The groups of a convolution are taken together, and so are a layer's experts."""
        received = seen.input
        squares = sum(received.channels_last(each).square() for each in seen.gradients())
        assert isinstance(squares, Tensor)
        (patches, leading), (count, outputs) = received.patches(), squares.shape
        chosen = torch.arange(count, device=squares.device)
        if received.window is not None:
            order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
            chosen = chosen[order[:_POSITIONS]]
        x = patches[torch.unravel_index(chosen, patches.shape[:leading])].float().view(-1, inputs)
        lengths = squares[chosen].view(len(x), -1).sum(1) * count / len(chosen) / seen.vectors
        self.inputs.append(x[lengths > 0])
        self.directions.append(x * lengths.sqrt()[:, None])
        rows = torch.arange(outputs, device=x.device) + (seen.expert or 0) * outputs
        self.squares.append((rows, squares.sum(0)))


@torch.no_grad()
def rounding_errors(
    target: Target, stored: Tensor, formats: Sequence[Format], sightings: Sequence[Sighting]
) -> Tensor:
    """Return the error in each of the formats. `stored` is the weight, which may be on disk."""
    weight = target.layer.outputs_first(stored).flatten(1)
    products, lookups, costs = _Use(), _Use(), torch.zeros(len(formats))
    for seen in sightings:
        if seen.is_lookup:
            lookups.add_lookup(seen)
        else:
            products.add_product(seen, weight.shape[1])
    with full_precision(stored.device):
        is_solved = products.inputs and target.has_room
        factored = _factored(target, products, formats[-1]) if is_solved else None
        for use in (each for each in (products, lookups) if each.squares):
            costs += _costs(weight, formats, use, factored)
    return costs


def _costs(
    weight: Tensor, formats: Sequence[Format], use: _Use, factored: FactoredHessian | None
) -> Tensor:
    indices, parts = map(torch.cat, zip(*use.squares, strict=True))
    squares = parts.new_zeros(len(weight)).index_add_(0, indices, parts)
    # A row is sampled in proportion to its likely cost, as its errors grow with its weights.
    sizes = torch.linalg.vector_norm(weight, dim=1).to(squares).square()
    if not (totals := (squares * sizes).double().cumsum(0))[-1] > 0:
        return torch.zeros(len(formats))
    marks = (torch.arange(_ROWS).to(totals) + 0.5) / _ROWS * totals[-1]
    rows = torch.searchsorted(totals, marks)
    shares: Tensor = totals[-1] / (_ROWS * sizes[rows] * squares.sum())
    errors = _errors(weight[rows.to(weight.device)].to(squares), formats, factored)
    effects: Tensor = (errors @ torch.cat(use.directions).T).square_().sum(2)
    return (effects @ shares.to(effects)).cpu()


def _factored(target: Target, use: _Use, format: Format) -> FactoredHessian:
    x = torch.cat(use.inputs)
    gram = (x.T @ x)[None]
    if target.is_table:
        return factor_head(gram, target.layer.ref.is_tied, Grid(format))
    gram /= gram.diagonal(dim1=1, dim2=2).mean().clamp(min=1e-30)
    energy = gram.diagonal(dim1=1, dim2=2)
    energy += _DAMPING * energy.clamp(min=_QUIET)
    return FactoredHessian(gram, energy, 1e-6, Grid(format))


def _errors(rows: Tensor, formats: Sequence[Format], factored: FactoredHessian | None) -> Tensor:
    """Return `[formats, rows, inputs]`."""
    importance, errors = None if factored is None else factored.costs(), []
    for grid in map(Grid, formats):
        scales = grid.scales(rows, importance)
        errors.append(rows - grid.values(grid.nearest(rows, scales), scales))
    joined = torch.cat(errors)[None]
    return (joined if factored is None else factored.spread(joined)).view(len(formats), *rows.shape)


@torch.no_grad()
def input_errors(
    target: Target, stored: Tensor, formats: Sequence[Format], sightings: Sequence[Sighting]
) -> Tensor:
    """Return the error from rounding the inputs to bytes, in the blocks of each of the formats.

    llama.cpp does that on a CPU. An outlier then spoils 256 inputs for a K-quant, and 32 otherwise.
    """
    costs = dict.fromkeys((format.block_size for format in formats if format.block_size), 0.0)
    matrices = target.layer.as_matrices(target.layer.outputs_first(stored))
    for seen in (each for each in sightings if costs and each.vectors and not each.is_lookup):
        x = seen.input.tensor.float().flatten(0, -2)
        weight = matrices[seen.expert or 0].to(x)
        squares = sum((each.flatten(0, -2) @ weight).square() for each in seen.gradients())
        assert isinstance(squares, Tensor)
        for size in costs:
            steps = x.view(-1, size).abs().amax(1) / 127
            costs[size] += float(steps.square() @ squares.view(-1, size).sum(1)) / 12 / seen.vectors
    return torch.tensor([costs.get(format.block_size or 0, 0) for format in formats])
