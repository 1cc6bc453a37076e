"""Reading a saved model into a freshly built dense one.

A file supplies only numbers, for tensors and integer attributes that the model already has, and
none of them can be larger than it is in the model. Everything is checked before anything changes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from nni_compress.errors import ConfigError, listing
from nni_compress.execution.models import GUARDS, unwrap
from nni_compress.execution.tensors import TensorRef, index_tensors
from nni_compress.execution.torch_private import (
    parameter_slots,
)
from nni_compress.formats import coding
from nni_compress.formats.model_file import ModelFile, read_model_file
from nni_compress.kernels.sparse import layers as sparse
from nni_compress.layers.adapter import (
    type_names,
    weights_of,
)
from nni_compress.support.files import PathLike
from nni_compress.surgery import pretrained_config
from nni_compress.surgery.edits import Surgery, locate, remember

_Model = TypeVar("_Model", bound=nn.Module)


class _MisfitError(Exception):
    """How the file differs from the model."""


def load(model: _Model, path: PathLike) -> _Model:
    """Give a model the shapes, sizes, ties and values that `save` wrote, and return it.

    Args:
        model: Built as the original was before pruning, perhaps on the meta device. It is changed
            in place, and takes the file's dtypes. After an error it is as it was. If the saved
            model came from `compile_sparse`, the same layers become sparse where they can.
    """
    return load_file(model, read_model_file(path), path)


def load_file(model: _Model, file: ModelFile, path: PathLike) -> _Model:
    """`load`, for a file that is in memory. `path` is for messages."""
    inner = unwrap(model)
    if any(vars(module).get(GUARDS) for module in inner.modules()):
        raise ConfigError("the model is being pruned; load into a fresh one, or finalize it first")
    if sparse.sparse_names(inner):
        raise ConfigError("the model comes from compile_sparse; load into a fresh, dense one")
    index = index_tensors(inner)
    try:
        _check_layers(inner, file.manifest)
        entries = _entries_to_load(inner, index, file.manifest["tensors"])
        _check_sizes(inner, file.manifest)
    except _MisfitError as error:
        raise ConfigError(f"{str(path)!r} is for another architecture: {error}") from None
    try:
        tensors = {
            n: coding.decode(e["coding"], file.parts_of(n), e["shape"]) for n, e in entries.items()
        }
        _check_types(index, tensors)
    except ValueError as error:
        raise ConfigError(f"{str(path)!r} is damaged: in one tensor, {error}") from None
    _install(inner, index, file, tensors)
    named = set(file.manifest.get("sparse", ()))
    chosen = [m for name, m in inner.named_modules() if name in named and sparse.is_candidate(m)]
    if layers_to_use := {m: sparse.SparseLayer(m) for m in chosen if not sparse.obstacle(m)}:
        return sparse.make_sparse(model, layers_to_use)
    return model


def _install(
    model: nn.Module, index: Mapping[str, TensorRef], file: ModelFile, tensors: dict[str, Tensor]
) -> None:
    entries, sizes = file.manifest["tensors"], file.manifest["sizes"]
    surgery = Surgery(attributes={name: size["shrunk"] for name, size in sizes.items()})
    taken: set[TensorRef] = set()
    for name, value in tensors.items():
        names = [name, *entries[name].get("tied", [])]
        refs = {index[each] for each in names if each in index}
        old = (
            index[name].tensor if name in index else locate(model, name)[0].get_parameter("weight")
        )
        is_alike = name in index and (old.shape, old.dtype) == (value.shape, value.dtype)
        if is_alike and not old.is_meta and len(refs) == 1 and refs.isdisjoint(taken):
            old.detach().copy_(value)  # so that an optimizer that holds it stays valid
        else:
            surgery.tensors[name] = value if old.is_meta else value.to(old.device)
            surgery.ties[name] = names
        taken |= refs
    surgery.in_place(model)

    for name in tensors:  # the model may have been built with the shrunk sizes already
        if "dense_shape" in entries[name]:
            remember(*locate(model, name), entries[name]["dense_shape"])
    for name, size in sizes.items():
        remember(*locate(model, name), size["dense"])
    if file.manifest["config"]:
        pretrained_config.update_config(model, file.manifest["config"])


def _check_layers(model: nn.Module, manifest: Mapping[str, Any]) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, kind in manifest["layers"].items():
        if name not in modules:
            raise _MisfitError(f"it has the layer {name!r}, which the model lacks")
        if kind not in type_names(modules[name]):
            found = type(modules[name]).__name__
            raise _MisfitError(f"its {name!r} is a {kind}, and the model's is a {found}")


def _entries_to_load(
    model: nn.Module, index: Mapping[str, TensorRef], entries: Mapping[str, Any]
) -> dict[str, Any]:
    stored = {alias for name, entry in entries.items() for alias in (name, *entry.get("tied", []))}
    if missing := [name for name in model.state_dict() if name not in stored]:
        raise _MisfitError(f"it lacks {listing(missing)}")

    loaded = {}
    for name, entry in entries.items():
        shape, dense = entry["shape"], entry.get("dense_shape", entry["shape"])
        for alias in (name, *entry.get("tied", [])):
            own = list(index[alias].tensor.shape) if alias in index else None
            if own is None and dense is None and not entry.get("tied"):
                own = dense = _room_for_bias(model, name)
            fits = own is not None and own in (dense, shape) and len(shape) == len(own)
            if fits and all(size <= limit for size, limit in zip(shape, own, strict=True)):  # type: ignore[arg-type]
                continue
            if entry.get("persistent", True) or "dense_shape" in entry:
                found = "which the model lacks" if own is None else f"and the model's is {own}"
                raise _MisfitError(f"it has {alias!r} of shape {dense or shape}, {found}")
            break  # a cache that had grown; the model keeps its own
        else:
            loaded[name] = entry
    return loaded


def _room_for_bias(model: nn.Module, name: str) -> list[int] | None:
    """The shape of the bias that shrinking may have given a layer that had none."""
    path, _, attribute = name.rpartition(".")
    module = dict(model.named_modules(remove_duplicate=False)).get(path)
    if module is None or attribute != "bias" or parameter_slots(module).get("bias", 0) is not None:
        return None
    weights = [weight for weight in weights_of(module) if weight.attribute == "weight"]
    return [weights[0].outputs.size(module.get_parameter("weight").shape)] if weights else None


def _check_sizes(model: nn.Module, manifest: Mapping[str, Any]) -> None:
    modules = dict(model.named_modules())
    for name, size in manifest["sizes"].items():
        path, _, attribute = name.rpartition(".")
        own = vars(modules[path]).get(attribute) if path in modules else None
        own = list(own) if type(own) is tuple else own
        is_size = type(own) is type(size["dense"]) and own in size.values()
        if not is_size or not _is_within(size["shrunk"], own):
            found = own if isinstance(own, int | list) else "missing"
            raise _MisfitError(f"its {name!r} was {size['dense']}, and the model's is {found}")
    for key in manifest["config"]:
        is_pretrained = pretrained_config.is_pretrained(model)
        if not is_pretrained or not pretrained_config.is_size_key(model.config, key):
            raise _MisfitError(f"it sets {key!r} in a config, and the model has no such size")


def _is_within(size: Any, limit: Any) -> bool:
    if isinstance(size, list):
        return len(size) == len(limit) and all(map(_is_within, size, limit))
    return bool(size == limit or 0 < size < limit)


def _check_types(index: Mapping[str, TensorRef], tensors: Mapping[str, Tensor]) -> None:
    for name, value in tensors.items():
        is_float = name not in index or index[name].tensor.is_floating_point()
        if is_float != value.is_floating_point():
            raise ValueError(f"{name!r}, the type is {value.dtype}")
