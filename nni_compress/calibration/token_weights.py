"""How much an error in each token matters to a model that pools its tokens.

A vision transformer's class token is one row in 197, and least squares would neglect it, though in
the last blocks no other has any effect. So each token is weighted by the norm of the gradient that
a random mix of the model's outputs sends to it. The squared norm, which is what a second-order
expansion asks for, leaves too few tokens that count.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from nni_compress.calibration.tap import Tap
from nni_compress.execution.outputs import predictions
from nni_compress.layers.calls import LayerCall

_FLOOR = 0.05  # the least weight, over the mean


def token_weights(run: Callable[[], Any], layers: Container[int], seed: int) -> dict[int, Tensor]:
    """Return `[tokens, 1]` by the id of each layer's weight, for those that a gradient reaches."""
    weights = {}

    def note(call: LayerCall, gradient: Tensor) -> None:
        norms = gradient.float().flatten(0, -2).norm(dim=1, keepdim=True)
        if 0 < norms.mean() < torch.inf:
            weights[id(call.weight)] = norms / norms.mean() + _FLOOR

    with suppress(RuntimeError), torch.enable_grad():  # not every model has gradients in eval mode
        with (tap := Tap(layers, note, at_input=False)):
            output = next(iter(predictions(run()).values()))
        mix = torch.randn(output.shape, generator=torch.Generator().manual_seed(seed))
        if output.shape[1] > 1:  # only the differences between logits matter
            mix -= mix.mean(1, keepdim=True)
        torch.autograd.grad(output, tap.zero, mix.to(output))
    return weights
