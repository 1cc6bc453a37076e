"""The statistics from which a layer's least-squares problem is built.

`X` has a row for each patch that the layer sees, and `Y` the outputs that it should give for them.
The names of the sums, such as `gram`, are stored in pruners' states and must not change.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from nni_compress.calibration.held_out import HeldOut, HoldingOut, Rows
from nni_compress.calibration.statistic import finite_statistic
from nni_compress.calibration.survey import Site
from nni_compress.layers.weight import LayerWeight

_BAND = 384  # columns of `X` for each product in `_symmetric_square`
_MAX_KEPT = 1 << 26  # a layer's patches are kept up to this many elements
_SUMS_PER_WEIGHT = 16  # a ResNet's 3x3 convolutions need nine


class Samples(NamedTuple):
    """Some rows of a layer's regression, kept because the layer is followed by a ReLU.

    Attributes:
        margins: What the dense model's ReLU receives, in units of the layer's output.
    """

    patches: Tensor
    targets: Tensor
    margins: Tensor


def by_group(wrapper: LayerWeight, rows: Tensor) -> Tensor:
    """Reshape `[samples, groups * columns]` to `[groups, samples, columns]`."""
    return torch.unflatten(rows, 1, (wrapper.groups, -1)).transpose(0, 1)


def _symmetric_square(x: Tensor) -> Tensor:
    """Compute `X'X` from its blocks on and above the diagonal, which nearly halves the work."""
    square = x.new_empty(len(x), x.shape[2], x.shape[2])
    for start in range(0, x.shape[2], _BAND):
        band = x[..., start : start + _BAND].mT @ x[..., start:]
        square[:, start : start + _BAND, start:] = band
        square[:, start:, start : start + _BAND] = band.mT
    return square


def has_room_for_hessian(layer: LayerWeight, elements: int = 1 << 27) -> bool:
    """Tell whether `X'X` is in proportion to the layer's weight, or has at most so many elements.

    It isn't for a layer with many inputs for each output, such as a convolution with a long kernel.
    """
    size = layer.groups * layer.shape[1:].numel() ** 2
    return size <= max(elements, _SUMS_PER_WEIGHT * layer.shape.numel())


class Hessian(HoldingOut):
    """`X'X` for each group, which is half the Hessian of the layer's squared error."""

    def update(self, patches: Tensor) -> None:
        self.take({"patches": patches})

    def absorb(self, rows: Rows) -> None:
        x = by_group(self.wrapper, rows["patches"])
        self.add(gram=_symmetric_square(x), samples=x.shape[1])


def split_hessian(layer: LayerWeight, name: str) -> tuple[Tensor, HeldOut]:
    """Return `X'X` from a layer's `Hessian`, and other samples with the layer's own outputs."""
    collected = finite_statistic(layer, name)
    assert isinstance(collected, Hessian)
    sums, held = collected.split()
    x = by_group(layer, held["patches"])
    outputs = x @ layer.as_matrices(layer.weight).to(x).mT
    return sums["gram"], HeldOut(x, outputs, x.new_ones(()))


class Regression(HoldingOut):
    """The means and centred second moments of a layer's patches `X` and its targets `Y`.

    The targets are what the layer should output, without its bias. If `update` is given none, as in
    training, the layer's current outputs are used. Each batch is centred by itself and then merged
    (Chan et al., 1979), because subtracting the means at the end would lose most of float32's
    digits.

    Attributes:
        site: What follows the layer in the model, if the code that collects the data has set it.
    """

    site = Site()

    def __init__(self, wrapper: LayerWeight) -> None:
        super().__init__(wrapper)
        self.samples: list[Samples] = []

    def update(
        self,
        patches: Tensor,
        targets: Tensor | None = None,
        margins: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> None:
        """Add some rows. Their `weights`, of the shape `[rows, 1]`, count only among themselves."""
        is_full = sum(kept.patches.numel() for kept in self.samples) >= _MAX_KEPT
        if targets is not None and margins is not None and not is_full:
            self.samples.append(Samples(patches, targets, margins))
        if targets is None:
            x, weight = by_group(self.wrapper, patches), self.wrapper.weight
            targets = (x @ self.wrapper.as_matrices(weight).to(x).mT).transpose(0, 1).flatten(1)
        weights = torch.ones_like(patches[:, :1]) if weights is None else weights / weights.mean()
        self.take({"patches": patches, "targets": targets.to(patches), "weights": weights})

    def absorb(self, rows: Rows) -> None:
        self.combine(_moments(self.wrapper, rows))

    def combine(self, sums: dict[str, Tensor]) -> None:
        self.sums |= _merged(self.sums, sums)


class CarefulRegression(Regression):
    """Asks the layer-by-layer stream for two more things, which take time and memory.

    Tokens are weighted by their effect on the model's output, and the sums of some whole batches
    are kept apart, so that a ridge can be chosen on them.

    Attributes:
        fold: The sums of the batches that came after `start_fold`. The totals include them.
    """

    fold: dict[str, Tensor] | None = None

    def start_fold(self) -> None:
        self.fold = {}

    def take(self, rows: Rows) -> None:
        if self.fold is None:
            super().take(rows)
        else:
            self.combine(sums := _moments(self.wrapper, rows))
            self.fold = _merged(self.fold, sums)


def _moments(layer: LayerWeight, rows: Rows) -> dict[str, Tensor]:
    x, y = by_group(layer, rows["patches"]), by_group(layer, rows["targets"])
    shares = rows["weights"] / rows["weights"].mean()
    inputs, targets = ((shares.T @ each)[:, 0] / len(shares) for each in (x, y))
    x, y = (x - inputs[:, None]).mul_(shares.sqrt()), (y - targets[:, None]).mul_(shares.sqrt())
    return {
        "samples": torch.tensor(len(shares)),
        "inputs": inputs,
        "targets": targets,
        "gram": _symmetric_square(x),
        "cross": y.mT @ x,
        "squares": y.square().sum(1),
    }


def _merged(first: dict[str, Tensor], second: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the moments of the samples of both. Neither is changed."""
    if "samples" not in first:
        return second
    first = {name: first[name].to(each.device) for name, each in second.items()}
    samples = first["samples"] + second["samples"]
    share = int(second["samples"]) / int(samples)
    weight = share * int(first["samples"])
    dx, dy = second["inputs"] - first["inputs"], second["targets"] - first["targets"]
    gram, cross = first["gram"] + second["gram"], first["cross"] + second["cross"]
    return {
        "samples": samples,
        "inputs": first["inputs"] + share * dx,
        "targets": first["targets"] + share * dy,
        "gram": gram.baddbmm_(dx[..., None], dx[:, None], alpha=weight),
        "cross": cross.baddbmm_(dy[..., None], dx[:, None], alpha=weight),
        "squares": first["squares"] + second["squares"] + weight * dy.square(),
    }
