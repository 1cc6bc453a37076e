"""Updating a transformers model's config, so that `from_pretrained` can read the shrunk model."""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from nni_compress.surgery.edits import DENSE

CONFIG = "_shrunk_config"  # on the model: the config's changed keys
_HEADS = re.compile(r"heads?$")
_FEED_FORWARD = re.compile(r"intermediate_size$|ffn_dim$|^d_ff$|^n_inner$|^hidden_dim$|^mlp_dim$")
_MAX_TRIES = 16


def is_pretrained(model: nn.Module) -> bool:
    return any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__)


def is_size_key(config: Any, key: str) -> bool:
    return key in vars(config) and bool(_HEADS.search(key) or _FEED_FORWARD.search(key))


def find_config(model: nn.Module, head_counts: Mapping[int, set[int]]) -> dict[str, int] | None:
    """The changes with which the config builds this very model. None if there are none.

    Args:
        head_counts: What each number of heads has become.
    """
    widths: dict[int, set[int]] = {}
    for module in model.modules():
        for attribute, dense in vars(module).get(DENSE, {}).items():
            if dense is not None and attribute not in vars(module):  # a tensor's shape
                for old, new in zip(dense, getattr(module, attribute).shape, strict=True):
                    widths.setdefault(old, set()).add(new)

    config = model.config
    options: dict[str, list[Any]] = {}
    for key, value in vars(config).items():
        if is_size_key(config, key) and (value is None or type(value) is int):
            known = head_counts if _HEADS.search(key) else widths
            # A width that is left out is derived from another, and is the largest by convention.
            old = max(widths, default=0) if value is None and known is widths else value
            options[key] = [*sorted(known.get(old or 0, set()) - {old}), value]
    for choice in itertools.islice(itertools.product(*options.values()), _MAX_TRIES):
        changes = {k: v for k, v in zip(options, choice, strict=True) if v != getattr(config, k)}
        if _builds(model, changes):
            return changes
    return None


def _builds(model: nn.Module, changes: Mapping[str, int]) -> bool:
    config = copy.deepcopy(model.config)
    vars(config).update(changes)
    try:
        config = type(config).from_dict(config.to_dict())  # type: ignore[operator, union-attr]
        with torch.device("meta"):
            rebuilt = type(model)(config)
    except Exception:  # it checks its sizes, each model with an exception of its own
        return False
    ours, theirs = ({n: t.shape for n, t in m.state_dict().items()} for m in (model, rebuilt))
    return ours == theirs


def update_config(model: nn.Module, changes: Mapping[str, int]) -> None:
    vars(model.config).update(changes)
    vars(model).setdefault(CONFIG, {}).update(changes)
