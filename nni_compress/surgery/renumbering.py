"""Bringing a model's counts and indices in line after it has lost one block of a stack."""

from __future__ import annotations

import copy
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from nni_compress.execution.tensors import join
from nni_compress.layers.blocks import kind_of_block
from nni_compress.layers.config_sizes import skeleton
from nni_compress.layers.pretrained import (
    config_of,
    get_key,
    is_config,
    own_config,
    pretrained_parts,
    set_key,
)

_COUNTS_BLOCKS = re.compile(r"(layers?|blocks|depth)$")
_GOES_BY_INDEX = re.compile(r"layer|first_|idx|index|indices")
_INDICES = ("layer_idx", "layer_id", "layer_number")


def close_gap(model: nn.Module, stack: str, index: int) -> None:
    """Call this when the block at `index` has been deleted from the container named `stack`."""
    blocks = list(model.get_submodule(stack).children())
    count = len(blocks) + 1
    for attributes in (vars(module) for block in blocks[index:] for module in block.modules()):
        attributes.update(
            {k: attributes[k] - 1 for k in _INDICES if type(attributes.get(k)) is int}
        )
    owner = vars(model.get_submodule(stack.rpartition(".")[0]))
    owner.update(dict.fromkeys(_counts(owner, count), count - 1))
    for name, part in pretrained_parts(model).items():
        if stack.startswith(prefix := f"{name}." if name else ""):
            _shorten_config(part, stack.removeprefix(prefix), index, count)
            if "decoder" in stack:
                _renumber_alignment_heads(part, index, count)


def _counts(attributes: dict[str, Any], count: int) -> list[str]:
    return [
        key
        for key, value in attributes.items()
        if type(value) is int and value == count and _COUNTS_BLOCKS.search(key)
    ]


def _shorten_config(model: nn.Module, stack: str, index: int, count: int) -> None:
    """Find the key that sets the stack's length, by building the model with each, and change it."""
    for changes in _ways_to_shorten(model.config, index, count):
        built = skeleton(model, changes)
        if built is not None and len(list(built.get_submodule(stack).children())) == count - 1:
            changes |= _following_indices(model, stack, index, count, changes, built)
            config = own_config(model)
            for path, value in changes.items():
                set_key(config, path, value)
            # A part may have a private copy of the config, as T5's decoder has.
            own = config_of(model.get_submodule(stack.rpartition(".")[0]))
            theirs = config_of(built.get_submodule(stack.rpartition(".")[0]))
            if own is not None and own is not config:
                vars(own).update({k: vars(theirs)[k] for k in _counts(vars(own), count)})
            return


def _following_indices(
    model: nn.Module, stack: str, index: int, count: int, changes: dict[str, Any], built: nn.Module
) -> dict[str, Any]:
    """Return changes of the keys that go by a block's index, such as `first_k_dense_replace`.

    Each key that looks like one is changed if the config then builds more of the blocks that are
    left, in their kinds and in their order.
    """

    def kinds(skeleton: nn.Module) -> list[object]:
        return list(map(kind_of_block, skeleton.get_submodule(stack).children()))

    if (before := skeleton(model, {})) is None or len(wanted := kinds(before)) != count:
        return {}
    del wanted[index]

    def misfits(skeleton: nn.Module | None) -> int:
        found = [] if skeleton is None else kinds(skeleton)
        return sum(map(operator.ne, found, wanted)) if len(found) == len(wanted) else count

    prefix = next(iter(changes)).rpartition(".")[0]
    config = get_key(model.config, prefix) if prefix else model.config
    least, further = misfits(built), dict[str, Any]()
    for key, value in vars(config).items():
        if not least or not _GOES_BY_INDEX.search(key) or join(prefix, key) in changes:
            continue
        if type(value) is int and 0 < value <= count:
            change: dict[str, Any] = {join(prefix, key): value - 1}
        elif isinstance(value, list | tuple) and all(type(each) is int for each in value):
            change = {join(prefix, key): [i - (i > index) for i in value if i != index]}
        else:
            continue
        if (wrong := misfits(skeleton(model, changes | further | change))) < least:
            least, further = wrong, further | change
    return further


def _ways_to_shorten(
    config: Any, index: int, count: int, prefix: str = ""
) -> Iterator[dict[str, Any]]:
    """Yield changes of one count each, together with the lists that have an item for each block."""
    lists = {
        join(prefix, key): [*value[:index], *value[index + 1 :]]
        for key, value in vars(config).items()
        if isinstance(value, list | tuple) and len(value) == count and "layer" in key
    }
    for key in _counts(vars(config), count):
        yield {join(prefix, key): count - 1} | lists
    for key, value in vars(config).items():
        if is_config(value):
            yield from _ways_to_shorten(value, index, count, join(prefix, key))


def _renumber_alignment_heads(model: Any, index: int, count: int) -> None:
    """Whisper names the `[layer, head]` pairs from which it computes the times of words."""
    pairs: Sequence[Any] = getattr(getattr(model, "generation_config", None), "alignment_heads", ())
    if pairs:
        left = [[layer - (layer > index), head] for layer, head in pairs if layer != index]
        model.generation_config = copy.deepcopy(model.generation_config)
        model.generation_config.alignment_heads = left or [[count - 2, 0]]
