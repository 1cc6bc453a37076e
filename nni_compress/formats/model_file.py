"""The container of a saved model: a safetensors file with a manifest. See `docs/formats.md`."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass

import safetensors
import safetensors.torch
import torch
from schema import SchemaError
from torch import Tensor

from nni_compress.errors import ConfigError
from nni_compress.formats.manifest import VERSION, VERSIONS, Manifest, read_manifest
from nni_compress.formats.quantized import suffixes_of
from nni_compress.support.files import PathLike, atomic_write

FORMAT = "nni_compress.model"


@dataclass(frozen=True)
class ModelFile:
    """A saved model in memory.

    Attributes:
        manifest: It is always of today's version.
        parts: The stored tensors. One that the manifest lists may be stored in several parts.
        version: The version of the file that it was read from.
    """

    manifest: Manifest
    parts: dict[str, Tensor]
    version: int = VERSION

    def write(self, path: PathLike) -> None:
        with atomic_write(path) as temporary:
            temporary.write_bytes(self.to_bytes())

    def to_bytes(self) -> bytes:
        manifest = json.dumps(self.manifest, separators=(",", ":"))
        metadata = {"format": FORMAT, "version": str(VERSION), "manifest": manifest}
        metadata["sha256"] = _digest(manifest, self.parts)
        content = safetensors.torch.save(self.parts, metadata)
        # safetensors writes the metadata in a random order. Sorted, equal models give equal files.
        end = 8 + int.from_bytes(content[:8], "little")
        header = json.dumps(
            json.loads(content[8:end]), sort_keys=True, separators=(",", ":"), ensure_ascii=False
        )
        return b"".join([content[:8], header.encode().ljust(end - 8), memoryview(content)[end:]])

    def parts_of(self, name: str) -> dict[str, Tensor]:
        suffixes = suffixes_of(self.manifest["tensors"][name])
        return {suffix: self.parts[name + suffix] for suffix in suffixes}


def read_model_file(path: PathLike) -> ModelFile:
    """Read a file, and check that it is whole. That takes no more memory than its size."""
    quoted = repr(str(path))
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            version = _version_of(metadata, quoted)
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
        manifest = read_manifest(json.loads(text), version)
    except (ValueError, RecursionError, SchemaError) as error:
        raise ConfigError(
            f"{quoted} is damaged: its manifest is invalid ({error!s:.200})"
        ) from None
    entries = manifest["tensors"].items()
    if {name + suffix for name, e in entries for suffix in suffixes_of(e)} != set(parts):
        raise ConfigError(f"{quoted} is damaged: its tensors aren't those of its manifest")
    return ModelFile(manifest, parts, version)


def _version_of(metadata: Mapping[str, str], quoted: str) -> int:
    if metadata.get("format") != FORMAT:
        raise ConfigError(
            f"{quoted} wasn't written by nni_compress.save; read plain weights with "
            "safetensors.torch.load_model"
        )
    if metadata.get("version", "") not in map(str, VERSIONS):
        raise ConfigError(
            f"{quoted} has format version {metadata.get('version')!s:.20}, and this release reads "
            f"versions up to {VERSION}; if that is newer, upgrade nni_compress"
        )
    return int(metadata["version"])


def _digest(manifest: str, parts: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(manifest.encode())
    for name, tensor in sorted(parts.items()):
        digest.update(f"\n{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        if tensor.numel():
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
