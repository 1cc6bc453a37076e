"""A checkpoint has a linear layer for each matrix of each expert. The model has them stacked."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from nni_compress.layers.experts import DOWN, ExpertsAdapter
from nni_compress.support.extras import require

_USUAL = {"gate_up_proj": ["gate_proj", "up_proj"], "up_proj": ["up_proj"], DOWN: [DOWN]}
_SOURCE = re.compile(r"experts\.\*\.(\w+)\.weight")


def has_plain_experts(module: Any) -> bool:
    """Tell whether a module's experts are linear layers without biases, in the usual order."""
    adapter = ExpertsAdapter(module)
    if not adapter.has_stacks() or module.is_transposed:
        return False
    return adapter.bias(DOWN) is None and getattr(module, "is_concatenated", True)


def _converted(model: Any) -> dict[str, list[str]]:
    """Return the layers that transformers stacks into each tensor when it loads this model."""
    library = require("transformers.conversion_mapping", extra="compressed", purpose="experts")
    found = {}
    for each in library.get_model_conversion_mapping(model):
        if layers := [m[1] for source in each.source_patterns if (m := _SOURCE.search(source))]:
            found[each.target_patterns[0].rpartition(".")[2]] = layers
    return found


def has_converter(model: Any) -> bool:
    return DOWN in _converted(model)


def layer_names(model: Any) -> dict[str, list[str]]:
    """Return what a checkpoint calls an expert's layers, by the name of their stacked tensor."""
    return _USUAL | _converted(model)


def target_of(module_name: str) -> str:
    """Return a pattern for the layers of some experts. Loaders differ in what they call the MLP."""
    block = re.findall(r"\.(\d+)\.", module_name)[-1]
    return rf"re:.*\.{block}\.(\w+\.)?experts\.\d+\.\w+$"


def split(tensor: Tensor, count: int, layers: list[str]) -> Iterator[tuple[str, Tensor]]:
    """Yield the rows of each layer of each of `count` experts, with that layer's name."""
    for index, rows in enumerate(tensor.chunk(count)):
        for layer, own in zip(layers, rows.chunk(len(layers)), strict=True):
            yield f"{index}.{layer}", own


def stacked(weights: Mapping[str, Tensor], count: int, layers: list[str]) -> Tensor:
    """Undo `split`."""
    return torch.stack([torch.cat([weights[f"{i}.{n}"] for n in layers]) for i in range(count)])
