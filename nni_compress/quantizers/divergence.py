"""Estimating the KL divergence that each format of each weight would cause, from one backward pass.

To second order it is half the squared error of the logits, weighted by the softmax's Fisher matrix.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nni_compress.blockwise.backward import backward_by_block
from nni_compress.calibration.data import Calibration, evenly_spaced
from nni_compress.errors import ConfigError
from nni_compress.execution.offloading import offloaded_tensors
from nni_compress.execution.padding import real_tokens
from nni_compress.number_formats.base import Format
from nni_compress.profiling.distance import arguments_in
from nni_compress.profiling.gradients import Gradients, Sample, Spotter, random_vectors
from nni_compress.quantizers.rounding_errors import input_errors, rounding_errors
from nni_compress.quantizers.targets import Target
from nni_compress.support.progress import Progress

_BATCHES = 3


class Divergence(NamedTuple):
    """The mean divergence from rounding one weight, and from the runtime rounding its inputs."""

    of_weights: float
    of_inputs: float


def estimate_divergences(
    model: nn.Module, choices: Mapping[Target, Sequence[Format]], data: Calibration
) -> dict[Target, list[Divergence]]:
    """Return what each weight would cause in each of its formats, if it alone were rounded."""
    data = data.with_batches(evenly_spaced(list(data.batches), _BATCHES))
    by_name = {target.layer.ref.name: target for target in choices}
    gradients, generator, tokens = Gradients(), torch.Generator().manual_seed(0), 0

    def gradient_at(logits: Tensor, batch: Any) -> Tensor:
        nonlocal tokens
        if not logits.isfinite().all():
            raise ConfigError("the model's logits contain NaN or infinity")
        real = real_tokens(arguments_in(batch), "", logits.shape[:-1])
        tokens += logits.shape[:-1].numel() if real is None else int(real.sum())
        vectors = random_vectors(logits, logits.float().softmax(-1), generator).flatten(0, -2)
        return (vectors if real is None else vectors * real[:, None]).view_as(logits).to(logits)

    @contextmanager
    def watch(names: Mapping[int, str], batch: Any) -> Iterator[Tensor]:
        wanted = {key: name for key, name in names.items() if name in by_name}
        with (spotter := Spotter(gradients, wanted, Sample(0, None))):
            yield spotter.zero

    outside = {name for name, target in by_name.items() if target.is_table}
    readers, estimates = offloaded_tensors(model), {}

    def settle(names: set[str]) -> None:
        for name in names:
            target = by_name[name]
            stored = readers[name]() if name in readers else target.layer.stored
            arguments = target, stored, choices[target], gradients.of(name)
            errors = torch.stack([rounding_errors(*arguments), input_errors(*arguments)], 1)
            estimates[target] = [Divergence(*each) for each in (errors / (2 * tokens)).tolist()]
            gradients.forget(name)

    with Progress("estimating what each format costs"):
        for _ in backward_by_block(model, data, gradient_at, watch):
            settle(set(filter(gradients.of, gradients.sightings)) - outside)
        settle({name for name, target in by_name.items() if target not in estimates})
    return estimates
