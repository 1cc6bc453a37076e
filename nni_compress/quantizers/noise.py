"""How much of the noise from rounding each layer's input arrives at the model's outputs.

A layer can't tell that by itself: a later norm may magnify what looked negligible. So a random mix
of the outputs is sent back through the model. Where it arrives as `g`, and rounding adds the
independent errors `d`, the outputs get about the sum of `(g * d)^2` as squared error.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.calibration.data import Calibration
from nni_compress.calibration.tap import Tap
from nni_compress.execution.batches import device_of, to_device
from nni_compress.execution.modes import evaluating, gradients_in_eval_mode, unfused_attention
from nni_compress.execution.outputs import predictions
from nni_compress.layers.calls import LayerCall, LayerInput
from nni_compress.profiling.distance import Spread, arguments_in, as_rows

# Returns what each of some ways to round would make of a layer's input, by the name of the way.
Roundings = Callable[[LayerInput], Mapping[str, Tensor]]

_BATCHES = 2


def noise_at_outputs(
    model: nn.Module, roundings: Mapping[int, Roundings], data: Calibration
) -> dict[tuple[int, str], float]:
    """Return the squared relative error that each way to round each layer would cause alone.

    Layers are named by the `id` of their weight. One that no gradient reaches is left out.
    """
    squares = defaultdict[tuple[int, str], float](float)

    def note(call: LayerCall, gradient: Tensor) -> None:
        for way, values in roundings[id(call.weight)](call.input).items():
            errors = (values - call.input.tensor).mul_(gradient)
            squares[id(call.weight), way] += float(errors.square_().sum())

    tap = Tap(roundings, note, at_input=True)
    total = send_back(model, data, list(data.batches)[-_BATCHES:], lambda: tap, tap.zero)
    return {key: noise / total for key, noise in squares.items() if total > 0}


def send_back(
    model: nn.Module,
    data: Calibration,
    batches: Sequence[Any],
    tapping: Callable[[], AbstractContextManager[Any]],
    zero: Tensor,
) -> float:
    """Send a mix of each batch's outputs back, and return the sum of squares that errors divide by.

    Args:
        tapping: Inside its block, the model adds `zero` wherever a gradient is wanted.
    """
    spread, generator = Spread(), torch.Generator().manual_seed(0)
    with (
        evaluating(model),
        unfused_attention(),
        gradients_in_eval_mode(model),
        torch.enable_grad(),
    ):
        for given in batches:
            batch, mixed = to_device(given, device_of(model)), torch.zeros(())
            with suppress(RuntimeError):  # not every model has gradients in eval mode
                with tapping():
                    outputs = predictions(data.run(model, batch))
                for path, output in outputs.items():
                    spread.add(path, rows := as_rows(path, output, arguments_in(batch)))
                    signs = torch.randn(rows.shape, generator=generator).sign_().to(rows)
                    mixed = mixed + (rows * signs).sum()
                torch.autograd.grad(mixed, zero)
    return spread.total()
