"""Putting quantised weights in the place of a model's float ones, and back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from nni_compress.execution.models import clean_copy
from nni_compress.execution.modes import disable_fused_paths
from nni_compress.execution.tensors import Place, index_tensors
from nni_compress.layers.adapter import adapter_for
from nni_compress.quantized.weight import QuantizedWeight
from nni_compress.surgery.stock_methods import update_stock_methods

_Model = TypeVar("_Model", bound=nn.Module)


def places_of_weights(model: nn.Module) -> dict[QuantizedWeight, list[Place]]:
    """Return each quantised weight, with all the names under which the model holds it."""
    found: dict[QuantizedWeight, list[Place]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QuantizedWeight):
            parent, _, attribute = name.rpartition(".")
            found.setdefault(module, []).append(
                Place(model.get_submodule(parent), parent, attribute)
            )
    return found


def make_quantized(model: _Model, weights: Mapping[str, QuantizedWeight]) -> _Model:
    """Replace the parameters of these names, under all their names, and prepare for inference."""
    index = index_tensors(model)
    places = [(place, weight) for name, weight in weights.items() for place in index[name].places]
    layers = {place.module for place, _ in places}
    for layer in layers:
        adapter_for(layer).expose_products(model)
    disable_fused_paths(model, layers)
    for place, weight in places:
        _put(place, weight)
    update_stock_methods(model)
    return model.requires_grad_(False).eval()


def with_floats(model: _Model, value: Callable[[QuantizedWeight], Tensor] | None = None) -> _Model:
    """Return the model itself, or if it is quantised, a copy with float parameters.

    The copy shares its other tensors with the model.

    Args:
        value: Gives the tensor that takes a weight's place. By default that has its values.
    """
    if not places_of_weights(model):
        return model
    twin = clean_copy(model, {id(r.tensor): r.tensor for r in index_tensors(model).values()})
    for weight, places in places_of_weights(twin).items():
        parameter = nn.Parameter(value(weight) if value else weight.dequantized(), False)
        for place in places:
            _put(place, parameter)
    update_stock_methods(twin)
    return twin


def _put(place: Place, value: Any) -> None:
    delattr(place.module, place.attribute)
    setattr(place.module, place.attribute, value)
