"""The small built-in models, which an experiment names as `model.name`.

Each takes the `shape` of one sample, without the batch dimension, and the number of `classes`.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import nn

from nni_compress.errors import ConfigError

__all__ = ["convnet", "lenet5", "lenet300"]


def lenet300(shape: Sequence[int], classes: int) -> nn.Module:
    """Build LeNet-300-100, which has two hidden linear layers of 300 and 100 units."""
    return _sequential(
        flatten=nn.Flatten(),
        fc1=nn.Linear(torch.Size(shape).numel(), 300),
        relu1=nn.ReLU(),
        fc2=nn.Linear(300, 100),
        relu2=nn.ReLU(),
        fc3=nn.Linear(100, classes),
    )


def lenet5(shape: Sequence[int], classes: int) -> nn.Module:
    """Build the LeNet-5 that papers on pruning use, with 20 and 50 filters and 500 hidden units."""
    channels, height, width = _image_shape(shape)
    padding = 2 if min(height, width) < 16 else 0  # unpadded, a small image shrinks to nothing
    rows, columns = (((n + 2 * padding - 4) // 2 + 2 * padding - 4) // 2 for n in (height, width))
    return _sequential(
        conv1=nn.Conv2d(channels, 20, 5, padding=padding),
        pool1=nn.MaxPool2d(2),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(20, 50, 5, padding=padding),
        pool2=nn.MaxPool2d(2),
        relu2=nn.ReLU(),
        flatten=nn.Flatten(),
        fc1=nn.Linear(50 * rows * columns, 500),
        relu3=nn.ReLU(),
        fc2=nn.Linear(500, classes),
    )


def convnet(shape: Sequence[int], classes: int, width: int = 32) -> nn.Module:
    """Build a classifier of three convolutions with BatchNorm, and 1, 2 and 4 x `width` filters."""
    channels, height, _ = _image_shape(shape)
    layers: dict[str, nn.Module] = {}
    for index, filters in enumerate([width, 2 * width, 4 * width], start=1):
        stride = 2 if height > 8 else 1
        layers[f"conv{index}"] = nn.Conv2d(channels, filters, 3, stride, padding=1, bias=False)
        layers[f"bn{index}"] = nn.BatchNorm2d(filters)
        layers[f"relu{index}"] = nn.ReLU()
        channels, height = filters, -(-height // stride)
    pool, classifier = nn.AdaptiveAvgPool2d(1), nn.Linear(channels, classes)
    return _sequential(**layers, pool=pool, flatten=nn.Flatten(), fc=classifier)


def _sequential(**layers: nn.Module) -> nn.Module:
    # Convolutions and pooling train about 1.5 times as fast on the CPU in this layout.
    return nn.Sequential(OrderedDict(layers)).to(memory_format=torch.channels_last)


def _image_shape(shape: Sequence[int]) -> tuple[int, int, int]:
    if len(shape) != 3:
        raise ConfigError(
            f"this model takes images of [channels, height, width], but a sample is {list(shape)}"
        )
    return shape[0], shape[1], shape[2]
