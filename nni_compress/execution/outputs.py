"""Finding the tensors in whatever a model returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from nni_compress.execution.tensors import join

LOGITS = "logits"
_DEPTH = 8  # how deeply nested the outputs may be


def output_tensors(outputs: Any) -> dict[str, Tensor]:
    """Return each tensor by its path, such as `logits` or `0.boxes`. A lone tensor has "".

    A language model's key-value cache is left out, because it is the model's own working state and
    its shape changes with the number of heads.
    """
    return dict(_walk(outputs, "", _DEPTH))


def predictions(outputs: Any) -> dict[str, Tensor]:
    """Return the outputs by which a model is judged, by their paths.

    That is the one called `logits` if there is one, and otherwise all floating-point tensors.
    Scalars, which are usually losses, count only if there is nothing else.
    """
    floats = {path: t for path, t in output_tensors(outputs).items() if t.is_floating_point()}
    if LOGITS in floats:
        return {LOGITS: floats[LOGITS]}
    return {path: tensor for path, tensor in floats.items() if tensor.ndim} or floats


def is_cache(value: Any) -> bool:
    """Tell whether a value is a key-value cache of transformers."""
    return any(cls.__name__ == "Cache" for cls in type(value).__mro__)


def _walk(value: Any, path: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
        return
    if depth == 0 or is_cache(value) or isinstance(value, nn.Module | type):
        return
    if isinstance(value, Mapping):
        items = dict(value)
    elif isinstance(value, tuple | list):
        items = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    else:
        slots = [name for name in getattr(value, "__slots__", ()) if hasattr(value, name)]
        items = {name: getattr(value, name) for name in slots} | getattr(value, "__dict__", {})
    for key, item in items.items():
        if key != "past_key_values":
            yield from _walk(item, join(path, str(key)), depth - 1)
