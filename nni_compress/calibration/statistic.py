"""The base class of the statistics that maskers collect from data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, Literal

import torch
from torch import Tensor

from nni_compress.errors import ConfigError
from nni_compress.layers.weight import LayerWeight

Source = Literal["inputs", "outputs", "normalized_outputs", "patches", "gradient"]


class Statistic(ABC):
    """Running sums over what one layer sees, so that memory doesn't grow with the data.

    A subclass sets `observes`, and calls `add` from `update`:

        class Energy(Statistic):
            observes = "outputs"

            def update(self, outputs):
                self.add(squares=outputs.square().sum(0), samples=len(outputs))

    A masker reads the sums by name: `wrapper.statistics["energy"]["squares"]`.

    Attributes:
        observes: What `update` receives, detached and in float32 or better.
            `"inputs"` and `"outputs"` are `[samples, channels]`, where each position of an image
            or a sequence is a sample. `"normalized_outputs"` are the outputs after the BatchNorm
            that follows the layer, if one does. `"patches"` are the unfolded inputs (im2col), with
            the columns of `wrapper.weight.flatten(1)` for each of a convolution's groups.
            `"gradient"` is laid out like `wrapper.weight`, and is read before the optimizer changes
            the weight.
    """

    observes: ClassVar[Source]

    def __init__(self, wrapper: LayerWeight) -> None:
        self.wrapper = wrapper
        self.sums: dict[str, Tensor] = {}

    @abstractmethod
    def update(self, value: Tensor, /) -> None:
        """Add one batch to the statistic."""

    def add(self, **terms: Tensor | float) -> None:
        """Add each term to the running sum of its name."""
        for name, term in terms.items():
            value = torch.as_tensor(term)
            if name in self.sums:
                self.sums[name] = self.sums[name].to(value.device) + value
            else:
                self.sums[name] = value.clone()

    def __getitem__(self, name: str) -> Tensor:
        return self.sums[name]

    def merge(self, other: Statistic) -> None:
        """Add another instance's data to this one. Override this if the state isn't plain sums."""
        self.add(**other.sums)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self.sums)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        device = self.wrapper.ref.tensor.device
        self.sums = {name: value.to(device, copy=True) for name, value in state.items()}


StatisticKinds = Mapping[str, Callable[[LayerWeight], Statistic]]


def finite_statistic(layer: LayerWeight, name: str) -> Statistic:
    """Return one of a layer's statistics, or raise if the data made it NaN or infinite."""
    statistic: Statistic = layer.statistics[name]
    if not all(total.sum().isfinite() for total in statistic.sums.values()):
        raise ConfigError(
            f"the inputs of {layer.label!r} contain NaN or infinity; look for them in the "
            "calibration data and in the weights, or use a wider dtype"
        )
    return statistic
