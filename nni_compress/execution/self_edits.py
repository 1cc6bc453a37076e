"""Models that edit their own weights when they first run, and note in a flag that they have.

RWKV is one: at its first call in eval mode, it divides some weights by powers of two. Such an edit
must happen exactly once, though we run copies that share the weights but not the flag.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from nni_compress.execution.batches import tensors_in
from nni_compress.execution.models import clean_copy, structural_copy
from nni_compress.execution.modes import evaluating, keeping_random_state
from nni_compress.execution.watching import Intercepting

_Model = TypeVar("_Model", bound=nn.Module)


def is_in_place(name: str) -> bool:
    """Tell whether the torch function of this name changes its first argument."""
    is_method = name[-1:] == "_" and name[-2:] != "__" and name != "requires_grad_"
    return is_method or name in ("__setitem__", "__set__")


def written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors that a call of a torch function changes."""
    if is_in_place(getattr(func, "__name__", "")):
        return list(tensors_in([*args[:1], kwargs.get("tensor")]))
    return list(tensors_in(kwargs.get("out")))


def storage_of(tensor: Tensor) -> int | None:
    """Return a number that is the same for all views of one tensor."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else None


class _EditError(BaseException):
    """Ends a run before it writes to a weight."""


def after_own_edits(model: _Model, run: Callable[[nn.Module], Any]) -> _Model:
    """Return the model itself, or if a run would change its weights, a copy that has had one."""
    twin, weights = structural_copy(model), set(map(storage_of, model.parameters())) - {0, None}

    def stop_at_edit(func: Any, args: Any, kwargs: Any) -> Any:
        if not weights.isdisjoint(map(storage_of, written_by(func, args, kwargs))):
            raise _EditError
        return func(*args, **kwargs)

    try:
        with evaluating(twin), Intercepting(stop_at_edit):
            run(twin)
    except _EditError:
        with keeping_random_state(model.parameters()):
            run(twin := clean_copy(model).eval())
        return twin
    return model


def edit_flags(module: nn.Module) -> dict[str, bool]:
    """Return the flags in which a module notes its edits. They belong with its weights."""
    kind: type = type(module)
    names = _noted_after_edits(kind)
    return {
        name: flag for name, flag in vars(module).items() if name in names and type(flag) is bool
    }


@cache
def _noted_after_edits(kind: type) -> set[str]:
    """Return the attributes that are set by a method which also changes a tensor in place."""
    classes = (each for each in kind.__mro__ if not each.__module__.startswith("torch."))
    methods = (
        inspect.unwrap(method).__code__
        for each in classes
        for name, method in vars(each).items()
        if inspect.isfunction(method) and name != "__init__"
    )
    return {
        step.argval
        for code in methods
        if any(is_in_place(name) and hasattr(Tensor, name) for name in code.co_names)
        for step in dis.get_instructions(code)
        if step.opname == "STORE_ATTR"
    }
