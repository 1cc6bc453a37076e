"""The built-in data sets: the 8x8 digits, MNIST and Fashion-MNIST. They are held in memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nni_compress.experiment.data import mnist
from nni_compress.experiment.data.splits import hold_out
from nni_compress.support.extras import require

DATASETS = ("digits", *mnist.ORIGINS)


@dataclass(frozen=True)
class Images:
    """Labelled images in memory. Calling it with sample indices returns `(images, labels)`.

    Attributes:
        shift: For augmentation, each image is moved at random by up to this many pixels along each
            axis, and padded with zeros.
    """

    images: Tensor
    labels: Tensor
    shift: int = 0

    def __len__(self) -> int:
        return len(self.labels)

    def __call__(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        images, labels = self.images[indices], self.labels[indices]
        if not self.shift:
            return images, labels
        count, _, height, width = images.shape
        windows = F.pad(images, [self.shift] * 4).unfold(2, height, 1).unfold(3, width, 1)
        rows, columns = torch.randint(2 * self.shift + 1, (2, count))
        return windows[torch.arange(count), :, rows, columns], labels


def is_missing(spec: Mapping[str, Any]) -> bool:
    """Return whether the data set would have to be downloaded."""
    is_remote = spec.get("name") in mnist.ORIGINS
    return is_remote and not all(mnist.find(Path(spec["root"]), name) for name in mnist.FILES)


def load(spec: Mapping[str, Any], *, is_blank: bool) -> list[Images]:
    """Return the training and the test images, with values from 0 to 1.

    Args:
        is_blank: Return all-zero images of MNIST's size instead, without reading any file.
    """
    if is_blank:
        return [Images(torch.zeros(1000, 1, 28, 28), torch.zeros(1000, dtype=torch.long))] * 2
    if spec["name"] != "digits":
        splits = mnist.load(Path(spec["root"]), mnist.ORIGINS[spec["name"]])
        return [Images(images / 255, labels) for images, labels in splits]
    digits = require("sklearn.datasets", extra="demo", purpose="the digits data set").load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target, dtype=torch.long)
    return [Images(images[part], labels[part]) for part in hold_out(torch.arange(len(labels)), 0.2)]
