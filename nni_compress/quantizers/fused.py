"""Layers that a runtime multiplies in one product, and that must therefore be quantised alike."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import nn

from nni_compress.errors import ConfigError, listing
from nni_compress.execution.tensors import index_tensors
from nni_compress.quantizers.targets import Target


def fused_sets(targets: Iterable[Target]) -> list[list[Target]]:
    sets: dict[str, list[Target]] = {}
    for target in targets:
        sets.setdefault(target.runtime.fused_name(target.layer.tensor_fqn), []).append(target)
    return list(sets.values())


def check_fused(model: nn.Module, targets: Sequence[Target]) -> None:
    """Raise if a `config_list` treats the parts of a fused layer differently.

    Both tensors of a layer's experts may have groups of their own, which the export reconciles.
    """
    runtime, by_name = targets[0].runtime, {target.layer.tensor_fqn: target for target in targets}
    schemes: dict[str, dict[str, object]] = {}
    for name, ref in index_tensors(model).items():
        if ref.tensor.ndim > 1:
            scheme = _scheme(by_name[name]) if name in by_name else None
            schemes.setdefault(runtime.fused_name(name), {})[name] = scheme
    for own in schemes.values():
        if len(set(own.values())) > 1:
            raise ConfigError(
                f"{runtime.name} fuses {listing(own)} into one layer; give them the same format, "
                "group_size and quant_types, or exclude them all",
                path=("config_list",),
            )


def _scheme(target: Target) -> object:
    types = target.types and frozenset(target.types)
    return type(target.format) if target.is_stacked else target.format, types
