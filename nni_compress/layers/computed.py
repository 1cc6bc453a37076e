"""Weights that a layer computes from other tensors, as under weight norm or spectral norm.

In eval mode such a weight is a fixed tensor. So a copy of the model that is meant for inference can
hold that tensor as a plain parameter, which can be cut like any other.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from nni_compress.execution.torch_private import buffer_slots, parameter_slots, remove_load_hooks
from nni_compress.layers.adapter import kind_of
from nni_compress.layers.layout import Kind


def has_computed_weight(module: nn.Module) -> bool:
    """Tell whether this is a linear layer or a convolution whose weight can be folded."""
    is_computed = (
        parametrize.is_parametrized(module, "weight")
        or "weight_g" in parameter_slots(module)
        or "weight_u" in buffer_slots(module)
    )
    return is_computed and kind_of(module) is Kind.FILTERS


def fold_computed_weight(module: nn.Module) -> None:
    """Replace the tensors that the weight is computed from by the weight, as it is in eval mode."""
    if "weight_g" in parameter_slots(module):
        nn.utils.remove_weight_norm(module)
    elif "weight_u" in buffer_slots(module):
        nn.utils.remove_spectral_norm(module)
    else:
        # Torch's `remove_parametrizations` edits the class, which copies share with the original.
        sources = module.get_submodule("parametrizations").eval()
        with torch.no_grad():
            values = {name: source().clone() for name, source in sources.named_children()}
        is_trained = any(parameter.requires_grad for parameter in sources.parameters())
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        for name, value in values.items():
            module.register_parameter(name, nn.Parameter(value, is_trained))
        remove_load_hooks(module, "weight_norm")


def is_weight_normed(module: nn.Module) -> bool:
    """Tell whether weight norm alone computes its weight. Folding that loses no constraint."""
    if not parametrize.is_parametrized(module, "weight"):
        return "weight_g" in parameter_slots(module) and has_computed_weight(module)
    kinds = [
        type(each).__name__ for each in module.get_submodule("parametrizations.weight").children()
    ]
    return kinds == ["_WeightNorm"] and has_computed_weight(module)


def direction_of(module: nn.Module) -> nn.Parameter:
    """Return the parameter of a weight-normed layer that has the weight's shape."""
    is_old = "weight_v" in parameter_slots(module)
    return module.get_parameter("weight_v" if is_old else "parametrizations.weight.original1")


def restore_weight_norm(module: nn.Module, like: nn.Module) -> None:
    """Put a folded layer under the weight norm that another has, with the same weight as now."""
    source: Any = like.get_submodule("parametrizations.weight.0")
    nn.utils.parametrizations.weight_norm(module, dim=source.dim)
    direction = direction_of(module)
    lengths = module.get_parameter("parametrizations.weight.original0")
    # A slice of zeros has no direction, and would give NaN. With a length of zero, any will do.
    direction.data = direction.data.masked_fill(lengths == 0, 1)
