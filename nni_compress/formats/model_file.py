"""The container of a saved model: a safetensors file with a manifest. See `docs/formats.md`."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import safetensors
import safetensors.torch
import torch
from schema import And, Optional, Or, Schema, SchemaError
from torch import Tensor

from nni_compress.errors import ConfigError
from nni_compress.formats import coding
from nni_compress.support.files import PathLike, atomic_write

FORMAT = "nni_compress.model"
VERSION = 1

_SHAPE: list[Any] = [And(int, lambda size: size >= 0)]
_MANIFEST = Schema(
    {
        "tensors": {
            Optional(str): {
                "shape": _SHAPE,
                "coding": Or(*coding.PARTS),
                Optional("dense_shape"): Or(None, _SHAPE),
                Optional("tied"): [str],
                Optional("persistent"): bool,
            }
        },
        "layers": {Optional(str): str},
        "sizes": {
            Optional(str): Or({"dense": int, "shrunk": int}, {"dense": [int], "shrunk": [int]})
        },
        "config": {Optional(str): int},
        Optional("sparse"): [str],
    }
)


@dataclass(frozen=True)
class ModelFile:
    """A manifest, and the stored parts of the tensors that it lists."""

    manifest: dict[str, Any]
    parts: dict[str, Tensor]

    def write(self, path: PathLike) -> None:
        with atomic_write(path) as temporary:
            temporary.write_bytes(self.to_bytes())

    def to_bytes(self) -> bytes:
        manifest = json.dumps(self.manifest, separators=(",", ":"))
        metadata = {"format": FORMAT, "version": str(VERSION), "manifest": manifest}
        metadata["sha256"] = _digest(manifest, self.parts)
        return safetensors.torch.save(self.parts, metadata)

    def parts_of(self, name: str) -> dict[str, Tensor]:
        suffixes = coding.PARTS[self.manifest["tensors"][name]["coding"]]
        return {suffix: self.parts[name + suffix] for suffix in suffixes}


def read_model_file(path: PathLike) -> ModelFile:
    """Read a file, and check that it is whole. That takes no more memory than its size."""
    quoted = repr(str(path))
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_version(metadata, quoted)
            parts = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise ConfigError(f"can't read {quoted}: {error}") from None
    except safetensors.SafetensorError as error:
        raise ConfigError(
            f"{quoted} is truncated, damaged or no safetensors file ({error}); a file from "
            "torch.save or export_model is read with torch.load instead"
        ) from None

    text = metadata.get("manifest", "")
    if metadata.get("sha256") != _digest(text, parts):
        raise ConfigError(f"{quoted} is damaged or was altered: its checksum doesn't match")
    try:
        manifest = _MANIFEST.validate(json.loads(text))
    except (ValueError, RecursionError, SchemaError) as error:
        raise ConfigError(
            f"{quoted} is damaged: its manifest is invalid ({error!s:.200})"
        ) from None
    entries = manifest["tensors"].items()
    if {name + suffix for name, e in entries for suffix in coding.PARTS[e["coding"]]} != set(parts):
        raise ConfigError(f"{quoted} is damaged: its tensors aren't those of its manifest")
    return ModelFile(manifest, parts)


def _check_version(metadata: Mapping[str, str], quoted: str) -> None:
    if metadata.get("format") != FORMAT:
        raise ConfigError(
            f"{quoted} wasn't written by nni_compress.save; read plain weights with "
            "safetensors.torch.load_model"
        )
    if metadata.get("version") != str(VERSION):
        raise ConfigError(
            f"{quoted} has format version {metadata.get('version')!s:.20}, and this release reads "
            f"version {VERSION}; if that is newer, upgrade nni_compress"
        )


def _digest(manifest: str, parts: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(manifest.encode())
    for name, tensor in sorted(parts.items()):
        digest.update(f"\n{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        if tensor.numel():
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
