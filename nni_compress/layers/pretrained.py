"""What we know about the models of transformers and their configs, without importing it."""

from __future__ import annotations

import copy
import re
from typing import Any

from torch import nn

COUNTS_HEADS = re.compile(r"heads?$")
_FEED_FORWARD = re.compile(r"intermediate_size$|ffn_dim$|^d_ff$|^n_inner$|^hidden_dim$|^mlp_dim$")


def is_pretrained(model: nn.Module) -> bool:
    """Tell whether the model is a `transformers.PreTrainedModel`."""
    return any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__)


def is_config(value: Any) -> bool:
    """Tell whether a value is a `transformers.PreTrainedConfig`."""
    return any(cls.__name__.lower() == "pretrainedconfig" for cls in type(value).__mro__)


def config_of(module: nn.Module) -> Any:
    """Return the config of transformers that the module holds itself, or None."""
    config = vars(module).get("config")
    return config if is_config(config) else None


def own_config(module: nn.Module) -> Any:
    """Give the module and its submodules a copy of its config, and return the copy.

    A model keeps the very object that it was built from, which other models may be using too.
    """
    copies: dict[int, Any] = {}
    config = copy.deepcopy(config_of(module), copies)
    for attributes in map(vars, module.modules()):
        shared = [key for key, value in attributes.items() if id(value) in copies]
        attributes.update(
            {k: copies[id(attributes[k])] for k in shared if is_config(attributes[k])}
        )
    return config


def is_size_key(config: Any, key: str) -> bool:
    """Tell whether the config has this key, and it is a head count or a feed-forward width."""
    return key in vars(config) and bool(COUNTS_HEADS.search(key) or _FEED_FORWARD.search(key))
