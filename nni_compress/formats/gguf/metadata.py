"""A model's config, as the metadata of a GGUF file."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nni_compress.errors import ConfigError
from nni_compress.formats.gguf.architectures import (
    Architecture,
    head_width,
    key_heads,
    rope_parameters,
    sliding_period,
)
from nni_compress.support.extras import require

_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}  # llama.cpp reads no others


class Hyperparameters(NamedTuple):
    """The metadata, any tensors that belong to it, and what the user should know of it."""

    keys: dict[str, Any]
    tensors: dict[str, Tensor]
    notes: list[str]


def hyperparameters(architecture: Architecture, config: Any) -> Hyperparameters:
    is_rms = hasattr(config, "rms_norm_eps")
    epsilon = _first(config, "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon")
    experts = _first(config, "num_local_experts", "num_experts")
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": feed_forward_width(config),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": key_heads(config),
        "attention.key_length": head_width(config),
        "attention.value_length": head_width(config),
        f"attention.layer_norm_{'rms_' if is_rms else ''}epsilon": float(epsilon),
        "expert_count": experts,
        "expert_used_count": experts and config.num_experts_per_tok,
    }
    for key, source in architecture.keys.items():
        is_real = key.endswith(("scale", "softcapping")) and getattr(config, source) is not None
        keys[key] = float(getattr(config, source)) if is_real else getattr(config, source)
    notes, window = [], getattr(config, "sliding_window", None)
    if window and "sliding_attention" in getattr(config, "layer_types", ["sliding_attention"]):
        if architecture.slides:
            local = config.rope_parameters["sliding_attention"]
            keys["attention.sliding_window"] = window
            keys["attention.sliding_window_pattern"] = sliding_period(config)
            keys["rope.freq_base_swa"] = float(local["rope_theta"])
        elif window < config.max_position_embeddings:
            keys["context_length"] = window
            notes.append(
                f"The context is {window:,} tokens. Beyond that the model has a sliding window, "
                "which llama.cpp lacks for this architecture."
            )
    rope, tensors = _rotary_embedding(config)
    keys |= {f"rope.{key}": value for key, value in rope.items()}
    named = {f"{architecture.name}.{k}": value for k, value in keys.items() if value is not None}
    return Hyperparameters(named, tensors, notes)


def feed_forward_width(config: Any) -> int:
    return int(_first(config, "intermediate_size", "n_inner") or 4 * config.hidden_size)


def _first(config: Any, *keys: str) -> Any:
    return next(filter(None, (getattr(config, key, None) for key in keys)), None)


def _rotary_embedding(config: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not (given := rope_parameters(config)):
        return {}, {}
    kind, base = given["rope_type"], float(given["rope_theta"])
    channels = int(head_width(config) * given.get("partial_rotary_factor", 1))
    keys: dict[str, Any] = {"dimension_count": channels, "freq_base": base}
    if kind in ("default", "dynamic"):  # the latter begins beyond the model's context
        return keys, {}
    if kind == "linear":
        return keys | {"scaling.type": kind, "scaling.factor": float(given["factor"])}, {}
    library = require("transformers.modeling_rope_utils", extra="gguf", purpose="GGUF")
    frequencies, gain = library.ROPE_INIT_FUNCTIONS[kind](config)
    if kind == "llama3":  # what each frequency is divided by
        return keys, {
            "rope_freqs": base ** -(torch.arange(0, channels, 2) / channels) / frequencies
        }
    keys["scaling.original_context_length"] = original = given["original_max_position_embeddings"]
    if kind == "longrope":
        factors = {
            f"rope_factors_{k}": torch.tensor(given[f"{k}_factor"]) for k in ("long", "short")
        }
        return keys | {"scaling.attn_factor": float(gain)}, factors
    for key, default in _YARN_DEFAULTS.items():
        if given.get(key) not in (default, None):
            raise ConfigError(f"llama.cpp can't compute YaRN with {key}={given[key]!r}")
    factor = float(given["factor"] or config.max_position_embeddings / original)
    own_gain = 1 + 0.1 * math.log(factor)  # llama.cpp multiplies by this too
    scaling = {"type": kind, "factor": factor, "attn_factor": float(gain) / own_gain}
    return keys | {f"scaling.{key}": value for key, value in scaling.items()}, {}
