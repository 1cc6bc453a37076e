"""Read image files, from a folder with one subfolder for each class or from a table of paths."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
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


def list_images(path: Path, columns: Mapping[str, str]) -> list[Row]:
    """Return a row with the path and the label of each image in a folder or a table.

    Each file is opened once, to check that it is an image.
    """
    if path.is_dir():
        rows = _list_folder(path)
    else:
        rows = [
            Row(str(path.parent / row.input.replace("\\", "/")), row.label, row.place)
            for row in read_table(path, PATH_HEADERS, columns)
        ]
    for row in rows:
        with _opened(row):
            pass
    return rows


def _is_hidden(path: Path) -> bool:
    """Return whether the path is hidden, or in a metadata folder from macOS or a Synology NAS."""
    return any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in path.parts)


def _list_folder(folder: Path) -> list[Row]:
    layout = "must have a subfolder for each class, with that class's images in it"
    rows = []
    for child in sorted(folder.iterdir()):
        for file in sorted(child.rglob("*")) if child.is_dir() else [child]:
            if file.suffix.lower() in _SUFFIXES and not _is_hidden(file.relative_to(folder)):
                if file == child:
                    raise ConfigError(f"{str(file)!r} is in no class: {folder} {layout}")
                rows.append(Row(str(file), child.name, str(child)))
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
            if image.mode in ("I", "F") and not _is_16_bit(image):
                raise ValueError("its pixels are signed or 32-bit, so their range is unknown")
            yield image
    except (OSError, ValueError, SyntaxError, library.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(
            f"{row.place}: can't read the image {row.input!r} ({reason}); mend it or remove it"
        ) from None


def _is_16_bit(image: Any) -> bool:
    """Return whether the image was stored as 16-bit greyscale.

    Pillow opens a 16-bit PGM file in its 32-bit mode `I`, and older versions do so for PNG too.
    """
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))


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
        library = require("PIL.Image", extra="vision", purpose="reading images")
        operations = require("PIL.ImageOps", extra="vision", purpose="reading images")
        with _opened(self.rows[index]) as stored:
            image = operations.exif_transpose(stored)
            if _is_16_bit(stored):  # scale to 8 bits, since `convert` clips values above 255
                image = library.fromarray((np.asarray(image) / 257).astype(np.uint8))
            image = image.convert("RGB")
        return self.transform(image)
