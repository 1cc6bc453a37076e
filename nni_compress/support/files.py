"""Writing files atomically, and reading torch's files without running code."""

from __future__ import annotations

import codecs
import errno
import os
import pickle
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from nni_compress.errors import ConfigError

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` only if the block succeeds."""
    target = Path(path).resolve()
    if target.is_dir():
        raise ConfigError(f"can't write {str(path)!r}: it is a folder; name a file")
    temporary = target.with_name(f".{uuid.uuid4().hex[:12]}.partial{target.suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise  # a full disk or quota isn't a mistake in the config
        raise ConfigError(f"can't write {str(path)!r}: {error.strerror}") from error
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        if error.filename in (None, str(temporary)):
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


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
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in data[:2]:  # UTF-16 without a byte order mark: an ASCII character has a zero byte
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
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
