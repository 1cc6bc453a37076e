"""Notifying listeners of optimizer steps.

We use torch's global optimizer hooks, so no optimizer is changed. Listeners are held by weak
references, and the hooks are installed only while there is a listener.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from typing import Any

from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from nni_compress.execution.torch_private import never_compiled


class Step:
    """One call of `optimizer.step`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    @functools.cached_property
    def parameter_ids(self) -> set[int]:
        return parameter_ids(self.optimizer)

    def owns(self, parameter: Tensor) -> bool:
        return id(parameter) in self.parameter_ids

    @property
    def gradient_scale(self) -> Tensor | float:
        """The factor still in the gradients, if `GradScaler` left it to a fused optimizer."""
        scale = getattr(self.optimizer, "grad_scale", None)
        return 1.0 if scale is None else scale

    @functools.cached_property
    def overflowed(self) -> bool:
        """Whether `GradScaler` told a fused optimizer to skip this step.

        After an overflow, an optimizer that isn't fused isn't called at all.
        """
        return bool(getattr(self.optimizer, "found_inf", False))


class StepListener:
    """An object that is told of each outermost optimizer step, from `listen` until `unlisten`."""

    def before_update(self, step: Step) -> None:
        """Called when the gradients are complete and the weights are still unchanged."""

    def after_update(self, step: Step) -> None:
        """Called when the weights have been updated."""


def parameter_ids(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


_listeners: weakref.WeakKeyDictionary[StepListener, None] = weakref.WeakKeyDictionary()
_hooks: list[RemovableHandle] = []
_STEP_CODE = Optimizer.profile_hook_step(lambda: None).__code__


def listen(listener: StepListener) -> None:
    _listeners[listener] = None
    if not _hooks:
        _hooks.append(register_optimizer_step_pre_hook(never_compiled(_before_step)))
        _hooks.append(register_optimizer_step_post_hook(never_compiled(_after_step)))


def unlisten(listener: StepListener) -> None:
    _listeners.pop(listener, None)
    if not _listeners and _steps_under_way() == 0:  # a step is iterating over the hooks
        while _hooks:
            _hooks.pop().remove()


def _steps_under_way() -> int:
    """Count the `optimizer.step` calls that enclose this call.

    An optimizer that wraps another, such as Lookahead, fires the hooks at both levels, and only the
    outer step may count. We read the depth from the call stack because torch has no hook for a step
    that raises: a counter kept by the two hooks would stay too high after an exception.
    """
    frame, depth = inspect.currentframe(), 0
    while frame is not None:
        depth += frame.f_code is _STEP_CODE
        frame = frame.f_back
    return depth


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if not _listeners or _steps_under_way() > 1:
        return None

    def announce() -> None:
        step = Step(optimizer)
        for listener in list(_listeners):
            listener.before_update(step)

    is_positional = len(args) > 1  # the first is the optimizer
    closure = args[1] if is_positional else kwargs.get("closure")
    if not callable(closure):
        announce()
        return None

    # The closure runs backward, so the gradients come only after its first call.
    announce_once = functools.cache(announce)

    def announcing_closure(*closure_args: Any, **closure_kwargs: Any) -> Any:
        loss = closure(*closure_args, **closure_kwargs)
        announce_once()
        return loss

    if is_positional:
        return (args[0], announcing_closure, *args[2:]), kwargs
    return args, kwargs | {"closure": announcing_closure}


def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if _listeners and _steps_under_way() <= 1:
        step = Step(optimizer)
        for listener in list(_listeners):
            listener.after_update(step)
