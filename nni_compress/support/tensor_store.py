"""A mapping of tensors that moves its oldest to a temporary file when they take too much memory."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from typing import IO, TypeVar

import torch
from torch import Tensor

from nni_compress.support.hashing import bytes_of

MEMORY_LIMIT = 256 << 20  # bytes, for each store

_Key = TypeVar("_Key")


@dataclass(frozen=True)
class _OnDisk:
    offset: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class TensorStore(MutableMapping[_Key, Tensor]):
    """Reading a tensor that was moved gives a new copy, on the device that it came from.

    The file is in the system's temporary folder. It has no name there, so it disappears with the
    store, even if the process is killed. Subclasses of `Tensor`, such as shards, stay in memory.
    """

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit or MEMORY_LIMIT
        self._items: dict[_Key, Tensor | _OnDisk] = {}
        self._movable: dict[_Key, int] = {}  # the sizes of the plain tensors in memory
        self._size = 0  # their sum
        self._file: IO[bytes] | None = None

    def __setitem__(self, key: _Key, tensor: Tensor) -> None:
        self._items[key] = tensor
        self._size -= self._movable.pop(key, 0)
        if type(tensor) is Tensor:
            self._movable[key] = tensor.nbytes
            self._size += tensor.nbytes
        # The newest tensor stays, however large, since it is the next to be used.
        while len(self._movable) > 1 and self._size > self._limit:
            oldest = next(iter(self._movable))
            self._items[oldest] = self._write(self[oldest])
            self._size -= self._movable.pop(oldest)

    def __getitem__(self, key: _Key) -> Tensor:
        item = self._items[key]
        if isinstance(item, Tensor):
            return item
        assert self._file is not None
        tensor = torch.empty(item.shape, dtype=item.dtype, device="cpu")
        self._file.seek(item.offset)
        self._file.readinto(bytes_of(tensor))  # type: ignore[attr-defined]
        return tensor.to(item.device)

    def __delitem__(self, key: _Key) -> None:
        del self._items[key]
        self._size -= self._movable.pop(key, 0)

    def __contains__(self, key: object) -> bool:
        return key in self._items

    def __iter__(self) -> Iterator[_Key]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def _write(self, tensor: Tensor) -> _OnDisk:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115, it lives as long as the store
                weakref.finalize(self, self._file.close)
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(bytes_of(tensor))
            self._file.flush()
        except OSError as error:
            error.filename = tempfile.gettempdir()
            error.strerror = f"{error.strerror}; set TMPDIR to a folder with room for the weights"
            raise
        return _OnDisk(offset, tensor.shape, tensor.dtype, tensor.device)
