"""The folder in which finished blocks are kept. `docs/formats.md` describes its files."""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError, listing
from nni_compress.execution.batches import tensors_in, to_device
from nni_compress.execution.closeness import difference, tolerance
from nni_compress.formats.load import load_file
from nni_compress.formats.model_file import read_model_file
from nni_compress.formats.save import save
from nni_compress.support.files import PathLike, exclusive, file_digest, read_tensors, write_tensors
from nni_compress.support.hashing import sha256

FORMAT, VERSION = "nni_compress.blocks", 2
_WITNESSES, _WITNESSES_OF_INPUTS = 4096, 64  # values by which outputs and inputs are recognised
_DEPTH = 6  # how far the attributes of a user's rounder or masker are followed
_LIBRARIES = ("nni_compress", "torch", "builtins", "abc", "typing")
_REMEDY = "name another folder, or delete this one"


class Identity(NamedTuple):
    """All that must be the same for a run to be resumed.

    Attributes:
        settings: The arguments, as plain data, classes and objects such as a rounder.
        weights: Each of the dense model's tensors in turn.
        inputs: What the first block receives for each batch, which shows what `forward` does.
        outputs: What the dense model returns for its example, which shows what its code does.
    """

    settings: Mapping[str, Any]
    batches: Any
    weights: Iterable[Tensor]
    inputs: Iterable[Any]
    outputs: Sequence[Tensor]


class BlockFolder:
    """A file for each finished block, and one with all that is needed to go on from the last."""

    def __init__(self, path: PathLike, run: Identity) -> None:
        self._path = Path(path)
        if self._path.is_file():
            raise ConfigError(f"folder is {str(path)!r}, which is a file", path=("folder",))
        settings = {
            k: json.dumps(v, sort_keys=True, default=_name) for k, v in run.settings.items()
        }
        self._settings = settings | {"data": _digest(list(tensors_in(run.batches)))}
        self._details = {k: _hash(_described(v, _DEPTH)) for k, v in run.settings.items()}
        self._details["model"] = _hash([_digest([each]) for each in run.weights])
        received = (tensor for each in run.inputs for tensor in tensors_in(each))
        self._inputs = [_some(each, _WITNESSES_OF_INPUTS) for each in received]
        self._witness = _some(
            torch.cat([t.float().flatten().cpu() for t in run.outputs]), _WITNESSES
        )
        self._tolerance = max(map(tolerance, run.outputs))
        self._blocks: dict[int, str] = {}  # the hash of each block's file

    def lock(self) -> AbstractContextManager[None]:
        try:
            self._path.mkdir(parents=True, exist_ok=True)
        except (NotADirectoryError, PermissionError) as error:
            raise ConfigError(f"can't make {str(self._path)!r}: {error.strerror}") from None
        return exclusive(self._path)

    def read_state(self) -> Any:
        """Return what `write_state` was last given, or None if the run is new."""
        if not (file := self._path / "progress.pt").exists():
            return None
        stored, quoted = read_tensors(file), repr(str(self._path))
        found = (stored.get("format"), stored.get("version")) if isinstance(stored, dict) else None
        if found == (FORMAT, 1):  # it has only the settings' names, the data and the outputs
            stored |= {"details": self._details, "inputs": self._inputs, "blocks": {}}
        elif found != (FORMAT, VERSION):
            raise ConfigError(f"{quoted} is from another program or a newer release; {_REMEDY}")
        if other := self._differences(stored):
            raise ConfigError(f"{quoted} holds a run that differs in {listing(other)}; {_REMEDY}")
        if stored["sha256"] != _digest(list(tensors_in(stored["state"]))):
            raise ConfigError(f"{str(file)!r} is damaged; {_REMEDY}")
        self._blocks = stored["blocks"]
        for index, digest in self._blocks.items():
            if not (block := self._file(index)).is_file() or file_digest(block) != digest:
                raise ConfigError(f"{str(block)!r} is damaged, missing or replaced; {_REMEDY}")
        return stored["state"]

    def _differences(self, stored: Mapping[str, Any]) -> list[str]:
        def is_near(old: Tensor, new: Tensor) -> bool:
            return difference(old, new) <= self._tolerance

        exact = {"settings": self._settings, "details": self._details}
        pairs = [(stored[kind], own) for kind, own in exact.items()]
        if other := [k for old, new in pairs for k in new | old if old.get(k) != new.get(k)]:
            return other
        if not is_near(stored["witness"], self._witness):
            return ["model"]
        inputs = stored["inputs"]
        is_alike = len(inputs) == len(self._inputs) and all(map(is_near, inputs, self._inputs))
        return [] if is_alike else ["forward"]

    def write_state(self, state: Any) -> None:
        state = to_device(state, torch.device("cpu"))
        stored = {"format": FORMAT, "version": VERSION, "settings": self._settings, "state": state}
        stored |= {"details": self._details, "inputs": self._inputs, "witness": self._witness}
        stored |= {"blocks": self._blocks, "sha256": _digest(list(tensors_in(state)))}
        write_tensors(self._path / "progress.pt", stored)

    def write_block(self, index: int, block: nn.Module) -> None:
        save(block, self._file(index))
        self._blocks[index] = file_digest(self._file(index))

    def read_block(self, index: int, empty: nn.Module) -> nn.Module:
        """Fill a block that is on the meta device. Its tensors are read only when they are used."""
        load_file(empty, read_model_file(self._file(index), is_mapped=True), self._file(index))
        return empty

    def _file(self, index: int) -> Path:
        return self._path / f"block-{index:04d}.safetensors"


def _name(value: Any) -> str:
    """Return what stands for a class, or for an object such as a rounder."""
    return str(getattr(value, "__name__", type(value).__name__))


def _described(value: Any, depth: int) -> Any:
    """Return plain data that changes with an object's attributes, and with a user's own code."""
    if isinstance(value, Tensor):
        return _digest([value])
    if value is None or isinstance(value, str | bytes | int | float):
        return repr(value)
    if depth == 0:
        return _name(value)
    if isinstance(value, Mapping):
        parts: Any = sorted(value.items(), key=lambda item: str(item[0]))
    elif isinstance(value, list | tuple):
        return [_described(part, depth) for part in value]
    elif isinstance(value, set | frozenset):
        parts = sorted(value, key=str)
    elif isinstance(value, CodeType):
        parts = [value.co_code, value.co_names, value.co_consts]
    elif inspect.isfunction(value):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = [value.__code__, value.__defaults__, cells]
    elif inspect.isclass(value):  # ours may get better from one release to the next
        own = (c for c in value.__mro__ if c.__module__.partition(".")[0] not in _LIBRARIES)
        parts = [(k, v) for c in own for k, v in vars(c).items() if not k.startswith("__")]
    else:
        parts = [type(value), getattr(value, "__dict__", None)]
    return [_name(value), _described(parts, depth - 1)]


def _hash(described: Any) -> str:
    return sha256([repr(described)])


def _some(tensor: Tensor, count: int) -> Tensor:
    flat = tensor.detach().flatten()
    return flat[:: len(flat) // count + 1].float().cpu().clone()


def _digest(tensors: Sequence[Tensor]) -> str:
    return sha256([str([list(tensor.shape) for tensor in tensors]), *tensors])
