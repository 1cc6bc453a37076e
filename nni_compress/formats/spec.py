"""A model in the form that an export needs: a function of named tensors, whose axes may be free."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.execution.batches import Forward, arguments, call_model, map_tensors, tensors_in
from nni_compress.execution.outputs import output_tensors
from nni_compress.quantized.points import rounded_sides
from nni_compress.quantized.swapping import places_of_weights

Tensors = dict[str, Tensor]
Sizes = dict[str, int]  # by the name of the axis
Dims = Mapping[tuple[str, int], str]  # the name of the axis, by input and dimension


class Flat(nn.Module):
    """Calls a function of named tensors on positional ones, and returns a plain tuple."""

    def __init__(
        self, model: nn.Module, function: Callable[[Tensors], Tensors], names: Iterable[str]
    ) -> None:
        super().__init__()
        self.model, self.function, self.names = model, function, list(names)
        self.training = False

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = list(self.function(dict(zip(self.names, inputs, strict=True))).values())
        # A graph's value has one name, so an input or a repeated output needs a copy.
        return tuple(
            y.clone() if any(y is each for each in (*inputs, *outputs[:index])) else y
            for index, y in enumerate(outputs)
        )


@dataclass
class ExportSpec:
    """What becomes one file.

    Attributes:
        function: Runs the model.
        inputs_at: Returns inputs that have these sizes.
        sizes: The example's size of each axis that is meant to be free.
        trials: Other sizes of each axis, at which torch runs the model.
        required: The axes without which the file would be useless.
        is_compared: Whether the file must give torch's outputs for the example.
        accepted_branches: The lines at which the file may always do what the example does.
    """

    model: nn.Module
    function: Callable[[Tensors], Tensors]
    inputs_at: Callable[[Sizes], Tensors]
    dims: Dims = field(default_factory=dict)
    sizes: Sizes = field(default_factory=dict)
    trials: dict[str, list[int]] = field(default_factory=dict)
    required: frozenset[str] = frozenset()
    is_compared: bool = True
    accepted_branches: Container[str] = ()

    def __post_init__(self) -> None:
        self.is_quantized = bool(places_of_weights(self.model))
        self.is_symmetric = any(each.mode.is_symmetric for each in places_of_weights(self.model))
        self.is_rounded = self.is_quantized or any(map(rounded_sides, self.model.modules()))

    @torch.no_grad()
    def run(self, inputs: Tensors) -> Tensors:
        """Return torch's outputs, under the names that they have in the file."""
        named: Tensors = {}
        for path, tensor in self.function({k: v.clone() for k, v in inputs.items()}).items():
            name = f"output_{path}" if path[:1].isdigit() else path or "output"
            while name in inputs or name in named:
                name = f"output_{name}"
            named[name] = tensor
        return named

    def attempt(self, inputs: Tensors) -> Tensors | None:
        """Like `run`, but return None if the model doesn't take these inputs."""
        try:
            return self.run(inputs)
        except Exception:  # a model refuses a size with whatever error it runs into
            return None


def named_inputs(example: Any) -> Tensors:
    """Return the example's tensors in order, named `input`, `input_1`... or by their keywords."""
    args, kwargs = arguments(example)
    named: Tensors = {}
    for name, value in [*(("input", arg) for arg in args), *kwargs.items()]:
        for tensor in tensors_in(value):
            named[f"{name}_{len(named)}" if name in named else name] = tensor
    return named


def function_of(
    model: nn.Module, example: Any, forward: Forward | None
) -> Callable[[Tensors], Tensors]:
    """Return a function that puts named tensors in the places of the example's, and runs that."""

    def function(inputs: Tensors) -> Tensors:
        supply = iter(inputs.values())
        filled = map_tensors(lambda _: next(supply), example)
        return output_tensors((forward or call_model)(model, filled))

    return function


def resized(inputs: Tensors, dims: Dims, sizes: Sizes) -> Tensors:
    """Repeat or cut the inputs to these sizes. Values are varied, since equal ones hide faults."""
    generator, result = torch.Generator().manual_seed(0), {}
    for name, original in inputs.items():
        tensor = original
        for dim, size in enumerate(original.shape):
            if (new := sizes.get(dims.get((name, dim), ""), size)) != size:
                tensor = tensor.index_select(dim, torch.arange(new) % size)
        if tensor is original:
            pass
        elif name.endswith("attention_mask") and tensor.ndim == 2 and min(tensor.shape) > 1:
            tensor[0, -1] = 0  # a model may take a short cut where nothing is padding
        elif tensor.is_floating_point() and "mask" not in name:
            tensor *= 1 - torch.rand(tensor.shape, generator=generator) / 8
        result[name] = tensor
    return result
