"""Filters ranked by a norm of their weights."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from nni_compress.config import values
from nni_compress.execution.precision import at_least_float32
from nni_compress.layers.layout import Axis
from nni_compress.maskers.base import StructuredWeightMasker
from nni_compress.maskers.planner import FilterPlanner
from nni_compress.maskers.registry import register_masker
from nni_compress.maskers.wrapper import Wrapper

_NAMED_NORMS = {"fro": 2.0, "inf": math.inf, "-inf": -math.inf}


def filter_norms(filters: Tensor, order: float) -> Tensor:
    """Return the norm of each slice along the first axis."""
    rows = at_least_float32(filters).flatten(1)
    if order == 1:
        return rows.abs().sum(1)  # vectorised, unlike the general norm
    norms: Tensor = torch.linalg.vector_norm(rows, order, dim=1)
    return norms


@register_masker("l1")
class L1Masker(StructuredWeightMasker):
    """Keeps the filters with the largest L1 norm (Li et al., 2017)."""

    def score(self, wrapper: Wrapper) -> Tensor:
        return filter_norms(wrapper.weight, 1)


@register_masker("l2")
class L2Masker(StructuredWeightMasker):
    """Keeps the filters with the largest Euclidean norm."""

    def score(self, wrapper: Wrapper) -> Tensor:
        return filter_norms(wrapper.weight, 2)


def _norm_order(value: Any) -> float:
    if isinstance(value, str) and value in _NAMED_NORMS:
        return _NAMED_NORMS[value]
    if type(value) in (int, float) and not math.isnan(value):
        return float(value)
    raise values.expected("a number, 'inf', '-inf' or 'fro'")


def _ranked_axis(wrapper: Wrapper) -> Axis:
    return wrapper.layout.inputs if wrapper.config["dim"] else wrapper.layout.outputs


class _AxisPlanner(FilterPlanner):
    def axis(self, wrapper: Wrapper) -> Axis:
        return _ranked_axis(wrapper)


@register_masker("ln")
class LnMasker(StructuredWeightMasker):
    """Keeps the outputs (`dim=0`) or the inputs (`dim=1`) with the largest norm of order `norm`."""

    config_keys: ClassVar = {"norm": values.Value(_norm_order), "dim": values.integer(0, 1)}
    norm = 2.0
    dim = 0
    planner_class = _AxisPlanner

    def score(self, wrapper: Wrapper) -> Tensor:
        channels = _ranked_axis(wrapper).first(wrapper.stored)
        return filter_norms(channels, wrapper.config["norm"])
