"""Weights that a layer computes from other tensors, as under weight norm or spectral norm.

In eval mode such a weight is a fixed tensor. So a copy of the model that is meant for inference can
hold that tensor as a plain parameter, which can be cut like any other.
"""

from __future__ import annotations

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
