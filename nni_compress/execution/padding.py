"""Telling the real tokens of a batch from its padding, by the masks that the model is given."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

IGNORED = -100  # marks a position without a label, as `ignore_index` does in torch


def named_arguments(
    model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the arguments of a call of the model by name, the positional ones included."""
    with suppress(ValueError):
        names = inspect.signature(model.forward).parameters
        return {**dict(zip(names, args, strict=False)), **kwargs}
    return dict(kwargs)


def real_tokens(
    arguments: Mapping[str, Any],
    layer: str,
    shape: Sequence[int],
    is_batch_first: Callable[[], bool | None] = lambda: None,
) -> Tensor | None:
    """Return a flat boolean tensor that is True for each of a layer's tokens that isn't padding.

    We know two kinds of mask: transformers' `attention_mask`, in which padding is 0, and torch's
    `key_padding_mask`, in which real tokens are 0. The result is None if no mask's shape fits.

    Args:
        arguments: The model's arguments, by name.
        layer: The layer's name. In an encoder-decoder model it says which side's mask to try first.
        shape: The shape of the layer's input without the channels.
        is_batch_first: Tells whether the batch comes before the sequence in that input, or returns
            None if that isn't known. It is asked only where the shape fits both orders.
    """
    in_decoder = "decoder" in layer
    masks = {}
    for name, mask in arguments.items():
        if isinstance(mask, Tensor) and mask.ndim == 2:
            if name.endswith("attention_mask"):
                masks[name] = mask != 0
            elif name.endswith("padding_mask"):
                masks[name] = mask == 0
    if isinstance(tokens := arguments.get("decoder_input_ids"), Tensor):
        masks.setdefault(
            "decoder_attention_mask", _up_to_last_label(tokens, arguments.get("labels"))
        )

    for name in sorted(masks, key=lambda name: name.startswith(("decoder", "tgt")) != in_decoder):
        mask, shape = masks[name], tuple(shape)
        orders = [
            each.flatten() for each in (mask, mask.T) if shape in (each.shape, (each.numel(),))
        ]
        if len(orders) == 1:
            return orders[0]
        if orders:
            batch_first = is_batch_first()
            if batch_first is None and name.endswith("padding_mask"):
                return orders[0] & orders[1]  # these tokens are real in either order
            return orders[1] if batch_first is False else orders[0]
    return None


def _up_to_last_label(tokens: Tensor, labels: Any) -> Tensor:
    """transformers' collator gives a decoder no mask, and marks its padding only in the labels."""
    if not isinstance(labels, Tensor) or labels.shape != tokens.shape:
        return torch.ones_like(tokens, dtype=torch.bool)
    return (labels != IGNORED).flip(-1).cumsum(-1).flip(-1) > 0


def real_indices(
    arguments: Mapping[str, Any],
    layer: str,
    shape: Sequence[int],
    is_batch_first: Callable[[], bool | None] = lambda: None,
) -> Tensor | None:
    """Return the flat indices of the tokens that `real_tokens` flags, or None without a mask."""
    is_real = real_tokens(arguments, layer, shape, is_batch_first)
    return None if is_real is None else is_real.nonzero().flatten()


def without_padding(output: Tensor, batch: Any) -> Tensor:
    """Reduce a model's output to one row for each real token, if the batch has a mask for it."""
    is_masked = isinstance(batch, Mapping) and output.ndim > 1
    real = real_tokens(batch, "decoder", output.shape[:-1]) if is_masked else None
    return output if real is None else output.flatten(0, -2)[real]
