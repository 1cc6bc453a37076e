"""The folder in which finished blocks are kept. `docs/formats.md` describes its files."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError, listing
from nni_compress.execution.batches import tensors_in, to_device
from nni_compress.formats.load import load_file
from nni_compress.formats.model_file import read_model_file
from nni_compress.formats.save import save
from nni_compress.support.files import PathLike, atomic_write, read_tensors
from nni_compress.surgery import check

FORMAT, VERSION = "nni_compress.blocks", 1
_WITNESSES = 4096  # values of the dense model's outputs, by which it is recognised
_REMEDY = "name another folder, or delete this one"


class BlockFolder:
    """A file for each finished block, and one with all that is needed to go on from the last.

    Args:
        settings: Plain data that must be the same for a run to be resumed.
        batches: So must these.
        outputs: So must what the dense model returns for its example, up to rounding.
    """

    def __init__(
        self, path: PathLike, settings: Mapping[str, Any], batches: Any, outputs: Sequence[Tensor]
    ) -> None:
        self._path = Path(path)
        if self._path.is_file():
            raise ConfigError(f"folder is {str(path)!r}, which is a file", path=("folder",))
        self._settings = {
            k: json.dumps(v, sort_keys=True, default=_name) for k, v in settings.items()
        }
        self._settings["data"] = _digest(list(tensors_in(batches)))
        flat = torch.cat([each.float().flatten().cpu() for each in outputs])
        self._witness = flat[:: len(flat) // _WITNESSES + 1].clone()
        self._tolerance = max(map(check.tolerance, outputs))

    def read_state(self) -> Any:
        """Return what `write_state` was last given, or None if the run is new."""
        if not (file := self._path / "progress.pt").exists():
            return None
        stored, quoted = read_tensors(file), repr(str(self._path))
        if not isinstance(stored, dict) or (stored.get("format"), stored.get("version")) != (
            FORMAT,
            VERSION,
        ):
            raise ConfigError(f"{quoted} is from another program or a newer release; {_REMEDY}")
        other = [
            key for key, value in self._settings.items() if stored["settings"].get(key) != value
        ]
        if not other and check.difference(stored["witness"], self._witness) > self._tolerance:
            other = ["model"]
        if other:
            raise ConfigError(f"{quoted} holds a run that differs in {listing(other)}; {_REMEDY}")
        if stored["sha256"] != _digest(list(tensors_in(stored["state"]))):
            raise ConfigError(f"{str(file)!r} is damaged; {_REMEDY}")
        return stored["state"]

    def write_state(self, state: Any) -> None:
        state = to_device(state, torch.device("cpu"))
        stored = {"format": FORMAT, "version": VERSION, "settings": self._settings, "state": state}
        stored |= {"witness": self._witness, "sha256": _digest(list(tensors_in(state)))}
        # Through a file of Python's, a full disk raises the usual error.
        with atomic_write(self._path / "progress.pt") as temporary, temporary.open("wb") as file:
            torch.save(stored, file)

    def write_block(self, index: int, block: nn.Module) -> None:
        save(block, self._file(index))

    def read_block(self, index: int, empty: nn.Module) -> nn.Module:
        """Fill a block that is on the meta device. Its tensors are read only when they are used."""
        load_file(empty, read_model_file(self._file(index), is_mapped=True), self._file(index))
        return empty

    def _file(self, index: int) -> Path:
        return self._path / f"block-{index:04d}.safetensors"


def _name(value: Any) -> str:
    """Return what stands for a class, or for an object such as a rounder."""
    return str(getattr(value, "__name__", type(value).__name__))


def _digest(tensors: Sequence[Tensor]) -> str:
    digest = hashlib.sha256(str([list(tensor.shape) for tensor in tensors]).encode())
    for tensor in tensors:
        digest.update(
            tensor.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy().data
        )
    return digest.hexdigest()
