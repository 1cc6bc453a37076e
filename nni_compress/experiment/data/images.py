"""Image files, listed by a folder with one subfolder for each class, or by a table."""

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
_SUFFIXES |= {".heic", ".avif"}  # an error, if Pillow can't read them, beats leaving them out
_SPLIT_NAMES = {"train", "test", "val", "valid", "validation"}


def list_images(path: Path, columns: Mapping[str, str]) -> list[Row]:
    """Rows whose inputs are full paths. Each file is opened once, to see that it is an image."""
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
    """Pillow widens 16-bit PGM to its 32-bit mode, and its older versions widen PNG too."""
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))


def plain_transform(size: int) -> Callable[[Any], Tensor]:
    """For a model without preprocessing of its own: a central square, with values from 0 to 1."""
    operations = require("PIL.ImageOps", extra="vision", purpose="reading images")
    return lambda image: (
        torch.tensor(np.array(operations.fit(image, (size, size)))).movedim(2, 0) / 255
    )


@dataclass(frozen=True)
class ImageFiles:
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
            if _is_16_bit(stored):  # which `convert` would clip to white
                image = library.fromarray((np.asarray(image) / 257).astype(np.uint8))
            image = image.convert("RGB")
        return self.transform(image)
