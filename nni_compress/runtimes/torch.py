"""Eager torch, with this package's kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from nni_compress.kernels.integer import operators
from nni_compress.number_formats.base import FORMATS, Format
from nni_compress.profiling.timing import latencies_ms
from nni_compress.runtimes.base import Runtime, Timer
from nni_compress.runtimes.pair_limit import pair_limit


class Torch(Runtime):
    name = "torch"
    skips_zeros = True
    constraint = staticmethod(pair_limit)

    def named_formats(self) -> list[type[Format]]:
        """The reference computation takes any."""
        return list(FORMATS.values())

    def gains_from_integers(self, device: torch.device) -> bool:
        return operators.runs_on(device)

    def timing(
        self, dense: nn.Module, dummy_input: Any, seconds: float
    ) -> Callable[[nn.Module], Timer]:
        return lambda model: partial(latencies_ms, [dense, model], dummy_input, seconds)
