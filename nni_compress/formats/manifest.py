"""The manifest of a saved model, and the migration of older versions. See `docs/formats.md`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from schema import And, Optional, Or, Schema, SchemaError

from nni_compress.formats import coding, quantized

VERSION = 3
VERSIONS = (1, 2, 3)

Manifest = dict[str, Any]


def _is_ascending(ids: list[Any]) -> bool:
    return all(type(each) is int and each >= 0 for each in ids) and ids == sorted(set(ids))


_SHAPE: list[Any] = [And(int, lambda size: size >= 0)]
_DENSE_SHAPE: Any = Or(None, _SHAPE)
_TENSOR: dict[Any, Any] = {
    "shape": _SHAPE,
    "coding": Or(*coding.PARTS),
    Optional("tied"): [str],
    Optional("persistent"): bool,
}
_EDITS: list[Any] = [
    {"edit": "resize_tensor", "name": str, "dense": _DENSE_SHAPE},
    {"edit": "set_attribute", "name": str, "dense": int, "value": int},
    {"edit": "set_attribute", "name": str, "dense": [int], "value": [int]},
    {"edit": "set_attribute", "name": str, "dense": float, "value": float},
    {"edit": "round_activation", "name": str, "side": Or("input", "output")},
    {"edit": "set_flag", "name": str, "value": bool},
    {"edit": "set_config", "name": str, "key": str, "value": Or(int, float)},
    {"edit": "set_alignment_heads", "name": str, "value": [[int]]},
    {"edit": "keep_tokens", "name": str, "kept": And(list, _is_ascending), "dense": int},
    {"edit": "drop_module", "name": str, "children": int},
    {"edit": "drop_branch", "name": str, "outputs": And(int, lambda count: 0 <= count <= 8)},
    {"edit": Or("fold_weight", "fold_norm"), "name": str},
    {"edit": "replace_module", "name": str, "with": "sparse"},
]
_PLAIN = _TENSOR | {Optional("dtype"): coding.STORED_AS.__contains__}
_QUANTIZED = _TENSOR | quantized.schema_of_entry(_PLAIN)
_VERSION_3 = Schema(
    {
        "tensors": {Optional(str): Or(_PLAIN, _QUANTIZED)},
        "layers": {Optional(str): str},
        "edits": _EDITS,
    }
)
_VERSION_1 = Schema(
    {
        "tensors": {Optional(str): _TENSOR | {Optional("dense_shape"): _DENSE_SHAPE}},
        "layers": {Optional(str): str},
        "sizes": {
            Optional(str): Or({"dense": int, "shrunk": int}, {"dense": [int], "shrunk": [int]})
        },
        "config": {Optional(str): int},
        Optional("sparse"): [str],
    }
)


def read_manifest(stored: Any, version: int) -> Manifest:
    """Validate a manifest, and return it in today's version. A wrong one raises `SchemaError`."""
    if version == 1:
        return _from_version_1(_VERSION_1.validate(stored))
    return _VERSION_3.validate(_from_version_2(stored) if version == 2 else stored)  # type: ignore[no-any-return]


def edits_of(manifest: Mapping[str, Any], kind: str) -> list[dict[str, Any]]:
    """Return the manifest's edits of one kind, such as `set_attribute`, in their order."""
    return [edit for edit in manifest["edits"] if edit["edit"] == kind]


def dense_shapes(manifest: Mapping[str, Any]) -> dict[str, list[int] | None]:
    """Return the dense model's shape of each resized tensor, or None for a bias that was added."""
    return {edit["name"]: edit["dense"] for edit in edits_of(manifest, "resize_tensor")}


def _from_version_2(old: Any) -> Manifest:
    """Version 2 differs only in the entries of quantised weights."""
    try:
        tensors = {
            name: quantized.from_version_2(entry) if entry["coding"] == quantized.CODING else entry
            for name, entry in old["tensors"].items()
        }
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise SchemaError(repr(error)) from None
    return {**old, "tensors": tensors}


def _from_version_1(old: Manifest) -> Manifest:
    """Version 1 had no list of edits, but a place of its own for each kind."""
    edits = [
        {"edit": "resize_tensor", "name": name, "dense": entry.pop("dense_shape")}
        for name, entry in old["tensors"].items()
        if "dense_shape" in entry
    ]
    edits += [
        {"edit": "set_attribute", "name": name, "dense": size["dense"], "value": size["shrunk"]}
        for name, size in old["sizes"].items()
    ]
    edits += [
        {"edit": "set_config", "name": "", "key": key, "value": value}
        for key, value in old["config"].items()
    ]
    edits += [
        {"edit": "replace_module", "name": name, "with": "sparse"} for name in old.get("sparse", [])
    ]
    return {"tensors": old["tensors"], "layers": old["layers"], "edits": edits}
