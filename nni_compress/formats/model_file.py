"""The container of a saved model: a safetensors file with a manifest. See `docs/formats.md`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass

import safetensors
import safetensors.torch
from schema import SchemaError
from torch import Tensor

from nni_compress.errors import ConfigError
from nni_compress.formats.manifest import VERSION, VERSIONS, Manifest, read_manifest
from nni_compress.formats.quantized import suffixes_of
from nni_compress.support.files import PathLike, atomic_write
from nni_compress.support.hashing import bytes_of, sha256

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
        """Write one tensor at a time, so that a large model isn't in memory twice."""
        header, names = self._header(_digest(self._manifest_text(), self.parts))
        with atomic_write(path) as temporary, temporary.open("wb") as file:
            file.write(header)
            file.writelines(bytes_of(self.parts[name]) for name in names)

    def size(self) -> int:
        """Return the number of bytes that `write` writes."""
        header, _ = self._header(_digest("", {}))
        return len(header) + sum(part.nbytes for part in self.parts.values())

    def _manifest_text(self) -> str:
        return json.dumps(self.manifest, separators=(",", ":"))

    def _header(self, digest: str) -> tuple[bytes, list[str]]:
        """Return the header, and the order of the tensors, in which each is aligned."""
        empty = safetensors.torch.save({k: part.new_empty(0) for k, part in self.parts.items()})
        entries, end = json.loads(empty[8:]), 0
        names = sorted(self.parts, key=lambda name: (-self.parts[name].itemsize, name))
        for name in names:
            start, end = end, end + self.parts[name].nbytes
            entries[name] |= {"shape": list(self.parts[name].shape), "data_offsets": [start, end]}
        metadata = {"format": FORMAT, "version": str(VERSION), "manifest": self._manifest_text()}
        entries["__metadata__"] = metadata | {"sha256": digest}
        text = json.dumps(entries, sort_keys=True, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text, names

    def parts_of(self, name: str) -> dict[str, Tensor]:
        suffixes = suffixes_of(self.manifest["tensors"][name])
        return {suffix: self.parts[name + suffix] for suffix in suffixes}


def read_model_file(path: PathLike, *, is_mapped: bool = False) -> ModelFile:
    """Read a file, and check that it is whole. That takes no more memory than its size.

    Args:
        is_mapped: Leave the tensors in the file, from where the system reads them when needed.
    """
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
    if metadata.get("sha256") != _digest(text, parts, version):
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
    return ModelFile(manifest, safetensors.torch.load_file(path) if is_mapped else parts, version)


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


def _digest(manifest: str, parts: Mapping[str, Tensor], version: int = VERSION) -> str:
    pieces: list[str | Tensor] = [f"{version}\n" if version > 2 else "", manifest]
    for name, tensor in sorted(parts.items()):
        pieces += [f"\n{name} {tensor.dtype} {list(tensor.shape)}\n", tensor]
    return sha256(pieces)
