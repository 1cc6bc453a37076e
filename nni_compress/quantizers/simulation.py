"""Simulating one layer's rounding during training, with ranges that are learned.

The gradients are those of LSQ (Esser et al., 2020). Each step size is learned as the logarithm of a
factor, so that one learning rate suits all of them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.utils.hooks import RemovableHandle

from nni_compress.errors import ConfigError
from nni_compress.execution.models import LocalHook
from nni_compress.execution.precision import full_precision
from nni_compress.execution.tensors import Place
from nni_compress.layers.calls import LayerCall
from nni_compress.number_formats.int4 import Int4
from nni_compress.quantized.activations import range_of, rounded
from nni_compress.quantized.points import SIDES
from nni_compress.quantized.proxy import Run, WeightProxy
from nni_compress.quantizers.targets import Target
from nni_compress.rounders.base import Rounded

_ADAM: dict[str, Any] = {"lr": 2e-3, "beta1": 0.9, "beta2": 0.99, "eps": 1e-20, "weight_decay": 0}
_ADAM |= {"amsgrad": False, "maximize": False}


class Learned:
    """A logarithm that trains by Adam, apart from the user's optimizer and its weight decay."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.value = torch.zeros(shape, requires_grad=True)
        self._moments, self._steps = torch.zeros(2, *shape), 0

    def factor(self, device: torch.device) -> Tensor:
        if self.value.device != device:
            self.value = self.value.detach().to(device).requires_grad_()
        return self.value.exp()

    def take_gradient(self) -> Tensor:
        gradient, self.value.grad = self.value.grad, None
        return torch.zeros_like(self.value) if gradient is None else gradient

    @torch.no_grad()
    def update(self, gradient: Tensor) -> None:
        """Take a step by torch's function, since an `Optimizer` would set off our own hooks."""
        self._moments = self._moments.to(self.value.device)
        first, second = ([each] for each in self._moments)
        tensors = [self.value], [gradient.to(self.value.device)], first, second
        adam(*tensors, [], [torch.tensor(float(self._steps))], foreach=False, **_ADAM)
        self._steps += 1

    def state_dict(self) -> dict[str, Any]:
        value, moments = (each.detach().cpu().clone() for each in (self.value, self._moments))
        return {"value": value, "moments": moments, "steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value = state["value"].clone().requires_grad_()
        self._moments, self._steps = state["moments"].clone(), state["steps"]


class Ranges:
    """What is learned to round a module's activations.

    Attributes:
        sides: Those of "input" and "output" that are rounded.
        observed: For each, the range that training showed before rounding began.
        seen: The least and the greatest value of each since the last step, while it is observed.
        is_active: Whether rounding has begun, which it does at the optimizer step `start`.
    """

    def __init__(self, sides: list[str], start: int) -> None:
        self.sides, self.start, self.is_active = sides, start, False
        self.learned = {side: Learned() for side in sides}
        self.observed: dict[str, Tensor] = {}
        self.seen: dict[str, tuple[float, float]] = {}

    def range(self, side: str, device: torch.device) -> Tensor:
        step, zero = self.observed[side].to(device)
        return torch.stack([step * self.learned[side].factor(device), zero])

    def activation(self, side: str, x: Tensor, *, is_training: bool) -> Tensor:
        if side not in self.sides or not x.numel():
            return x
        if self.is_active and side in self.observed:
            return rounded(x, self.range(side, x.device)).to(x.dtype)
        if is_training:
            low, high = self.seen.get(side, (0, 0))
            self.seen[side] = min(low, float(x.detach().min())), max(high, float(x.detach().max()))
        return x

    def observe(self, side: str, low: float, high: float) -> None:
        if (found := range_of(torch.tensor(low), torch.tensor(high))).isfinite().all():
            self.observed[side] = found


class Point(Ranges):
    """One side of a module that has no quantised weight, such as a ReLU's output."""

    def __init__(self, name: str, side: str, start: int) -> None:
        super().__init__([side], start)
        self.name, self.side = name, side

    def attach(self, module: nn.Module) -> RemovableHandle:
        if self.side == "input":
            return module.register_forward_pre_hook(LocalHook(self._before))
        return module.register_forward_hook(LocalHook(self._after))

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return self._after(module, args, args[0] if args else None), *args[1:]

    def _after(self, module: nn.Module, args: tuple[Any, ...], x: Any) -> Tensor:
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            raise ConfigError(
                f"config_list rounds the {self.side} of {self.name!r}, which is no tensor of "
                "floats that is passed by position; leave that module out"
            )
        is_training = module.training and torch.is_grad_enabled()
        return self.activation(self.side, x, is_training=is_training)


class Simulation(Ranges):
    """All that is learned for one weight, and for the activations of its layer."""

    def __init__(self, target: Target) -> None:
        sides = [side for side in SIDES if side in (target.types or ["input"])]
        super().__init__(sides, target.layer.config.get("quant_start_step", 0))
        self.target = target
        target.set_mode(activations="static" if "input" in sides else None)
        self._grid = target.grid()
        # At eight bits clipping gains nothing, and other formats have more than a scale to learn.
        if isinstance(target.format, Int4):
            self.learned["weight"] = Learned(tuple(self._grid.scales(target.matrix()).shape))

    def scales(self, matrix: Tensor) -> Tensor:
        format, scales = self.target.format, self._grid.scales(matrix.detach())
        if not isinstance(format, Int4):
            return scales
        scales = scales * self.learned["weight"].factor(scales.device)
        return format.storable(scales.detach()) + (scales - scales.detach())

    def rounded(self) -> Rounded:
        """Return the layer's weight as it is simulated now."""
        scales = self.scales(matrix := self.target.matrix())
        return Rounded(self._grid.legal(self._grid.nearest(matrix, scales), scales, matrix), scales)

    def weight(self, stored: Tensor) -> Tensor:
        """Round a weight that is in the layer's own layout, with gradients straight through."""
        if not self.is_active:
            return stored
        matrix, format = (
            self.target.layer.outputs_first(stored).flatten(1).float(),
            self.target.format,
        )
        with full_precision(stored.device):
            scales = self.scales(matrix)
            steps, offsets = self._grid.steps(scales), self._grid.offsets(scales)
            # The gradient of a group of zeros would be divided by a scale of nearly zero.
            steps = steps.where(steps.abs() > 1e-30, 1)
            ends = format.levels(torch.tensor([format.low, format.high])).tolist()
            x = ((matrix - offsets) / steps).clamp(ends[0] - 0.49, ends[1] + 0.49)
            matrix = (format.levels(format.round(x.detach())) + (x - x.detach())) * steps + offsets
        layer = self.target.layer
        shape = layer.outputs_first(stored).shape
        return layer.layout.outputs.restore(matrix.view(shape)).to(stored.dtype)


class SimulatedWeight(WeightProxy):
    """Stands in for a weight while the model runs. It rounds the weight at each use."""

    def __init__(self, simulation: Simulation, place: Place) -> None:
        self._simulation, self._place = simulation, place
        self.shape, self.outputs = place.tensor.shape, simulation.target.layer.layout.outputs

    @property
    def dtype(self) -> torch.dtype:
        return self._place.tensor.dtype

    @property
    def device(self) -> torch.device:
        return self._place.tensor.device

    def dequantized(self) -> Tensor:
        return self._simulation.weight(self._place.tensor)

    def product(self, call: LayerCall, run: Run) -> Tensor:
        is_training = self._place.module.training and torch.is_grad_enabled()
        x = self._simulation.activation("input", call.input.tensor, is_training=is_training)
        y = run(x, self.dequantized(), call.bias)
        return self._simulation.activation("output", y, is_training=is_training)


class StandIns:
    """The hooks that hide the weights inside a module behind proxies, for as long as it runs.

    A module may apply the weight of any module inside it, or be called by itself. So each has such
    hooks, and the outermost that is running does the work.
    """

    def __init__(self) -> None:
        self.proxies: dict[Place, SimulatedWeight] = {}
        self._placed: list[list[Place]] = []

    def enter(self, *_: Any) -> None:
        self._placed.append([p for p in self.proxies if p.attribute not in vars(p.module)])
        for place in self._placed[-1]:  # Python looks here before it asks for a parameter
            vars(place.module)[place.attribute] = self.proxies[place]

    def leave(self, *_: Any) -> None:
        for place in self._placed.pop() if self._placed else ():
            vars(place.module).pop(place.attribute, None)
