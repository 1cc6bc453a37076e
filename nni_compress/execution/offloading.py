"""Reading the weights of a model that accelerate has offloaded, without importing accelerate.

Such a model holds meta tensors. A hook on each layer fetches the real ones for each call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.execution.tensors import join

_HOOK = "_hf_hook"
# What accelerate sets on the modules that it hooks, and on the model that it dispatches.
_ATTRIBUTES = (_HOOK, "_old_forward", "forward", "hf_device_map", "to", "cuda", "xpu", "npu")


def _offloading_hooks(model: nn.Module) -> Iterator[tuple[str, nn.Module, Any]]:
    for name, module in model.named_modules():
        outer = vars(module).get(_HOOK)
        for hook in getattr(outer, "hooks", [outer]):
            if getattr(hook, "offload", False):
                yield name, module, hook


def is_offloaded(model: nn.Module) -> bool:
    return next(_offloading_hooks(model), None) is not None


def hollow_like(tensor: Tensor, device: torch.device) -> Tensor:
    """Return zeros that take no memory."""
    return torch.zeros((), dtype=tensor.dtype, device=device).expand(tensor.shape)


def is_hollow(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and not any(tensor.stride())


def stores_of(model: nn.Module) -> list[Any]:
    """Return the objects that hold the offloaded weights. Copies of the model can share them."""
    return [hook.weights_map for _, _, hook in _offloading_hooks(model)]


def offloaded_tensors(model: nn.Module) -> dict[str, Callable[[], Tensor]]:
    """Return a function that reads each offloaded tensor, by the tensor's name."""
    readers: dict[str, Callable[[], Tensor]] = {}
    for path, module, hook in _offloading_hooks(model):
        recurse = hook.place_submodules
        for name, tensor in chain(
            module.named_parameters("", recurse), module.named_buffers("", recurse)
        ):
            if tensor.is_meta:
                readers[join(path, name)] = partial(_read, hook.weights_map, name, tensor)
    return readers


def _read(store: Any, name: str, like: Tensor) -> Tensor:
    value: Tensor = store[name].detach().to(like.dtype)
    return value


def unhook(model: nn.Module) -> None:
    """Remove accelerate's hooks. Its own function for that would load all the weights."""
    for module in model.modules():
        for attribute in _ATTRIBUTES if _HOOK in vars(module) else ():
            vars(module).pop(attribute, None)
