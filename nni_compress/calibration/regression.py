"""The statistics from which a layer's least-squares problem is built.

`X` has a row for each patch that the layer sees, and `Y` the outputs that it should give for them.
The names of the sums, such as `gram`, are stored in pruners' states and must not change.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from nni_compress.calibration.statistic import Statistic
from nni_compress.calibration.survey import Site
from nni_compress.layers.weight import LayerWeight

_BAND = 384  # columns of `X` for each product in `_symmetric_square`
_MAX_HELD = 1 << 26  # a layer's patches are kept up to this many elements


class Samples(NamedTuple):
    """Some rows of a layer's regression, kept because the layer is followed by a ReLU.

    Attributes:
        margins: What the dense model's ReLU receives, in units of the layer's output.
    """

    patches: Tensor
    targets: Tensor
    margins: Tensor


def _by_group(wrapper: LayerWeight, rows: Tensor) -> Tensor:
    """Reshape `[samples, groups * columns]` to `[groups, samples, columns]`."""
    return rows.view(len(rows), wrapper.groups, -1).transpose(0, 1)


def _symmetric_square(x: Tensor) -> Tensor:
    """Compute `X'X` from its blocks on and above the diagonal, which nearly halves the work."""
    square = x.new_empty(len(x), x.shape[2], x.shape[2])
    for start in range(0, x.shape[2], _BAND):
        band = x[..., start : start + _BAND].mT @ x[..., start:]
        square[:, start : start + _BAND, start:] = band
        square[:, start:, start : start + _BAND] = band.mT
    return square


class Hessian(Statistic):
    """`X'X` for each group, which is half the Hessian of the layer's squared error."""

    observes = "patches"

    def update(self, patches: Tensor) -> None:
        x = _by_group(self.wrapper, patches)
        self.add(gram=_symmetric_square(x), samples=len(patches))


class Regression(Statistic):
    """The means and centred second moments of a layer's patches `X` and its targets `Y`.

    The targets are what the layer should output, without its bias. If `update` is given none, as in
    training, the layer's current outputs are used. Each batch is centred by itself and then merged
    (Chan et al., 1979), because subtracting the means at the end would lose most of float32's
    digits.

    Attributes:
        site: What follows the layer in the model, if the code that collects the data has set it.
    """

    observes = "patches"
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
        is_full = sum(held.patches.numel() for held in self.samples) >= _MAX_HELD
        if targets is not None and margins is not None and not is_full:
            self.samples.append(Samples(patches, targets, margins))
        x = _by_group(self.wrapper, patches)
        if targets is None:
            y = x @ self.wrapper.as_matrices(self.wrapper.weight).to(x).mT
        else:
            y = _by_group(self.wrapper, targets.to(x))
        batch = Regression(self.wrapper)
        shares = 1 if weights is None else weights / weights.mean()
        inputs, outputs = ((each if weights is None else each * shares).mean(1) for each in (x, y))
        batch.sums = {"samples": torch.tensor(len(patches)), "inputs": inputs, "targets": outputs}
        x, y = x - inputs[:, None], y - outputs[:, None]
        if weights is not None:
            x, y = x.mul_(shares**0.5), y.mul_(shares**0.5)
        batch.sums |= {
            "gram": _symmetric_square(x),
            "cross": y.mT @ x,
            "squares": y.square().sum(1),
        }
        self.merge(batch)

    def merge(self, other: Statistic) -> None:
        if not self.sums:
            self.sums = dict(other.sums)
            return
        share = int(other["samples"]) / int(self["samples"] + other["samples"])
        weight = share * int(self["samples"])
        dx, dy = other["inputs"] - self["inputs"], other["targets"] - self["targets"]
        self.add(
            samples=other["samples"],
            inputs=share * dx,
            targets=share * dy,
            squares=other["squares"] + weight * dy.square(),
            gram=other["gram"],
            cross=other["cross"],
        )
        self["gram"].baddbmm_(dx[..., None], dx[:, None], alpha=weight)
        self["cross"].baddbmm_(dy[..., None], dx[:, None], alpha=weight)


class CarefulRegression(Regression):
    """Asks the layer-by-layer stream for two more things, which take time and memory.

    Tokens are weighted by their effect on the model's output, and the sums of some whole batches
    are kept apart, so that a ridge can be validated on them.

    Attributes:
        fold: The sums of those batches, which the totals include.
    """

    fold: dict[str, Tensor] | None = None
