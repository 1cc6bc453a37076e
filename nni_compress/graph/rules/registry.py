"""Register and look up rules. An operation without a rule keeps all its channels."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from nni_compress.errors import ConfigError
from nni_compress.graph.call import Call
from nni_compress.layers.adapter import LayerAdapter, adapter_for

Rule = Callable[[Call], None]
_Rule = TypeVar("_Rule", bound=Rule)

_BY_NAME: dict[str, Rule] = {}
_BY_OPERATION: dict[Any, Rule] = {}


def rule(names: str, *, in_place: bool = False) -> Callable[[_Rule], _Rule]:
    """Register a built-in rule for torch's functions and tensor methods of these names.

    Args:
        names: The names, separated by whitespace.
        in_place: Also register the in-place forms, such as `relu_`.
    """

    def register(function: _Rule) -> _Rule:
        for name in names.split():
            _BY_NAME[name] = function
            if in_place:
                _BY_NAME[f"{name}_"] = function
        return function

    return register


def adapter_rule(adapter: type[LayerAdapter]) -> Callable[[_Rule], _Rule]:
    """Register a built-in rule for whole calls of the modules that an adapter describes."""

    def register(function: _Rule) -> _Rule:
        _BY_OPERATION[adapter] = function
        return function

    return register


def register_rule(operation: Any) -> Callable[[_Rule], _Rule]:
    """Register the decorated function as the rule for how channels go through an operation.

    The rule takes one argument, the call, and describes the operation with that object's methods.

    Args:
        operation: A torch function, a custom operator, or an `nn.Module` subclass. What happens
            inside such a module isn't traced, so the rule must describe all of it.

    Examples:
        >>> @nc.register_rule(torch.fft.fft2)
        ... def _(call):
        ...     call.passes(call.args[0], fixed=[-2, -1])
    """
    is_layer = isinstance(operation, type) and issubclass(operation, nn.Module)
    # A plain Python function doesn't dispatch to `__torch_function__`, so a trace never sees it.
    is_plain = inspect.isfunction(operation) and not (
        "handle_torch_function" in operation.__code__.co_names
        or operation.__module__.startswith("torch.")
    )
    if not is_layer and (
        is_plain or isinstance(operation, type | nn.Module) or not callable(operation)
    ):
        raise ConfigError(
            f"a trace can't see calls of {operation!r:.80}; register a torch function, a custom "
            "operator, or the class of the nn.Module that calls it"
        )

    def register(function: _Rule) -> _Rule:
        _BY_OPERATION[_canonical(operation)] = function
        return function

    return register


def _canonical(operation: Any) -> Any:
    """Return the same key for a custom operator, its `custom_op` definition and its overloads."""
    operation = getattr(operation, "_opoverload", operation)
    return getattr(operation, "overloadpacket", operation)


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", str(function))
    return function.__self__.__name__ if name == "__get__" else name  # a property, such as `.T`


def rule_for_function(function: Any) -> Rule | None:
    """Return the rule registered for this very function, or else the built-in one for its name.

    A function from another library could share its name with one of torch's, and do something else.
    So an operator in `torch.ops` is looked up by its full name, such as `torchvision.roi_align`.
    """
    key = _canonical(function)
    if key in _BY_OPERATION:
        return _BY_OPERATION[key]
    home = getattr(function, "__module__", None) or "torch"
    if home.startswith("torch._ops"):
        return _BY_NAME.get(str(key))
    return _BY_NAME.get(name_of(function)) if home.startswith(("torch", "nni_compress")) else None


def rule_for_layer(module: nn.Module) -> Rule | None:
    """Return the rule for the module's class or its nearest base, or else for its adapter."""
    classes = *type(module).__mro__, type(adapter_for(module))
    return next((_BY_OPERATION[cls] for cls in classes if cls in _BY_OPERATION), None)
