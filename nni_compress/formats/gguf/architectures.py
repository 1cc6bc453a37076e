"""The architectures that we write, and how each differs between transformers and llama.cpp."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from nni_compress.errors import ConfigError
from nni_compress.layers.pretrained import is_pretrained

_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_SILU: dict[str, tuple[Any, ...]] = {"hidden_act": ("silu", "swish")}


@dataclass(frozen=True)
class Architecture:
    """What llama.cpp's code for one architecture expects.

    Attributes:
        name: What llama.cpp calls it.
        requires: For keys of the config, the only values that llama.cpp computes as they say.
        keys: Further metadata, each with the key of the config that gives its value.
        obstacle: Returns any other reason for which llama.cpp can't compute a config.
        rope_types: The kinds of rotary scaling that it has.
        pairs_neighbours: Whether its rotary embedding turns neighbouring channels together, where
            transformers pairs each with the one half a head further on.
        norm_offset: What transformers adds to the weights of its norms.
        needs_head: Whether a tied head must be stored a second time.
        heads_fill_width: Whether all heads together must be as wide as the residual stream.
        slides: Whether it has sliding windows.
        names: GGUF's names for the modules that this architecture names in a way of its own.
        unused: The modules that aren't part of the language model.
    """

    name: str
    requires: Mapping[str, tuple[Any, ...]]
    keys: Mapping[str, str] = field(default_factory=dict)
    obstacle: Callable[[Any], str | None] = lambda config: None
    rope_types: tuple[str, ...] = ("default", "dynamic", "linear", "yarn")
    pairs_neighbours: bool = False
    norm_offset: float = 0
    needs_head: bool = False
    heads_fill_width: bool = False
    slides: bool = False
    names: Mapping[str, str] = field(default_factory=dict)
    unused: tuple[str, ...] = ()


def sliding_period(config: Any) -> int | None:
    """Return n if every n-th block sees all tokens, and the others only a window."""
    kinds = [kind == "full_attention" for kind in config.layer_types]
    period = [*kinds, True].index(True) + 1
    return period if kinds == [(i + 1) % period == 0 for i in range(len(kinds))] else None


def _irregular_windows(config: Any) -> str | None:
    if sliding_period(config) is None:
        return "its blocks with full attention don't come at regular intervals"
    if config.rope_parameters["sliding_attention"]["rope_type"] != "default":
        return "its blocks with sliding windows have rotary scaling"
    return None


def _irregular_rotation(config: Any) -> str | None:
    rotated = config.no_rope_layers[: config.num_hidden_layers]
    is_regular = all(bool(flag) == (index % 4 < 3) for index, flag in enumerate(rotated))
    return None if is_regular else "its blocks without rotary embedding aren't every fourth"


_OFF = (False, None)
_LLAMA = Architecture("llama", _SILU, pairs_neighbours=True)
_LLAMA = replace(_LLAMA, rope_types=(*_LLAMA.rope_types, "llama3"))
_GRANITE = replace(
    _LLAMA,
    name="granite",
    keys={
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    },
)
_QWEN_EXPERTS = _SILU | {"decoder_sparse_step": (1,), "mlp_only_layers": (list[int](), None)}
_GEMMA = Architecture(
    "gemma3",
    {"hidden_activation": _GELUS}
    | dict.fromkeys(["attention_bias", "use_bidirectional_attention"], _OFF),
    keys={"final_logit_softcapping": "final_logit_softcapping"},
    obstacle=_irregular_windows,
    rope_types=("default", "linear"),
    norm_offset=1,
    slides=True,
    names={"post_attention_layernorm": "post_attention_norm"},
)

# By transformers' `model_type`.
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _LLAMA,
    "smollm3": Architecture(
        "smollm3",
        _SILU | dict.fromkeys(["attention_bias", "mlp_bias"], _OFF),
        obstacle=_irregular_rotation,
        pairs_neighbours=True,
    ),
    "granite": _GRANITE,
    "granitemoe": replace(_GRANITE, name="granitemoe"),
    "qwen2": Architecture("qwen2", _SILU, heads_fill_width=True),
    "qwen2_moe": Architecture(
        "qwen2moe",
        _QWEN_EXPERTS | {"norm_topk_prob": (False,)},
        keys={
            "expert_feed_forward_length": "moe_intermediate_size",
            "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
        },
        needs_head=True,
        heads_fill_width=True,
    ),
    "qwen3": Architecture("qwen3", _SILU | {"attention_bias": _OFF}),
    "qwen3_moe": Architecture(
        "qwen3moe",
        _QWEN_EXPERTS | {"norm_topk_prob": (True,), "attention_bias": _OFF},
        keys={"expert_feed_forward_length": "moe_intermediate_size"},
    ),
    "gemma3_text": _GEMMA,
    "gemma3": replace(_GEMMA, unused=("model.vision_tower", "model.multi_modal_projector")),
    "phi3": Architecture("phi3", _SILU, rope_types=("default", "longrope"), heads_fill_width=True),
    "gpt2": Architecture(
        "gpt2",
        {"activation_function": _GELUS, "scale_attn_weights": (True,)}
        | dict.fromkeys(["scale_attn_by_inverse_layer_idx", "add_cross_attention"], _OFF),
    ),
    "gpt_neox": Architecture(
        "gptneox",
        {"hidden_act": _GELUS, "attention_bias": (True,)},
        keys={"use_parallel_residual": "use_parallel_residual"},
        needs_head=True,
    ),
}


def find_architecture(model: nn.Module) -> Architecture:
    """Raise a `ConfigError` unless llama.cpp would compute what this model does."""
    anything: Any = model
    kind = anything.config.model_type if is_pretrained(model) else None
    if kind not in ARCHITECTURES or anything.get_output_embeddings() is None:
        raise ConfigError(
            f"a {type(model).__name__} can't be written as GGUF; that takes a language model of "
            f"transformers, with its head, of one of the types {', '.join(ARCHITECTURES)}"
        )
    architecture, config = ARCHITECTURES[kind], anything.config.get_text_config()
    reasons = [
        f"its {key} is {getattr(config, key)!r}"
        for key, allowed in architecture.requires.items()
        if getattr(config, key, allowed[0]) not in allowed
    ]
    if (rope := rope_parameters(config).get("rope_type", "default")) not in architecture.rope_types:
        reasons.append(f"its rotary scaling is {rope!r}")
    if reason := next(iter(reasons), None) or architecture.obstacle(config):
        raise ConfigError(f"llama.cpp can't compute this {type(model).__name__}: {reason}")
    return architecture


def rope_parameters(config: Any) -> dict[str, Any]:
    """Return those of the blocks with full attention. They are empty without rotary embedding."""
    parameters: dict[str, Any] = getattr(config, "rope_parameters", None) or {}
    return dict(parameters.get("full_attention", parameters))


def head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def key_heads(config: Any) -> int:
    return int(getattr(config, "num_key_value_heads", 0) or config.num_attention_heads)
