"""How far a planned cut moves the model's outputs, measured on some of the calibration data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError
from nni_compress.execution.batches import Forward, device_of, private_copy, to_device
from nni_compress.execution.modes import evaluating
from nni_compress.execution.outputs import output_tensors
from nni_compress.execution.padding import without_padding
from nni_compress.maskers.plan import Plan
from nni_compress.profiling.profile import counting_macs

_ENOUGH_MACS = 5e10  # of one probe: about 32 photos for ResNet-18


class Probe:
    """Compares with the dense model on batches from all over the data, as few as are enough.

    Attributes:
        others: The batches to fit on. On its own samples a refit looks better than it is, the
            more so the later the layer, and the budget would go to the wrong ones.
    """

    def __init__(self, model: nn.Module, batches: Sequence[Any], forward: Forward) -> None:
        self._model, self._forward = model, forward
        self._pairs: list[tuple[Any, list[Tensor]]] = []
        spread = sorted(range(len(batches)), key=lambda index: (0.5 + index * 0.618) % 1)
        with evaluating(model), torch.no_grad(), counting_macs() as macs:
            while not self._pairs or (
                macs() < _ENOUGH_MACS and len(spread) > 3 * len(self._pairs) + 3
            ):
                batch = to_device(batches[spread.pop(0)], device_of(model))
                self._pairs.append((batch, self._outputs(batch)))
        self.others = [batches[index] for index in sorted(spread)] or batches
        self._energies = [
            sum(float(outputs[index].square().sum()) for _, outputs in self._pairs)
            for index in range(len(self._pairs[0][1]))
        ]
        if not sum(self._energies) < torch.inf:
            raise ConfigError(
                "the model's outputs contain NaN or infinity; look for them in the calibration "
                "data and in the weights"
            )
        if not any(self._energies):
            raise ConfigError(
                "the model gives no floating-point output, or only zeros, so there is no error "
                "to measure; let forward=... return its scores"
            )

    @torch.no_grad()
    def error(self, plan: Plan) -> float:
        """The outputs' squared error, as a share of their squares; the mean over the outputs."""
        total = 0.0
        with evaluating(self._model), _planned(plan):
            for batch, wanted in self._pairs:
                outputs = self._outputs(batch)
                if [each.shape for each in outputs] != [each.shape for each in wanted]:
                    raise ConfigError(
                        "the shapes of the model's outputs depend on its weights, so they can't "
                        "be compared; let forward=... return its raw scores"
                    )
                for actual, dense, energy in zip(outputs, wanted, self._energies, strict=True):
                    total += float((actual - dense).square().sum()) / energy if energy else 0
        return min(1e6, total / len(self._energies))  # in this order, NaN gives the bound too

    def _outputs(self, batch: Any) -> list[Tensor]:
        named = output_tensors(self._forward(self._model, private_copy(batch)))
        floats = {name: t.float() for name, t in named.items() if t.is_floating_point()}
        floats = {"logits": floats["logits"]} if "logits" in floats else floats
        return [without_padding(_centred(name, t), batch) for name, t in floats.items()]


def _centred(name: str, output: Tensor) -> Tensor:
    """Only the differences between logits matter, and their mean can be far larger than those.

    An unnamed output may be logits too. If it is wide and isn't, it loses next to nothing.
    """
    is_scores = output.ndim in (2, 3) and output.shape[-1] >= (2 if name == "logits" else 10)
    return output - output.mean(-1, keepdim=True) if is_scores else output


@contextmanager
def _planned(plan: Plan) -> Iterator[None]:
    """Give the model the plan's tensors for a while. It is a private copy."""
    results = {ref.tensor: plan.result(ref) for ref in plan.masks.keys() | plan.values.keys()}
    originals = {tensor: tensor.detach().clone() for tensor in results}
    try:
        for tensor, result in results.items():
            tensor.detach().copy_(result)
        yield
    finally:
        for tensor, original in originals.items():
            tensor.detach().copy_(original)
