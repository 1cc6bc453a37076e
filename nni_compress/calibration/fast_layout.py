"""Running large images with their channels last, which takes about half the time on a CPU."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from nni_compress.execution.batches import map_tensors, tensors_in
from nni_compress.execution.closeness import are_close
from nni_compress.execution.outputs import predictions

_LARGE = 1 << 19  # elements in a batch of images; for fewer, the check costs more than it saves


@torch.no_grad()
def in_fast_layout(batches: list[Any], run: Callable[[Any], Any]) -> list[Any]:
    """Return the batches with their images' channels last, if the first then gives the same output.

    Convolutions keep that layout, and pooling and gathering patches are much faster in it. But code
    such as `x.view(-1, 800)` fails on it, and then the batches stay as they are.
    """
    if not any(map(_is_worth_changing, tensors_in(batches[0]))):
        return batches
    with suppress(Exception):
        if are_close(predictions(run(_changed(batches[0]))), predictions(run(batches[0]))):
            return _changed(batches)  # type: ignore[no-any-return]
    return batches


def _is_worth_changing(x: Tensor) -> bool:
    is_image = x.ndim == 4 and x.is_floating_point() and x.is_cpu and x.numel() >= _LARGE
    return is_image and not x.is_contiguous(memory_format=torch.channels_last)


def _changed(batch: Any) -> Any:
    def change(x: Tensor) -> Tensor:
        return x.contiguous(memory_format=torch.channels_last) if _is_worth_changing(x) else x

    return map_tensors(change, batch)
