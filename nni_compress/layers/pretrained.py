"""What we know about the models of transformers and their configs, without importing it."""

from __future__ import annotations

import copy
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from nni_compress.execution.tensors import join

COUNTS_HEADS = re.compile(r"heads?$")
FEED_FORWARD = re.compile(
    r"intermediate_size$|ffn_dim$|ffn_hidden_size$|^(d_ff|n_inner|hidden_dim|mlp_dim|mlp_ratio)$"
)
COUNTS_EXPERTS = re.compile(r"(^|_)(n|num)_(local_|routed_)?experts$")
HIDDEN_WIDTH = re.compile(r"(^|\.)(hidden_sizes?|d_model|n_embd|dim)$")
EPSILON = re.compile(r"norm_eps(ilon)?$")
_HOLDS_TOKENS = re.compile(
    r"(token_(id|ids|index)|suppress_tokens|words_ids|_to_id|forced_decoder_ids|sequence_bias)$"
)
HEAD_DIM = "head_dim"  # many models read this key if it is there, and else derive it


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


def get_key(config: Any, path: str) -> Any:
    """Return a value such as `text_config.hidden_size` or `hidden_sizes.0`, or else None."""
    value = config
    for key in path.split("."):
        if isinstance(value, list | tuple):
            value = dict(enumerate(value)).get(int(key) if key.isdigit() else -1)
        else:
            value = vars(value).get(key) if is_config(value) else None
    return value


def set_key(config: Any, path: str, value: Any) -> None:
    parent, _, key = path.rpartition(".")
    owner = get_key(config, parent) if parent else config
    if is_config(owner):
        vars(owner)[key] = value
    else:
        items = (value if index == int(key) else item for index, item in enumerate(owner))
        set_key(config, parent, type(owner)(items))


def is_size_key(config: Any, path: str) -> bool:
    """Tell whether a key of the config is one that shrinking may change."""
    parent, _, key = path.rpartition(".")
    owner = get_key(config, parent) if parent else config
    if not is_config(owner):
        return type(get_key(config, path)) is int and bool(HIDDEN_WIDTH.search(parent))
    patterns = COUNTS_HEADS, FEED_FORWARD, COUNTS_EXPERTS, HIDDEN_WIDTH, EPSILON
    return key == HEAD_DIM or (key in vars(owner) and any(each.search(key) for each in patterns))


def pretrained_parts(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """Return the outermost models of transformers in a model, which may be itself, by name."""
    if is_pretrained(model):
        return {prefix: model}
    found = (pretrained_parts(child, join(prefix, name)) for name, child in model.named_children())
    return {name: part for parts in found for name, part in parts.items()}


def use_eager_experts(config: Any) -> None:
    """Set this private attribute, since the public setter would change the whole model's config."""
    config._experts_implementation = "eager"  # noqa: SLF001


def token_settings(model: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each setting of a transformers model that holds token ids, with what holds it."""
    configs = {
        id(value): value for m in model.modules() for value in vars(m).values() if is_config(value)
    }
    waiting = list(configs.values())
    while waiting:
        inner = {id(value): value for value in vars(waiting.pop()).values() if is_config(value)}
        waiting += [config for key, config in inner.items() if key not in configs]
        configs |= inner
    for holder in filter(None, [*configs.values(), vars(model).get("generation_config")]):
        yield from ((vars(holder), key) for key in vars(holder) if _HOLDS_TOKENS.search(key))


def map_ids(function: Callable[[int], int], value: Any, key: str = "") -> Any:
    """Apply a function to each id in a setting, which may hold lists and mappings of them."""
    if key == "forced_decoder_ids" and value:  # pairs of a position and an id
        return [[position, map_ids(function, token)] for position, token in value]
    if key == "sequence_bias" and isinstance(value, dict):
        return {map_ids(function, tokens): bias for tokens, bias in value.items()}
    if key == "sequence_bias" and value:
        return [[map_ids(function, tokens), bias] for tokens, bias in value]
    if isinstance(value, list | tuple):
        return type(value)(map_ids(function, item) for item in value)
    if isinstance(value, dict):
        return {name: map_ids(function, item) for name, item in value.items()}
    return function(value) if type(value) is int and value >= 0 else value


@contextmanager
def quietly() -> Iterator[None]:
    """Hide what transformers logs about calls that we make only to check something."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def stop_tokens(model: nn.Module, tokenizer: Any) -> list[int]:
    """Return the ids at which a language model's text ends, the tokenizer's own first."""
    own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    ids = [tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])]
    return [index for index in dict.fromkeys(ids) if index is not None and index < len(tokenizer)]


def context_of(model: Any) -> int | None:
    """Return the most tokens that a language model takes, if its config says."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)
