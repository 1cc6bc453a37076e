"""Rounding the input or the output of a module that has no integer weight, such as a ReLU.

The module gets the range as a buffer, and a hook. Users' pickles name the two hooks.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from nni_compress.execution.torch_private import buffer_slots, remove_hooks
from nni_compress.quantized.activations import rounded
from nni_compress.surgery.edits import Workpiece

SIDES = ("input", "output")


def round_input(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return rounded_at(module, "input", args[0]), *args[1:]


def round_output(module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
    return rounded_at(module, "output", output)


def rounded_at(module: nn.Module, side: str, x: Tensor) -> Tensor:
    """It is a torch function, so that an export can put its own operations in its place."""
    if has_torch_function_unary(x):
        return handle_torch_function(rounded_at, (x,), module, side, x)
    return rounded(x, range_at(module, side)).to(x.dtype)


def range_at(module: nn.Module, side: str) -> Tensor:
    return module.get_buffer(_buffer(side)).float()


def _buffer(side: str) -> str:
    return f"rounded_{side}_range"


@dataclass(frozen=True)
class RoundActivation:
    """An edit that makes a module round one of its `SIDES` to bytes.

    Attributes:
        range: The scale and the zero point. Without it, they are left for `load` to fill in.
    """

    name: str
    side: str
    range: Tensor | None = None

    def apply(self, work: Workpiece) -> None:
        module = work.model.get_submodule(self.name)
        if self.side not in rounded_sides(module):
            if self.side == "input":
                module.register_forward_pre_hook(round_input)
            else:
                module.register_forward_hook(round_output)
        given = torch.ones(2) if self.range is None else self.range.detach().clone()
        module.register_buffer(_buffer(self.side), given)
        work.forget_tensor_names()


def rounded_sides(module: nn.Module) -> list[str]:
    return [side for side in SIDES if _buffer(side) in buffer_slots(module)]


def stop_rounding(model: nn.Module) -> None:
    for module in model.modules():
        remove_hooks(module, lambda hook: hook in (round_input, round_output))
        for side in rounded_sides(module):
            delattr(module, _buffer(side))
