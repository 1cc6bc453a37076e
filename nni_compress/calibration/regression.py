"""The sums from which a layer's least-squares problem is built."""

from __future__ import annotations

import torch
from torch import Tensor

from nni_compress.calibration.statistic import Statistic
from nni_compress.calibration.survey import Site
from nni_compress.layers.weight import Wrapper

# Some patches, their targets, and how far each output is from switching its ReLU on (0 if it is).
Samples = list[tuple[Tensor, Tensor, Tensor]]
_BAND = 384
_MAX_HELD = 1 << 27  # values of such patches, for the one layer that is being pruned


def group_count(wrapper: Wrapper) -> int:
    """Into how many independent problems a layer falls: a convolution's `groups`."""
    return max(wrapper.layout.inputs.groups, wrapper.layout.outputs.groups)


def matrices(wrapper: Wrapper, like_weight: Tensor) -> Tensor:
    """A tensor laid out like `wrapper.weight`, as `[groups, outputs, inputs]`."""
    groups = group_count(wrapper)
    return like_weight.reshape(groups, len(like_weight) // groups, -1)


def _by_group(wrapper: Wrapper, rows: Tensor) -> Tensor:
    return rows.view(len(rows), group_count(wrapper), -1).transpose(0, 1)


def _symmetric_square(x: Tensor) -> Tensor:
    """`X'X` from the blocks on and above the diagonal, which is little more than half the work."""
    square = x.new_empty(len(x), x.shape[2], x.shape[2])
    for start in range(0, x.shape[2], _BAND):
        band = x[..., start : start + _BAND].mT @ x[..., start:]
        square[:, start : start + _BAND, start:] = band
        square[:, start:, start : start + _BAND] = band.mT
    return square


class Hessian(Statistic):
    """`X'X` for each group, and the number of samples."""

    observes = "patches"

    def update(self, patches: Tensor) -> None:
        x = _by_group(self.wrapper, patches)
        self.add(gram=x.mT @ x, samples=len(patches))


class Regression(Statistic):
    """The means and centred second moments of a layer's patches `X` and its targets `Y`.

    The targets are what it should give without its bias. Where there are none, as in training, that
    is what it gives now. Each batch is centred by itself and then merged (Chan et al., 1979), since
    subtracting the means afterwards would lose most of float32's digits.
    """

    observes = "patches"
    site = Site()

    def __init__(self, wrapper: Wrapper) -> None:
        super().__init__(wrapper)
        self.samples: Samples = []

    def update(
        self, patches: Tensor, targets: Tensor | None = None, room: Tensor | None = None
    ) -> None:
        is_full = sum(held.numel() for held, _, _ in self.samples) >= _MAX_HELD
        if targets is not None and room is not None and not is_full:
            self.samples.append((patches, targets, room))
        x = _by_group(self.wrapper, patches)
        if targets is None:
            y = x @ matrices(self.wrapper, self.wrapper.weight).to(x).mT
        else:
            y = _by_group(self.wrapper, targets.to(x))
        batch = Regression(self.wrapper)
        batch.sums = {
            "samples": torch.tensor(len(patches)),
            "inputs": x.mean(1),
            "targets": y.mean(1),
        }
        x, y = x - batch["inputs"][:, None], y - batch["targets"][:, None]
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
