"""Finding a user's model inside torch's wrappers, and copying it without our hooks."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from nni_compress.errors import ConfigError
from nni_compress.execution.offloading import stores_of
from nni_compress.execution.torch_private import child_slots, remove_hooks

GUARDS = "_pruning_guards"  # the attribute in which a module holds its masks while it is pruned

_Model = TypeVar("_Model", bound=nn.Module)


def unwrap(model: nn.Module, name: str = "model") -> nn.Module:
    """Return the user's own model from inside `torch.compile` and data-parallel wrappers.

    Args:
        name: What an error calls the argument.
    """
    if not isinstance(model, nn.Module):
        message = f"{name} is a {type(model).__name__}, but must be an nn.Module"
        if isinstance(getattr(model, "model", None), nn.Module):
            message += "; pass its .model"
        raise ConfigError(message)
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif (compiled := child_slots(model).get("_orig_mod")) is not None:
            model = compiled
        else:
            return model


class LocalHook:
    """A module hook that does nothing in copies and pickles of the module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        # `None.__init__` takes any arguments and returns None. So it is a function that does
        # nothing, and it unpickles even where this package isn't installed.
        return getattr, (None, "__init__")


def structural_copy(model: _Model) -> _Model:
    """Return a copy whose tensors are new objects over the same memory as the model's.

    Modules and parameters can be replaced in it, but no values may be written.
    """
    views = {
        id(p): nn.Parameter(p.detach(), p.requires_grad and not p.is_inference())
        for p in model.parameters()
    }
    return clean_copy(model, views | {id(buffer): buffer.detach() for buffer in model.buffers()})


def unshare(model: nn.Module, except_in: Sequence[str] = ()) -> None:
    """Give the tensors of a `structural_copy` memory of their own, except in some modules."""
    prefixes = tuple(f"{name}." for name in except_in)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not name.startswith(prefixes):
            tensor.data = tensor.detach().clone()


def clean_copy(model: _Model, replacements: Mapping[int, Any] | None = None) -> _Model:
    """Return a deep copy of the model, without the disabled hooks that a pruner leaves in copies.

    Args:
        replacements: Objects to put in the copy instead of copying others, by the others' `id`.
    """
    # A model may have kept activations from its last run, and `deepcopy` refuses those.
    kept = (v for m in model.modules() for v in vars(m).values() if isinstance(v, Tensor))
    memo = {id(tensor): tensor.detach().clone() for tensor in kept if not tensor.is_leaf}
    memo |= {id(store): store for store in stores_of(model)}
    twin = copy.deepcopy(model, memo | dict(replacements or {}))
    for module in twin.modules():
        vars(module).pop(GUARDS, None)
        if isinstance(module, nn.RNNBase) and not replacements:
            module.flatten_parameters()  # cuDNN wants the weights in one block of memory
        remove_hooks(module, lambda hook: hook == None.__init__)  # type: ignore[misc]
    return twin
