"""Estimating the KL divergence that each format of each weight would cause, from one backward pass.

A random vector whose covariance is the softmax's Fisher matrix is sent back from the logits. If `g`
is then the gradient of a layer's output, a change `d` in that output costs `(g . d)^2 / 2` for each
token, to second order. We take the errors of different rows of a weight to be independent, and a
gradient's direction to be independent of its length. A row's error `e` then costs
`r * |Z e|^2 / (2 * sum(r))`, where `r` is the row's squared gradient, summed over the tokens, and
each row of `Z` is a token's input times the length of its gradient.

The errors are those of a sample of the rows, as GPTQ would leave them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.blockwise.backward import backward_by_block
from nni_compress.calibration.data import Calibration
from nni_compress.errors import ConfigError
from nni_compress.execution.offloading import offloaded_tensors
from nni_compress.execution.padding import real_tokens
from nni_compress.execution.precision import full_precision
from nni_compress.execution.torch_private import base_of
from nni_compress.execution.watching import Intercepting
from nni_compress.layers.adapter import parse_call
from nni_compress.number_formats.base import Format
from nni_compress.profiling.distance import arguments_in
from nni_compress.quantizers.targets import Target
from nni_compress.rounders.gptq import FactoredHessian
from nni_compress.rounders.grid import Grid
from nni_compress.rounders.head import factor_head

_ROWS = 64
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


def estimate_divergences(
    model: nn.Module, choices: Mapping[Target, Sequence[Format]], data: Calibration
) -> dict[Target, list[float]]:
    """Return each weight's mean KL divergence in each of its formats, if it alone were rounded."""
    by_name = {target.layer.ref.name: target for target in choices}
    seen = defaultdict[str, dict[str, _Use]](lambda: defaultdict(_Use))
    generator, tokens = torch.Generator().manual_seed(0), 0

    def gradient_at(logits: Tensor, batch: Any) -> Tensor:
        nonlocal tokens
        if not logits.isfinite().all():
            raise ConfigError("the model's logits contain NaN or infinity")
        real = real_tokens(arguments_in(batch), "", logits.shape[:-1])
        tokens += logits.shape[:-1].numel() if real is None else int(real.sum())
        vectors = _fisher_vectors(logits.flatten(0, -2), generator)
        return (vectors if real is None else vectors * real[:, None]).view_as(logits).to(logits)

    @contextmanager
    def watch(names: Mapping[int, str], batch: Any) -> Iterator[Tensor]:
        uses = {key: seen[name] for key, name in names.items() if name in by_name}
        zero = torch.zeros((), requires_grad=True)
        with Intercepting(partial(_tapped, uses, zero)):
            yield zero

    outside = {name for name, target in by_name.items() if target.is_table}
    readers, estimates = offloaded_tensors(model), {}

    def settle(names: set[str]) -> None:
        for name in names:
            target, uses = by_name[name], seen.pop(name, {})
            stored = readers[name]() if name in readers else target.layer.stored
            with torch.no_grad(), full_precision(stored.device):
                costs = _costs(target, target.layer.outputs_first(stored), choices[target], uses)
            estimates[target] = (costs / tokens).tolist()

    for _ in backward_by_block(model, data, gradient_at, watch):
        settle({name for name, uses in seen.items() if uses} - outside)
    settle({name for name, target in by_name.items() if target not in estimates})
    return estimates


def _fisher_vectors(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Return a vector for each row, with the covariance `diag(p) - p p'`."""
    p = logits.float().softmax(1)
    signs = torch.randint(2, (p.shape[1] + len(p),), generator=generator).to(p) * 2 - 1
    vectors = p.sqrt().mul_(signs.unfold(0, p.shape[1], 1)[: len(p)])
    return vectors.addcmul_(p, vectors.sum(1, keepdim=True), value=-1)


def _tapped(
    uses: Mapping[int, dict[str, _Use]], zero: Tensor, func: Any, args: Any, kwargs: Any
) -> Any:
    """Make a call, and have its gradient noted if it applies one of the weights, or one expert."""
    name, output = getattr(func, "__name__", ""), func(*args, **kwargs)
    if not torch.is_grad_enabled():
        return output
    if name == "embedding" and id(args[1]) in uses:
        note = partial(_note_lookup, uses[id(args[1])]["table"], args[0])
    elif (call := parse_call(name, args, kwargs)) and id(whole := base_of(call.weight)) in uses:
        expert = (call.weight.storage_offset() - whole.storage_offset()) // call.weight.numel()
        note = partial(_note_product, uses[id(whole)]["product"], call.input.tensor, expert)
    else:
        return output
    output = output + zero
    output.register_hook(note)
    return output


def _note_lookup(use: _Use, indices: Tensor, gradient: Tensor) -> None:
    rows = gradient.float().flatten(0, -2)
    use.directions.append(rows)
    use.squares.append((indices.flatten(), rows.square().sum(1)))


def _note_product(use: _Use, x: Tensor, expert: int, gradient: Tensor) -> None:
    x, squares = x.detach().float().flatten(0, -2), gradient.float().flatten(0, -2).square()
    lengths, outputs = squares.sum(1).sqrt(), squares.shape[1]
    use.inputs.append(x[lengths > 0])
    use.directions.append(x * lengths[:, None])
    use.squares.append((torch.arange(outputs, device=x.device) + expert * outputs, squares.sum(0)))


def _costs(
    target: Target, weight: Tensor, formats: Sequence[Format], uses: Mapping[str, _Use]
) -> Tensor:
    factored = _factored(target, uses["product"], formats[-1]) if "product" in uses else None
    costs = torch.zeros(len(formats))
    for use in uses.values():
        indices, parts = map(torch.cat, zip(*use.squares, strict=True))
        squares = parts.new_zeros(len(weight)).index_add_(0, indices, parts)
        # A row is sampled in proportion to its likely cost, as its errors grow with its weights.
        sizes = torch.linalg.vector_norm(weight, dim=1).to(squares).square()
        if (totals := (squares * sizes).double().cumsum(0))[-1] > 0:
            marks = (torch.arange(_ROWS).to(totals) + 0.5) / _ROWS * totals[-1]
            rows = torch.searchsorted(totals, marks)
            shares = totals[-1] / (_ROWS * sizes[rows] * squares.sum())
            errors = _errors(weight[rows.to(weight.device)].to(squares), formats, factored)
            effects = (errors @ torch.cat(use.directions).T).square_().sum(2)
            costs += (effects @ shares.to(effects)).cpu() / 2
    return costs


def _factored(target: Target, use: _Use, format: Format) -> FactoredHessian:
    """All of a layer's experts are taken together."""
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
