"""Which tokens of a batch are real, from the masks that the model is given."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, nn


def named_arguments(
    model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    with suppress(ValueError):
        names = inspect.signature(model.forward).parameters
        return {**dict(zip(names, args, strict=False)), **kwargs}
    return dict(kwargs)


def real_tokens(arguments: Mapping[str, Any], layer: str, shape: Sequence[int]) -> Tensor | None:
    """A flat flag for each of a layer's samples, which have this shape. None if no mask fits.

    It knows transformers' `attention_mask`, where padding is 0, and torch's `key_padding_mask`,
    where it isn't. In an encoder-decoder model, a layer takes its own side's mask if that fits.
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
        masks.setdefault("decoder_attention_mask", tokens == tokens)

    for name in sorted(masks, key=lambda name: name.startswith(("decoder", "tgt")) != in_decoder):
        if tuple(shape) in (masks[name].shape, (masks[name].numel(),)):
            return masks[name].flatten()
        if tuple(shape) == masks[name].T.shape:
            return masks[name].T.flatten()
    return None


def without_padding(output: Tensor, batch: Any) -> Tensor:
    """A model's output with a row for each real token, if the batch has a mask that fits it."""
    is_masked = isinstance(batch, Mapping) and output.ndim > 1
    real = real_tokens(batch, "decoder", output.shape[:-1]) if is_masked else None
    return output if real is None else output.flatten(0, -2)[real]
