"""What is left of a block's attention or feed-forward half when that is dropped."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.execution.batches import first_tensor
from nni_compress.execution.outputs import is_cache


class DroppedBranch(nn.Module):
    """Adds nothing to the residual stream. Users' pickles name this class.

    Attributes:
        outputs: The length of the tuple that the branch returned, or 0 if it returned a tensor.
        layer_idx: Its place in the key-value cache of a transformers model, if it had one.
    """

    def __init__(self, outputs: int, layer_idx: int | None) -> None:
        super().__init__()
        self.outputs, self.layer_idx = outputs, layer_idx

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = first_tensor(args, kwargs)
        assert x is not None
        cache = next(filter(is_cache, (*args, *kwargs.values())), None)
        is_cross_attention = kwargs.get("key_value_states") is not None
        if cache is not None and self.layer_idx is not None and not is_cross_attention:
            # Positions and masks are computed from the length of a layer's cache, so it goes on
            # growing, by one number for each token.
            cache = getattr(cache, "self_attention_cache", cache)
            own = cache.layers[self.layer_idx] if self.layer_idx < len(cache.layers) else None
            blanks = (_blank(x, getattr(own, name, None)) for name in ("keys", "values"))
            cache.update(*blanks, self.layer_idx)
        nothing = torch.zeros_like(x)
        return (nothing, *[None] * (self.outputs - 1)) if self.outputs else nothing


def _blank(x: Tensor, cached: Tensor | None) -> Tensor:
    """Return zeros for the new tokens. A cache that was allocated early dictates their width."""
    if cached is None or cached.ndim != 4:
        return torch.zeros_like(x[:, None, :, :1])
    return cached.new_zeros(len(x), cached.shape[1], x.shape[1], cached.shape[3])
