"""Writing files atomically, and reading torch's files without running code."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import pickle
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from nni_compress.errors import ConfigError
from nni_compress.support.interrupts import uninterrupted

PathLike = str | os.PathLike[str]

_PARTIAL_FILES = f".{'[0-9a-f]' * 12}.partial*"
# `filelock` raises these if another writer has the lock, or if the file system has no locks.
_LOCK_ERRORS = (OSError, NotImplementedError)
_FOLDER = 0x10  # torch reads nothing from a zip entry with this attribute, and raises no error


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` only if the block succeeds.

    A file that is replaced keeps its mode. Temporary files that killed writers left in the same
    folder are deleted first.
    """
    target = Path(path).resolve()
    if target.is_dir():
        raise ConfigError(f"can't write {str(path)!r}: it is a folder; name a file")
    mode = 0o600 if target.exists() else 0o666  # private, until it gets the old file's mode
    with _scratch(target.parent, target.suffix, mode, f"can't write {str(path)!r}") as temporary:
        try:
            yield temporary
            _replace(temporary, target)
        except OSError as error:
            if error.filename in (None, str(temporary)):
                error.filename = str(path)
            raise


@contextmanager
def staging_folder(path: PathLike) -> Iterator[Path]:
    """Yield an empty temporary folder, from which files can be renamed into the folder `path`."""
    target = Path(path).resolve()
    if target.is_file():
        raise ConfigError(f"can't write into {str(path)!r}: it is a file; name a folder")
    nearest = next(folder for folder in (target, *target.parents) if folder.exists())
    _remove_leftovers(target.parent)  # an earlier writer was there, if `path` was new to it
    with _scratch(nearest, "", 0o600, f"can't write into {str(path)!r}") as temporary:
        temporary.unlink()
        temporary.mkdir(0o700)
        yield temporary


def files_in(folder: Path) -> list[str]:
    """Return the path of each file below a folder, relative to it."""
    return sorted(f.relative_to(folder).as_posix() for f in folder.rglob("*") if f.is_file())


def publish(staged: Path, target: Path, *, remove: Sequence[str], last: Sequence[str]) -> None:
    """Delete some of the files in `target`, and then move those of `staged` there.

    Several files can't be replaced in one step. So the caller names the files without which nothing
    loads: the old ones in `remove`, and the new ones in `last`. A kill then leaves the old whole,
    the new whole, or something that doesn't load.
    """
    with uninterrupted():
        for name in remove:
            (target / name).unlink(missing_ok=True)
        for name in [*(name for name in files_in(staged) if name not in last), *last]:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            _replace(staged / name, target / name)


@contextmanager
def _scratch(folder: Path, suffix: str, mode: int, failure: str) -> Iterator[Path]:
    """Yield a new, empty file. Whatever has its name afterwards is deleted."""
    temporary = folder / f".{uuid.uuid4().hex[:12]}.partial{suffix}"
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _remove_leftovers(folder)
            with suppress(*_LOCK_ERRORS):
                stack.enter_context(_locked(temporary))
            temporary.touch(mode)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise  # a full disk or quota isn't a mistake in the config
            raise ConfigError(f"{failure}: {error.strerror}") from error
        stack.callback(_remove, temporary)
        yield temporary


def _remove_leftovers(folder: Path) -> None:
    for leftover in folder.glob(_PARTIAL_FILES):
        with suppress(*_LOCK_ERRORS), _locked(leftover):
            _remove(leftover)


def _remove(temporary: Path) -> None:
    if temporary.is_dir():
        shutil.rmtree(temporary)
    else:
        temporary.unlink(missing_ok=True)


@contextmanager
def exclusive(folder: Path, *, waits: bool = False) -> Iterator[None]:
    """Lock `folder` against other runs. The system frees the lock if its process dies.

    Args:
        waits: If another run has the lock, wait for it instead of raising a `ConfigError`.
    """
    try:
        lock = FileLock(folder / ".run.lock").acquire(blocking=waits)
    except Timeout:
        raise ConfigError(f"another process is running in {str(folder)!r} now") from None
    with lock:
        yield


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


def file_digest(path: PathLike) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_tensors(path: PathLike, contents: Any) -> None:
    """Do what `torch.save` does, atomically, and with the usual error for a full disk."""
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:  # torch's writer fails again as it closes
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def _check_archive(path: PathLike) -> None:
    """Verify the checksums of the zip that `torch.save` wrote, which torch itself ignores."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                for entry in archive.infolist():
                    if entry.external_attr & _FOLDER and entry.file_size:
                        raise zipfile.BadZipFile(f"{entry.filename!r} is marked as a folder")
                    if entry.CRC:  # torch can be told to write none
                        archive.read(entry)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise ConfigError(
            f"can't read {str(path)!r}: it is damaged ({error}); put back a good copy"
        ) from None


def read_tensors(path: PathLike, map_location: Any = "cpu") -> Any:
    """Read what `torch.save` wrote, allowing only tensors and plain data, and no damage."""
    _check_archive(path)
    try:
        return torch.load(path, map_location=map_location, weights_only=True)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise ConfigError(f"can't read {str(path)!r}: {error.strerror}") from error
    except (
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        OSError,
        LookupError,
        ValueError,
    ) as error:
        raise ConfigError(
            f"can't read {str(path)!r}: it is damaged, or holds more than tensors and plain data; "
            "save a state_dict with torch.save, not a whole model"
        ) from error
