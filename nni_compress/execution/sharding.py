"""Working with tensors that FSDP2 has sharded. These functions leave other tensors as they are.

Torch's modules for sharding are slow to import, so we look for them in `sys.modules`: if nobody has
imported them, nothing is sharded.
"""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor, nn

from nni_compress.errors import ConfigError


def is_sharded(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def full_tensor(tensor: Tensor) -> Tensor:
    """Gather all of a tensor's values. If it is sharded, every rank must make this call."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's part of a tensor. It is detached, and shares the tensor's memory."""
    tensor = tensor.detach()
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def sharded_like(value: Tensor, parameter: Any) -> Tensor:
    """Shard `value` as `parameter` is sharded. Every rank must have the same, full `value`."""
    if is_sharded(value) or not is_sharded(parameter):
        return value
    from torch.distributed.tensor import distribute_tensor

    full, mesh = value.expand(parameter.shape), parameter.device_mesh
    shard = distribute_tensor(full, mesh, parameter.placements, src_data_rank=None)
    return shard.to(parameter.device, copy=True)  # a view would keep the full tensor alive


def fsdp_modules(model: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [m for m in model.modules() if isinstance(m, fsdp.FSDPModule)] if fsdp else []


def reshard(model: nn.Module) -> None:
    """Put the shards back in the modules, where a forward pass may have left gathered copies."""
    for module in fsdp_modules(model):
        module.reshard()


def refuse_sharded(model: nn.Module, reason: str) -> None:
    if fsdp_modules(model):
        raise ConfigError(f"the model is sharded by FSDP2, but {reason}")
