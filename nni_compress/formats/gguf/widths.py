"""Padding a model that has lost width, since llama.cpp takes only one width for all blocks."""

from __future__ import annotations

from typing import Any

from torch import nn

from nni_compress.errors import ConfigError
from nni_compress.formats.gguf.architectures import Architecture, head_width, key_heads
from nni_compress.layers.config_sizes import ConfigSizes, changed_config, shapes_of
from nni_compress.surgery.edits import Surgery
from nni_compress.surgery.made_up import made_up_input
from nni_compress.surgery.padding import padding_edits
from nni_compress.surgery.pretrained_config import is_resized

SMALLEST_BLOCK = 32
_FEED_FORWARD = ("intermediate_size", "n_inner")  # how the keys for such widths end


def with_even_widths(model: nn.Module, architecture: Architecture) -> nn.Module:
    """Pad a `structural_copy` in place with zeros, to widths that can be quantised."""
    anything: Any = model
    resized = is_resized(model)
    changes = dict(ConfigSizes(model).smallest_holding(shapes_of(model))) if resized else {}
    whole = changed_config(anything.config, changes)
    config = whole.get_text_config()
    prefix = "" if config is whole else "text_config."
    for key, size in vars(config).items():
        if resized and key.endswith(_FEED_FORWARD) and size and size % SMALLEST_BLOCK:
            changes[prefix + key] = size + -size % SMALLEST_BLOCK
    heads, full = config.num_attention_heads, config.hidden_size // head_width(config)
    if architecture.heads_fill_width and heads * head_width(config) != config.hidden_size:
        if heads > full or config.hidden_size % head_width(config):
            raise ConfigError(
                f"llama.cpp needs the heads of {architecture.name} to be as wide as the model"
            )
        changes["num_attention_heads"] = full
        changes["num_key_value_heads"] = full * key_heads(config) // heads
    if not (resized or changes):
        return model
    return Surgery(padding_edits(model, changes, made_up_input(model))).apply(model)
