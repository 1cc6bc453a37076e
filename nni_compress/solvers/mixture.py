"""Ridge regression for the experts of a mixture, whose outputs are added up for each token.

With `X_e` the inputs of expert `e`, and `S_e` the matrix that adds its rows to their tokens,
it minimises `|R - sum_e S_e X_e D_e'|^2 + ridge * sum_e |D_e|^2` over the changes `D_e`. There are
usually more unknowns than tokens, so it stops as soon as other tokens show no more gain.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_RIDGE = 3  # times the typical energy of an input; 1 and 10 were worse on held-out tokens
_STEPS = 3


class Routed(NamedTuple):
    """Some tokens. Each expert has the indices of those that it gets, and its inputs for them."""

    rows: Sequence[Tensor]
    inputs: Sequence[Tensor]
    residuals: Tensor

    def outputs(self, matrices: Sequence[Tensor] | Tensor) -> Tensor:
        total = torch.zeros_like(self.residuals)
        for rows, x, matrix in zip(self.rows, self.inputs, matrices, strict=True):
            total.index_add_(0, rows, x @ matrix.to(x).T)
        return total

    def correlations(self, errors: Tensor) -> Tensor:
        pairs = zip(self.rows, self.inputs, strict=True)
        return torch.stack([errors[rows].T @ x for rows, x in pairs])


def mixture_ridge(fitted: Routed, held_out: Routed) -> Tensor:
    """Return the changes as `[experts, outputs, inputs]`, by preconditioned conjugate gradients."""
    grams = torch.stack([x.T @ x for x in fitted.inputs])
    energies = grams.diagonal(dim1=1, dim2=2)
    # The prior is the same for all experts, so one that sees few tokens stays near what it was.
    ridge = _RIDGE * float(energies.mean(1)[energies.any(1)].nanmedian().nan_to_num(1))
    energies += ridge
    inverses = torch.cholesky_inverse(torch.linalg.cholesky(grams))

    errors, unseen = fitted.residuals.clone(), held_out.residuals.clone()
    gradient = fitted.correlations(errors)
    change, direction, previous = torch.zeros_like(gradient), torch.zeros_like(gradient), 1.0
    for step in range(_STEPS):
        if step:
            gradient = fitted.correlations(errors).sub_(change, alpha=ridge)
        preconditioned = gradient @ inverses
        if not (size := float(torch.dot(gradient.flatten(), preconditioned.flatten()))) > 0:
            break
        direction, previous = preconditioned.add_(direction, alpha=size / previous), size
        moved, moved_unseen = fitted.outputs(direction), held_out.outputs(direction)
        length = size / float(moved.square().sum() + ridge * direction.square().sum())
        best = float(((moved_unseen * unseen).sum() / moved_unseen.square().sum()).nan_to_num(0))
        change.add_(direction, alpha=(taken := min(max(best, 0), length)))
        if best < length / 2:
            break
        change.add_(direction, alpha=length - taken)
        errors.sub_(moved, alpha=length)
        unseen.sub_(moved_unseen, alpha=length)
    return change
