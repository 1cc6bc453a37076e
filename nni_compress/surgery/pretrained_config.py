"""Finding the config with which `from_pretrained` would build a shrunk transformers model."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from nni_compress.layers.pretrained import COUNTS_HEADS, is_size_key
from nni_compress.surgery import history

_MAX_TRIES = 16


def find_config(model: nn.Module, head_counts: Mapping[int, set[int]]) -> dict[str, int] | None:
    """Return the changes that make the config build exactly this model, or None if none do.

    Args:
        head_counts: For each number of heads in the dense model, the numbers that it has become.
    """
    widths: dict[int, set[int]] = {}
    for module in model.modules():
        for attribute, dense in history.dense_values(module).items():
            if dense is not None and attribute not in vars(module):  # a tensor's shape
                for old, new in zip(dense, getattr(module, attribute).shape, strict=True):
                    widths.setdefault(old, set()).add(new)

    config = model.config
    options: dict[str, list[Any]] = {}
    for key, value in vars(config).items():
        if is_size_key(config, key) and (value is None or type(value) is int):
            known = head_counts if COUNTS_HEADS.search(key) else widths
            # A width that is left out is derived from another, and is the largest by convention.
            old = max(widths, default=0) if value is None and known is widths else value
            options[key] = [*sorted(known.get(old or 0, set()) - {old}), value]
    for choice in itertools.islice(itertools.product(*options.values()), _MAX_TRIES):
        changes = {k: v for k, v in zip(options, choice, strict=True) if v != getattr(config, k)}
        if _builds(model, changes):
            return changes
    return None


def _builds(model: nn.Module, changes: Mapping[str, int]) -> bool:
    """Tell whether the changed config builds tensors of the model's shapes."""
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
