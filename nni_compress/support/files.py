"""Writing files atomically, and reading torch's files without running code."""

from __future__ import annotations

import errno
import json
import os
import pickle
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from filelock import FileLock

from nni_compress.errors import ConfigError
from nni_compress.support.interrupts import uninterrupted

PathLike = str | os.PathLike[str]

_PARTIAL_FILES = f".{'[0-9a-f]' * 12}.partial*"
# `filelock` raises these if another writer has the lock, or if the file system has no locks.
_LOCK_ERRORS = (OSError, NotImplementedError)


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` only if the block succeeds.

    A file that is replaced keeps its mode. Temporary files that killed writers left in the same
    folder are deleted first.
    """
    target = Path(path).resolve()
    if target.is_dir():
        raise ConfigError(f"can't write {str(path)!r}: it is a folder; name a file")
    temporary = target.with_name(f".{uuid.uuid4().hex[:12]}.partial{target.suffix}")
    with ExitStack() as stack:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            for leftover in target.parent.glob(_PARTIAL_FILES):
                with suppress(*_LOCK_ERRORS), _locked(leftover):
                    leftover.unlink()
            with suppress(*_LOCK_ERRORS):
                stack.enter_context(_locked(temporary))
            # The new contents stay private until they get the old file's mode.
            temporary.touch(0o600 if target.exists() else 0o666)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise  # a full disk or quota isn't a mistake in the config
            raise ConfigError(f"can't write {str(path)!r}: {error.strerror}") from error
        try:
            yield temporary
            _replace(temporary, target)
        except OSError as error:
            if error.filename in (None, str(temporary)):
                error.filename = str(path)
            raise
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def publish_folder(path: PathLike, replaces: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a temporary folder, whose files move into `path` only if the block succeeds.

    Other files in `path` stay, except those that match one of the patterns in `replaces`.
    """
    target = Path(path).resolve()
    if target.is_file():
        raise ConfigError(f"can't write into {str(path)!r}: it is a file; name a folder")
    nearest = next(folder for folder in (target, *target.parents) if folder.exists())
    with ExitStack() as stack:
        try:
            temporary = Path(stack.enter_context(TemporaryDirectory(prefix=".", dir=nearest)))
        except OSError as error:
            raise ConfigError(f"can't write into {str(path)!r}: {error.strerror}") from error
        yield temporary
        new = {target / f.relative_to(temporary): f for f in temporary.rglob("*") if f.is_file()}
        stale = {file for pattern in replaces for file in target.glob(pattern)} - new.keys()
        with uninterrupted():
            for destination, file in new.items():
                destination.parent.mkdir(parents=True, exist_ok=True)
                _replace(file, destination)
            for file in stale:
                file.unlink()


@contextmanager
def _locked(temporary: Path) -> Iterator[None]:
    """Lock a temporary file without waiting. The system frees the lock if the process is killed.

    The lock is a file of its own, since a writer may rename another file to `temporary`.
    """
    lock = temporary.with_name(temporary.name.partition(".partial")[0] + ".lock")
    held = FileLock(lock).acquire(blocking=False)
    try:
        with held:
            yield
    finally:
        with suppress(OSError):
            lock.unlink()


def _replace(temporary: Path, target: Path) -> None:
    """Rename `temporary` to `target`, so that its contents and its name survive a power cut."""
    with temporary.open("rb+") as file:
        with suppress(OSError):  # the target may be new, or on a file system without modes
            shutil.copymode(target, temporary)
        os.fsync(file.fileno())
    temporary.replace(target)
    with suppress(OSError):  # Windows and some network file systems can't sync a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_write(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def read_text(path: Path) -> str:
    """Read a user's UTF-8 or UTF-16 text file, and convert every line ending to `\\n`."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"can't read {str(path)!r}: {error.strerror}") from None
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}, line {line}: this isn't UTF-8 text; save it as UTF-8") from None


def read_tensors(path: PathLike, map_location: Any = "cpu") -> Any:
    """Read what `torch.save` wrote, allowing only tensors and plain data."""
    try:
        return torch.load(path, map_location=map_location, weights_only=True)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise ConfigError(f"can't read {str(path)!r}: {error.strerror}") from error
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
        raise ConfigError(
            f"can't read {str(path)!r}: it is damaged, or holds more than tensors and plain data; "
            "save a state_dict with torch.save, not a whole model"
        ) from error
