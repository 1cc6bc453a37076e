"""The adapter for the attention of torchvision's Swin, which takes its inner width from its input.

So once it has fewer heads, it gets a `forward` of ours. Users' pickles name that function.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nni_compress.layers.adapter import LayerAdapter

_MOST_LOG_SCALE = math.log(100)
_APART = -100.0  # is added to the logits of two pixels that only the shift has brought together


class WindowAttentionAdapter(LayerAdapter):
    type_names = ("ShiftedWindowAttention",)

    def fits(self) -> bool:
        return str(type(self.module).forward.__module__).startswith("torchvision.")

    def forward_of_any_width(self) -> Any:
        return partial(attend_in_windows, self.module)

    def after_edit(self, model: nn.Module, *, is_resized: bool) -> None:
        if is_resized and self.module.proj.in_features != self.module.qkv.in_features:
            vars(self.module)["forward"] = self.forward_of_any_width()


def attend_in_windows(layer: Any, image: Tensor) -> Tensor:
    """Compute what the layer does, for an image of `[batch, height, width, channels]`."""
    (height, width), window = image.shape[1:3], layer.window_size
    image = F.pad(image, (0, 0, 0, -width % window[1], 0, -height % window[0]))
    sides = image.shape[1:3]
    shifts = [s if n > w else 0 for s, n, w in zip(layer.shift_size, sides, window, strict=True)]
    x = _in_windows(image.roll([-shift for shift in shifts], (1, 2)), window)

    qkv = F.linear(x, layer.qkv.weight, layer.qkv.bias).unflatten(-1, (3, layer.num_heads, -1))
    query, key, value = qkv.permute(3, 0, 1, 4, 2, 5).unbind()
    if (log_scale := getattr(layer, "logit_scale", None)) is None:
        query = query * query.shape[-1] ** -0.5
    else:  # the second version compares by cosines, and its keys have no bias
        if layer.qkv.bias is not None:
            key = key - layer.qkv.bias.view(3, layer.num_heads, 1, -1)[1]
        query = F.normalize(query, dim=-1) * log_scale.clamp(max=_MOST_LOG_SCALE).exp()
        key = F.normalize(key, dim=-1)
    logits = query @ key.mT + layer.get_relative_position_bias()
    if any(shifts):
        logits = logits + _APART * _wrapped_apart(sides, shifts, window).to(logits)
    weights = F.dropout(logits.softmax(-1), layer.attention_dropout, layer.training)
    x = F.linear((weights @ value).transpose(2, 3).flatten(3), layer.proj.weight, layer.proj.bias)

    x = torch.unflatten(F.dropout(x, layer.dropout, layer.training), 2, window)
    x = torch.unflatten(x, 1, (sides[0] // window[0], -1)).transpose(2, 3)
    return x.flatten(3, 4).flatten(1, 2).roll(shifts, (1, 2))[:, :height, :width].contiguous()


def _in_windows(image: Tensor, window: Sequence[int]) -> Tensor:
    """Rearrange an image to `[batch, windows, pixels, channels]`."""
    tiles = torch.unflatten(torch.unflatten(image, 2, (-1, window[1])), 1, (-1, window[0]))
    return tiles.transpose(2, 3).flatten(3, 4).flatten(1, 2)


def _wrapped_apart(sides: Sequence[int], shifts: Sequence[int], window: Sequence[int]) -> Tensor:
    """Flag the pairs in each window of which only one pixel was rolled over an edge."""
    rows, columns = (torch.arange(n) >= n - shift for n, shift in zip(sides, shifts, strict=True))
    regions = _in_windows((2 * rows[:, None] + columns)[None, ..., None], window)[0]
    return (regions != regions.mT)[:, None]
