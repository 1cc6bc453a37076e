"""Read image files, from a folder with one subfolder for each class or from a table of paths."""

from __future__ import annotations

import struct
import unicodedata
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nni_compress.errors import ConfigError
from nni_compress.experiment.data.table import PATH_HEADERS, Row, read_table
from nni_compress.support.extras import require

_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
}
# Pillow may be unable to read these, but an error is better than silently skipping the files.
_SUFFIXES |= {".heic", ".avif"}
_SPLIT_NAMES = {"train", "test", "val", "valid", "validation"}
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "lost+found"}  # from macOS, a Synology NAS and Linux
# These are the numbers of TIFF and EXIF tags.
_BITS_PER_SAMPLE, _PHOTOMETRIC, _ORIENTATION, _SAMPLE_FORMAT = 258, 262, 274, 339


def list_images(path: Path, columns: Mapping[str, str]) -> list[Row]:
    """Return a row with the path and the label of each image in a folder or a table."""
    if path.is_dir():
        rows = _list_folder(path)
    else:
        rows = [
            Row(str(locate(path.parent, row.input)), row.label, row.place)
            for row in read_table(path, PATH_HEADERS, columns)
        ]
    return checked(rows)


def checked(rows: list[Row]) -> list[Row]:
    """Decode each file once, so that a damaged one is found before any training."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(_check, (rows[start : start + 64] for start in range(0, len(rows), 64))))
    return rows


def is_image(file: Path) -> bool:
    return file.suffix.lower() in _SUFFIXES


def locate(folder: Path, name: str) -> Path:
    """Return the file that a table names, perhaps with Windows' slashes or macOS's accents."""
    name = name.replace("\\", "/")
    forms = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    with suppress(OSError):  # opening the file gives the reason, and the table's line
        name = next((form for form in forms if (folder / form).exists()), name)
    return folder / name


def _check(rows: Sequence[Row]) -> None:
    for row in rows:
        with _opened(row) as image:
            image.draft(None, (1, 1))  # a JPEG is decoded faster at a smaller size
            image.load()


def entries_of(folder: Path) -> list[Path]:
    """Return what is in the folder, in sorted order, without hidden files and system folders."""
    try:
        paths = sorted(folder.iterdir())
        paths = [p for p in paths if not p.name.startswith(".") and p.name not in _SYSTEM_FOLDERS]
        for path in paths:
            path.stat()  # a broken link may stand for a whole folder of images
    except OSError as error:
        raise ConfigError(
            f"can't read {error.filename!r} ({error.strerror}); mend it or remove it"
        ) from None
    return paths


def files_below(top: Path) -> list[Path]:
    """Return the files in a class's folder and in its subfolders, linked or not, in sorted order.

    Each folder is read once, under its own name if possible. A link back up the tree is skipped,
    since it would bring in the other classes.
    """
    root = top.parent.resolve()
    files, seen, pending = [], set(), deque([top])
    while pending:
        folder = pending.popleft()
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        for path in entries_of(folder):
            if not path.is_dir():
                files.append(path)
            elif not path.is_symlink():
                pending.appendleft(path)
            elif not any(up.is_relative_to(path.resolve()) for up in (real, top.resolve(), root)):
                pending.append(path)
    return sorted(files)


def _list_folder(folder: Path) -> list[Row]:
    layout = "must have a subfolder for each class, with that class's images in it"
    rows = []
    for child in entries_of(folder):
        for file in files_below(child) if child.is_dir() else [child]:
            if is_image(file):
                if file == child:
                    raise ConfigError(f"{str(file)!r} is in no class: {folder} {layout}")
                rows.append(Row(str(file), child.name, str(child), is_folder=True))
    if not rows:
        raise ConfigError(f"there are no images in {folder}; it {layout}")
    if {row.label.lower() for row in rows} <= _SPLIT_NAMES:
        raise ConfigError(
            f"{folder} holds splits, not classes; name each in data.train or data.test"
        )
    return rows


@contextmanager
def _opened(row: Row) -> Iterator[Any]:
    """Open the row's image. If it can't be read, here or in the block, raise a `ConfigError`."""
    library = require("PIL.Image", extra="vision", purpose="reading images")
    try:
        with library.open(row.input) as image:
            is_signed = 2 in getattr(image, "tag_v2", {}).get(_SAMPLE_FORMAT, ())
            if is_signed or (image.mode in ("I", "F") and not _is_16_bit(image)):
                raise ValueError("its pixels are signed or 32-bit, so their range is unknown")
            yield image
    except (OSError, ValueError, SyntaxError, library.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(
            f"{row.place}: can't read the image {row.input!r} ({reason}); mend it or remove it"
        ) from None


def _is_16_bit(image: Any) -> bool:
    """Return whether the image was stored as greyscale of more than 8 bits, and at most 16.

    Pillow opens a 16-bit PGM file in its 32-bit mode `I`, and older versions do so for PNG too.
    """
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))


def _to_8_bits(image: Any) -> Any:
    """Scale deep greyscale to 8 bits, which Pillow would clip. Transparent pixels become white."""
    tags, stored = getattr(image, "tag_v2", {}), np.asarray(image).astype(np.int32)
    white = 2 ** tags.get(_BITS_PER_SAMPLE, (16,))[0] - 1
    pixels = white - stored if tags.get(_PHOTOMETRIC) == 0 else stored  # 0 means "white is zero"
    pixels = np.where(stored == image.info.get("transparency", -1), white, pixels)
    return (pixels * 255 // white).astype(np.uint8)


def _as_displayed(stored: Any) -> Any:
    """Return the image as a viewer shows it: upright, in 8-bit RGB, and on a white background."""
    library = require("PIL.Image", extra="vision", purpose="reading images")
    operations = require("PIL.ImageOps", extra="vision", purpose="reading images")
    stored.load()
    image = library.fromarray(_to_8_bits(stored)) if _is_16_bit(stored) else stored
    if image.mode != "RGB" or "transparency" in image.info:
        white = library.new("RGBA", image.size, "white")
        image = library.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB")
    # Only the orientation is kept, because Pillow fails on other tags that have the wrong type.
    image.info = {}
    with suppress(SyntaxError, ValueError, struct.error):  # damaged EXIF data has no orientation
        image.getexif()[_ORIENTATION] = stored.getexif().get(_ORIENTATION, 1)
    return operations.exif_transpose(image)


def plain_transform(size: int) -> Callable[[Any], Tensor]:
    """Return the transform for a model that has no preprocessing of its own.

    It crops an image to its central square, resizes that to `size`, and returns a `[channels, size,
    size]` tensor with values from 0 to 1.
    """
    operations = require("PIL.ImageOps", extra="vision", purpose="reading images")
    return lambda image: (
        torch.tensor(np.array(operations.fit(image, (size, size)))).movedim(2, 0) / 255
    )


@dataclass(frozen=True)
class ImageFiles:
    """Labelled image files. Calling it with sample indices reads and returns `(images, labels)`."""

    rows: Sequence[Row]
    labels: Tensor
    transform: Callable[[Any], Tensor]

    def __len__(self) -> int:
        return len(self.rows)

    def __call__(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            images = list(pool.map(self._read, indices.tolist()))
        return torch.stack(images), self.labels[indices]

    def _read(self, index: int) -> Tensor:
        with _opened(self.rows[index]) as stored:
            image = _as_displayed(stored)
        return self.transform(image)
