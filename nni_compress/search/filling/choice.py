"""Choosing the formats with which a file has the least estimated divergence for its size."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from nni_compress.blockwise.shell import hollowed
from nni_compress.calibration.data import Calibration
from nni_compress.config.entries import Entry
from nni_compress.errors import ConfigError
from nni_compress.execution.models import structural_copy
from nni_compress.number_formats.base import Format
from nni_compress.quantized.swapping import make_quantized
from nni_compress.quantized.weight import QuantizedWeight
from nni_compress.quantizers.divergence import estimate_divergences
from nni_compress.quantizers.fused import check_fused, fused_sets
from nni_compress.quantizers.targets import FORMAT_KEYS, Target, find_targets
from nni_compress.runtimes import Runtime
from nni_compress.search.budgeting.allocation import Options, allocate
from nni_compress.search.budgeting.costs import CostModel


class Option(NamedTuple):
    format: Format
    bytes: int
    divergence: float


class _Rung(NamedTuple):
    """The options of some fused weights in one format, and their totals."""

    bytes: int
    divergence: float
    options: Sequence[Option]


class FormatChoice:
    """The formats that each weight of one model may take. Those that the user set are fixed.

    Weights that the runtime fuses take one format together.

    Attributes:
        smallest: The size of the file if each weight takes the fewest bytes.
    """

    def __init__(
        self, dense: nn.Module, runtime: Runtime, entries: list[Entry], tokenizer: Any
    ) -> None:
        self._dense, self._formats = dense, dict[Target, list[Format]]()
        dense = hollowed(dense)
        targets = find_targets(dense, entries, runtime.own_formats(), None, runtime)
        check_fused(dense, targets)
        self._sets = fused_sets(targets)
        for fused in self._sets:
            fitting = runtime.choices(math.gcd(*(target.layer.shape[1] for target in fused)))
            is_fixed = any(target.layer.config.keys() & FORMAT_KEYS for target in fused)
            self._formats |= {t: [t.format] if is_fixed else fitting for t in fused}
        self._hollow, self._runtime, self._tokenizer = dense, runtime, tokenizer
        self._least = {t: min(own, key=t.bytes_in) for t, own in self._formats.items()}
        self.smallest = self._size(self._least)

    def _size(self, formats: Mapping[Target, Format]) -> int:
        return self._runtime.file_size(_blank(self._hollow, formats), self._tokenizer)

    def require(self, size: float, dense_size: int, *, may_prune: bool) -> None:
        """Raise a `ConfigError` if no file is as small as `size`."""
        if self.smallest > size:
            other = "" if may_prune else ', or let it prune too, with methods="all"'
            raise ConfigError(
                f"{size / 1e6:,.1f} MB can't be met: the smallest file has "
                f"{math.ceil(self.smallest / 1e5) / 10:,.1f} MB, which is "
                f"bytes={math.ceil(self.smallest / dense_size * 1e4) / 1e4:g}. "
                f"{self._runtime.limit_of_size}. Raise the budget{other}",
                path=("bytes",),
            )

    def _copies(self, target: Target) -> int:
        """Return how often the file stores a weight. Some architectures repeat a tied one."""
        widest = self._formats[target][-1]
        more = target.bytes_in(widest) - target.bytes_in(self._least[target])
        if not (more and target.layer.ref.is_tied):
            return 1
        return round((self._size(self._least | {target: widest}) - self.smallest) / more)

    def within(self, size: float, data: Calibration) -> dict[Target, Option]:
        """Return an option for each weight, such that the file has at most so many bytes."""
        estimates = estimate_divergences(self._dense, self._formats, data)
        copies = {target: self._copies(target) for target in self._formats}
        own = {
            target: [
                Option(format, copies[target] * target.bytes_in(format), sum(divergence))
                for format, divergence in zip(formats, estimates[target], strict=True)
            ]
            for target, formats in self._formats.items()
        }
        ladders = [_ladder([own[target] for target in fused]) for fused in self._sets]
        widest = np.array([ladder[0].bytes for ladder in ladders], float)
        options = [
            Options(
                np.array([1 - rung.bytes / ladder[0].bytes for rung in ladder]),
                np.array([rung.divergence for rung in ladder]),
            )
            for ladder in ladders
        ]
        costs = CostModel(widest / widest.sum(), np.eye(len(widest))[:, None])
        size = min(size, self.smallest + widest.sum())  # there may be no limit
        room = int(size) - self.smallest + sum(ladder[-1].bytes for ladder in ladders)
        while True:  # a file may pad its tensors
            indices = allocate(options, [(costs, (room + 0.5) / widest.sum())])
            chosen = {
                target: option
                for fused, ladder, index in zip(self._sets, ladders, indices, strict=True)
                for target, option in zip(fused, ladder[index].options, strict=True)
            }
            if (excess := self._size({t: each.format for t, each in chosen.items()}) - size) <= 0:
                return chosen
            room = sum(option.bytes for option in chosen.values()) - math.ceil(excess)


def _ladder(fused: Sequence[Sequence[Option]]) -> list[_Rung]:
    """Return, from the largest to the smallest, the formats of some weights that no smaller beats.

    Of a weight that the data doesn't reach nothing is known, so it keeps one of each size.
    """
    rungs = (
        _Rung(sum(each.bytes for each in alike), sum(each.divergence for each in alike), alike)
        for alike in zip(*fused, strict=True)
    )
    kept: list[_Rung] = []
    for rung in sorted(rungs, key=lambda rung: (rung.bytes, rung.divergence)):
        if not kept or (rung.bytes > kept[-1].bytes and rung.divergence <= kept[-1].divergence):
            kept.append(rung)
    return kept[::-1]


def _blank(dense: nn.Module, formats: Mapping[Target, Format]) -> nn.Module:
    """Return a copy whose weights have these formats, and no values."""
    weights = {}
    for target, format in formats.items():
        layer, nothing = target.layer, torch.empty(0)
        weights[layer.tensor_fqn] = QuantizedWeight(
            layer.ref.tensor.shape, layer.layout.outputs, torch.float32, format, target.mode,
            codes=nothing, scales=nothing,
        )  # fmt: skip
    return make_quantized(structural_copy(dense), weights)
