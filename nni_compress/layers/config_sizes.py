"""Which shapes the config of a transformers model can express.

We keep no list of architectures. Each key that looks like a size is changed, the model is built
again on the meta device, and the tensors whose shapes differ are those that the key controls.
"""

from __future__ import annotations

import copy
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import torch
from torch import nn

from nni_compress.execution.tensors import index_tensors, join
from nni_compress.layers.norms import EPSILONS, SpanningNormAdapter
from nni_compress.layers.pretrained import (
    COUNTS_EXPERTS,
    COUNTS_HEADS,
    EPSILON,
    FEED_FORWARD,
    HEAD_DIM,
    HIDDEN_WIDTH,
    is_config,
    set_key,
)

Changes = dict[str, float]  # new values of a config's keys
Shapes = dict[str, tuple[int, ...]]

_KEY_HEADS = re.compile(r"(key_value|kv)_heads?$")
_HEAD_WIDTH = re.compile(r"(?<!all_)head_(dim|size)$|dim_per_head$")
_UNLIKELY = 8 * 127  # a width that no model has by chance


@dataclass(frozen=True)
class ConfigSize:
    """One number that a config can express, such as the width of all its feed-forward layers.

    Attributes:
        count: Its present value. For grouped queries, it counts the heads of the keys.
        factors: The keys that hold it, each with the multiple of the count that it holds.
        constants: Keys that must be written out, because they would be derived from the count.
        slopes: For each tensor and dimension that it controls, the length that one more adds.
    """

    count: int
    factors: Mapping[str, int]
    constants: Mapping[str, int]
    slopes: Mapping[tuple[str, int], Fraction]

    def changes(self, count: int) -> Changes:
        """Return the changes to the config that set it to `count`."""
        if count == self.count:
            return {}
        return {**{key: count * factor for key, factor in self.factors.items()}, **self.constants}


def shapes_of(model: nn.Module) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def changed_config(config: Any, changes: Mapping[str, Any]) -> Any:
    """Return a config with these changes, as it would be read back from its file."""
    edited = copy.deepcopy(config)
    for path, value in changes.items():
        set_key(edited, path, value)
    return type(config).from_dict(edited.to_dict())


def config_fits(model: nn.Module) -> bool:
    """Tell whether the model's config, as it is, builds tensors of the model's shapes."""
    built = skeleton(model, {})
    return built is not None and shapes_of(built) == shapes_of(model)


class ConfigSizes:
    """The sizes that one model's config can express.

    Attributes:
        shapes: The shapes that the config gives as it is. It is empty if the model's class can't
            be built from the config alone.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._base = model, skeleton(model, {})
        self.shapes = {} if self._base is None else shapes_of(self._base)
        self.sizes: list[ConfigSize] = []
        for forms in _candidates(model.config) if self.shapes else ():
            if (size := next(filter(None, map(self._measure, forms)), None)) is not None:
                self.sizes.append(size)

    def shapes_with(self, changes: Changes) -> Shapes | None:
        """Return the changed config's shapes, or None if it is invalid or changes the maths."""
        built = skeleton(self._model, changes) if changes else self._base
        if built is None or self._base is None or _constants(built) != _constants(self._base):
            return None
        shapes = shapes_of(built)
        return shapes if shapes.keys() == self.shapes.keys() else None

    def can_express(self, shapes: Shapes) -> bool:
        """Tell whether some changes give exactly these shapes."""
        return self.shapes_with(self.smallest_holding(shapes)) == shapes

    def smallest_holding(self, shapes: Shapes) -> Changes:
        """Return the changes that give the smallest tensors into which these shapes fit."""
        fewest = []
        for size in self.sizes:
            spare = [
                (self.shapes[name][dim] - shapes[name][dim]) / slope
                for (name, dim), slope in size.slopes.items()
                if name in shapes
            ]
            fewest.append(size.count - math.floor(min(spare, default=0)))
        wanted = list(zip(self.sizes, fewest, strict=True))
        # A config may check one size against another, so all are first tried at once.
        changes = {key: n for size, count in wanted for key, n in size.changes(count).items()}
        if not self.shapes_with(changes):
            changes = {}
            for size, count in wanted:
                options = map(size.changes, range(count, size.count))
                changes |= next((each for each in options if self.shapes_with(changes | each)), {})
        return changes | self._epsilons()

    def _epsilons(self) -> Changes:
        """Return the keys for the epsilons of the norms that have lost channels."""
        changes: Changes = {}
        built = dict(self._base.named_modules()) if self._base else {}
        for name, module in self._model.named_modules():
            for attribute, new in SpanningNormAdapter(module).epsilons().items():
                old = getattr(built.get(name), attribute, new)
                if old != new and shapes_of(built[name]) != shapes_of(module):
                    changes |= dict.fromkeys(_keys_of_epsilon(self._model.config, old), new)
        return changes

    def _measure(self, size: ConfigSize) -> ConfigSize | None:
        """Find out what a size controls. Return None if that is nothing."""
        count = size.count
        others = [2 * count, count // 2, count // 3, count - 1] if count else [_UNLIKELY]
        for other in filter(None, dict.fromkeys(others)):
            if (shapes := self.shapes_with(size.changes(other))) is None:
                continue
            lengths = {
                (name, dim): (old, new)
                for name, shape in shapes.items()
                for dim, (old, new) in enumerate(zip(self.shapes[name], shape, strict=False))
                if old != new
            }
            if lengths and not count:  # the key was None, and the model derived its value
                old, new = next(iter(lengths.values()))
                count = other * old // new
            slopes = {
                axis: Fraction(new - old, other - count) for axis, (old, new) in lengths.items()
            }
            is_useful = slopes and min(slopes.values()) > 0
            return replace(size, count=count, slopes=slopes) if is_useful else None
        return None


def _candidates(config: Any, prefix: str = "") -> Iterator[list[ConfigSize]]:
    """Yield, for each key that may be a size, the ways to change it in the order of preference."""
    keys = vars(config)
    numbers = {key: value for key, value in keys.items() if type(value) is int and value > 0}
    key_heads = [key for key in numbers if _KEY_HEADS.search(key) and numbers[key] > 1]
    for key, value in keys.items():
        if is_config(value):
            yield from _candidates(value, join(prefix, key))
        elif HIDDEN_WIDTH.search(key):
            yield from _hidden_widths(config, key, prefix)
        elif key in numbers and COUNTS_EXPERTS.search(key):
            yield [ConfigSize(value, {join(prefix, key): 1}, {}, {})]
        elif FEED_FORWARD.search(key) and (value is None or key in numbers):
            yield [ConfigSize(value or 0, {join(prefix, key): 1}, {}, {})]
        elif key in numbers and COUNTS_HEADS.search(key) and not _KEY_HEADS.search(key):
            count = numbers[key_heads[0]] if key_heads else value
            factors = {join(prefix, each): numbers[each] // count for each in (key, *key_heads[:1])}
            forms = [ConfigSize(count, factors, {}, {})]
            if keys.get(HEAD_DIM) is None and (width := getattr(config, "hidden_size", 0)):
                forms.append(
                    ConfigSize(count, factors, {join(prefix, HEAD_DIM): width // value}, {})
                )
            yield forms


def _keys_of_epsilon(config: Any, epsilon: float, prefix: str = "") -> Iterator[str]:
    for key, value in vars(config).items():
        if is_config(value):
            yield from _keys_of_epsilon(value, epsilon, join(prefix, key))
        elif EPSILON.search(key) and value == epsilon:
            yield join(prefix, key)


def _hidden_widths(config: Any, key: str, prefix: str) -> Iterator[list[ConfigSize]]:
    """A width changes alone if the heads' width has a key of its own, and else with the heads."""
    keys, path = vars(config), join(prefix, key)
    if isinstance(width := keys[key], list | tuple):
        yield from ([ConfigSize(n, {f"{path}.{i}": 1}, {}, {})] for i, n in enumerate(width))
    elif type(width) is int:
        heads = {
            k: n for k, n in keys.items() if COUNTS_HEADS.search(k) and type(n) is int and n > 0
        }
        count = max(heads.values(), default=1)
        own = {join(prefix, HEAD_DIM): width // count} if keys.get(HEAD_DIM) is None else {}
        together = {join(prefix, k): 1 for k, n in heads.items() if n == count}
        yield [
            ConfigSize(width, {path: 1}, {}, {}),
            ConfigSize(width, {path: 1}, own, {}),
            ConfigSize(count, {path: width // count, **together}, {}, {}),
        ]


def skeleton(model: nn.Module, changes: Mapping[str, Any]) -> nn.Module | None:
    """Build the model without memory from a changed config, or return None if that fails."""
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            return type(model)(changed_config(model.config, changes))
    except Exception:  # each model checks its sizes, with an exception of its own
        return None


def _constants(model: nn.Module) -> dict[str, Any]:
    """Return what a change of sizes must leave alone: scales, the heads' width, rotary tables."""
    numbers = {
        join(name, key): value
        for name, module in model.named_modules()
        for key, value in vars(module).items()
        if (type(value) is float and key not in EPSILONS)
        or (type(value) is int and _HEAD_WIDTH.search(key))
    }
    stored = model.state_dict().keys()
    tensors = index_tensors(model).items()
    return numbers | {name: ref.tensor.shape for name, ref in tensors if name not in stored}
