"""Checking that a saved model fits the freshly built model that it is to be loaded into.

A file supplies only numbers, for tensors, sizes and epsilons that the model already has, and
no size can be larger than it is in the model. So a crafted file can neither run code nor
exhaust memory.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from nni_compress.errors import listing
from nni_compress.execution.tensors import index_tensors
from nni_compress.execution.torch_private import parameter_slots
from nni_compress.formats.manifest import Manifest, dense_shapes, edits_of
from nni_compress.layers.adapter import type_names, weights_of
from nni_compress.layers.norms import EPSILONS
from nni_compress.layers.pretrained import config_of, is_size_key

_Modules = Mapping[str, nn.Module]


class MisfitError(Exception):
    """Says how the file differs from the model."""


def check_fit(model: nn.Module, manifest: Manifest) -> list[str]:
    """Return the names of the tensors to load, or raise `MisfitError`.

    Args:
        model: It has already lost the modules that the file drops.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    _check_layers(modules, manifest)
    names = _tensors_to_load(model, modules, manifest)
    _check_attributes(modules, manifest)
    _check_configs(modules, manifest)
    return names


def _check_layers(modules: _Modules, manifest: Manifest) -> None:
    for name, kind in manifest["layers"].items():
        if name not in modules:
            raise MisfitError(f"it has the layer {name!r}, which the model lacks")
        if kind not in type_names(modules[name]):
            found = type(modules[name]).__name__
            raise MisfitError(f"its {name!r} is a {kind}, and the model's is a {found}")


def _tensors_to_load(model: nn.Module, modules: _Modules, manifest: Manifest) -> list[str]:
    entries, resized, index = manifest["tensors"], dense_shapes(manifest), index_tensors(model)
    stored = {alias for name, entry in entries.items() for alias in (name, *entry.get("tied", []))}
    if missing := [name for name in model.state_dict() if name not in stored]:
        raise MisfitError(f"it lacks {listing(missing)}")

    names = []
    for name, entry in entries.items():
        shape, dense = entry["shape"], resized.get(name, entry["shape"])
        for alias in (name, *entry.get("tied", [])):
            own = list(index[alias].tensor.shape) if alias in index else None
            if own is None and dense is None and not entry.get("tied"):
                own = dense = _room_for_bias(modules, name)
            if own is not None and own in (dense, shape) and _is_within(shape, own, minimum=0):
                continue
            if entry.get("persistent", True) or name in resized:
                found = "which the model lacks" if own is None else f"and the model's is {own}"
                raise MisfitError(f"it has {alias!r} of shape {dense or shape}, {found}")
            break  # it is a cache that had grown, and the model keeps its own
        else:
            names.append(name)
    return names


def _room_for_bias(modules: _Modules, name: str) -> list[int] | None:
    """Return the shape of the bias that shrinking may have given a layer that had none."""
    path, _, attribute = name.rpartition(".")
    module = modules.get(path)
    if module is None or attribute != "bias" or parameter_slots(module).get("bias", 0) is not None:
        return None
    weights = [weight for weight in weights_of(module) if weight.attribute == "weight"]
    return [weights[0].outputs.size(module.get_parameter("weight").shape)] if weights else None


def _check_attributes(modules: _Modules, manifest: Manifest) -> None:
    for edit in edits_of(manifest, "set_attribute"):
        name, dense, value = edit["name"], edit["dense"], edit["value"]
        path, _, attribute = name.rpartition(".")
        own = vars(modules[path]).get(attribute) if path in modules else None
        own = list(own) if type(own) is tuple else own
        is_size = type(own) is type(dense) and own in (dense, value)
        if type(value) is float:
            is_size = attribute in EPSILONS and type(own) is float and 0 < value < 1
        if not is_size or not (type(value) is float or _is_within(value, own, minimum=1)):
            found = own if isinstance(own, int | float | list) else "missing"
            raise MisfitError(f"its {name!r} was {dense}, and the model's is {found}")


def _check_configs(modules: _Modules, manifest: Manifest) -> None:
    for edit in edits_of(manifest, "set_config"):
        module, key = modules.get(edit["name"]), edit["key"]
        config = None if module is None else config_of(module)
        if config is None or not is_size_key(config, key):
            raise MisfitError(f"it sets {key!r} in a config, and the model has no such size")
    for edit in edits_of(manifest, "keep_tokens"):
        config = config_of(modules[edit["name"]]) if edit["name"] in modules else None
        size = config and getattr(config.get_text_config(), "vocab_size", None)
        if size not in (edit["dense"], len(edit["kept"])):
            raise MisfitError(
                f"its vocabulary had {edit['dense']} tokens, and the model's has {size}"
            )
    for edit in edits_of(manifest, "set_alignment_heads"):
        if not hasattr(modules.get(edit["name"]), "generation_config"):
            raise MisfitError("it sets alignment heads, and the model has no generation config")


def _is_within(size: Any, limit: Any, *, minimum: int) -> bool:
    if isinstance(size, list):
        pairs = zip(size, limit, strict=False)
        return len(size) == len(limit) and all(_is_within(*p, minimum=minimum) for p in pairs)
    return bool(size == limit or minimum <= size < limit or (limit == -1 and size > 0))
