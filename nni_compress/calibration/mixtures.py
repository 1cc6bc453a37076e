"""What is collected of a mixture of experts: how much each is used, and what the whole lacks."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from nni_compress.calibration.lockstep import Pass
from nni_compress.calibration.statistic import Statistic
from nni_compress.calibration.survey import Site
from nni_compress.layers.experts import Routes
from nni_compress.layers.weight import LayerWeight

# The keys in a pass's notes for the `Routes` of a changed model, and for the dense model's output.
ROUTES, OUTPUT = "routes", "output"


class ExpertUse(Statistic):
    """For each expert, sums over its tokens of the norm of its output times the router's weight."""

    observes = "inputs"

    def update(self, neurons: Tensor) -> None:
        layer, norms = self.wrapper, []
        matrices = layer.as_matrices(layer.weight)
        for x, weight in zip(neurons.chunk(layer.groups, 1), matrices, strict=True):
            norms.append((x[x.any(1)] @ weight.to(x).T).norm(dim=1))
        self.add(
            tokens=torch.tensor([len(each) for each in norms]),
            norms=torch.stack([each.sum() for each in norms]),
            squares=torch.stack([each.square().sum() for each in norms]),
        )


@dataclass(frozen=True)
class MixtureSamples:
    """The tokens of one batch, as the changed model routes them.

    Attributes:
        targets: What the experts' outputs should add up to, for the stream to be the dense model's.
        sizes: The norm of each token in the dense stream, by which its error is judged.
    """

    routes: Routes
    targets: Tensor
    sizes: Tensor


def mixture_samples(site: Site, changed: Pass, dense: Pass) -> MixtureSamples | None:
    """Take them from two passes that wait at the experts' second matrix."""
    routes, output = changed.notes.pop(ROUTES, None), dense.notes.pop(OUTPUT, None)
    if routes is None or output is None:
        return None
    targets = stream = output.float().flatten(0, -2)
    drifted, exact = changed.notes.get(site.shortcut), dense.notes.get(site.shortcut)
    if (
        drifted is not None
        and exact is not None
        and drifted.numel() == exact.numel() == targets.numel()
    ):
        gain = 1 if site.gain is None else site.gain.to(targets)
        stream = targets + exact.reshape(targets.shape) / gain
        targets = stream - drifted.reshape(targets.shape) / gain
    real = slice(None) if routes.real is None else routes.real
    return MixtureSamples(routes, targets[real], stream[real].norm(dim=1))


class MixtureBatches(Statistic):
    """The samples themselves, which only the layer-by-layer stream leaves with a layer."""

    observes = "inputs"

    def __init__(self, wrapper: LayerWeight, batches: list[MixtureSamples]) -> None:
        super().__init__(wrapper)
        self.batches = batches

    def update(self, value: Tensor) -> None:
        raise TypeError("a mixture's samples are whole when they are made")


def samples_of(layer: LayerWeight) -> list[MixtureSamples]:
    found = layer.statistics.get(ROUTES)
    return found.batches if isinstance(found, MixtureBatches) else []
