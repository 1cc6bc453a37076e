"""Reading the gradients that arrive at layers, even if the model's parameters are frozen."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nni_compress.calibration.lockstep import LayerMode
from nni_compress.execution.batches import map_tensors
from nni_compress.layers.adapter import parse_call
from nni_compress.layers.calls import LayerCall, LayerInput


class Tap(LayerMode):
    """Adds a zero to some layers' inputs or outputs. Differentiate by `zero` to have them noted.

    Args:
        layers: The ids of their weights.
        note: Is given a layer's call, and the gradient.
    """

    def __init__(
        self, layers: Container[int], note: Callable[[LayerCall, Tensor], None], *, at_input: bool
    ) -> None:
        super().__init__()
        self._layers, self._note, self._at_input = layers, note, at_input
        self.zero = torch.zeros((), requires_grad=True)

    def on_call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = parse_call(getattr(func, "__name__", ""), args, kwargs)
        if call is None or id(call.weight) not in self._layers:
            return func(*args, **kwargs)
        x = call.input.tensor
        if self._at_input:
            tapped = x + self.zero
            call = replace(call, input=LayerInput(tapped.detach(), call.input.window))
            args, kwargs = map_tensors(lambda t: tapped if t is x else t, (args, kwargs))
            output = func(*args, **kwargs)
        else:
            tapped = output = func(*args, **kwargs) + self.zero
        if tapped.requires_grad:
            tapped.register_hook(partial(self._note, call))
        return output
