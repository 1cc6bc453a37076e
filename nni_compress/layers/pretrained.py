"""What we know about the models of transformers and their configs, without importing it."""

from __future__ import annotations

import re
from typing import Any

from torch import nn

COUNTS_HEADS = re.compile(r"heads?$")
_FEED_FORWARD = re.compile(r"intermediate_size$|ffn_dim$|^d_ff$|^n_inner$|^hidden_dim$|^mlp_dim$")


def is_pretrained(model: nn.Module) -> bool:
    """Tell whether the model is a `transformers.PreTrainedModel`."""
    return any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__)


def is_size_key(config: Any, key: str) -> bool:
    """Tell whether the config has this key, and it is a head count or a feed-forward width."""
    return key in vars(config) and bool(COUNTS_HEADS.search(key) or _FEED_FORWARD.search(key))
