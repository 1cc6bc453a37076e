"""Watching a model's modules, or the torch functions that it calls, for the length of a block."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.jit import RecursiveScriptModule  # type: ignore[attr-defined]
from torch.overrides import TorchFunctionMode

Hook = Callable[..., Any]


@contextmanager
def hooked(
    modules: Mapping[Any, nn.Module] | Iterable[nn.Module],
    before: Hook | None = None,
    after: Hook | None = None,
    *,
    goes_first: bool = False,
) -> Iterator[None]:
    """Call `before(key, args, kwargs)` and `after(key, args, kwargs, output)` for each module.

    The key is the module's key in the mapping, or else the module. Scripted ones take no hooks.

    Args:
        goes_first: Call `before` ahead of the hooks that the modules have already.
    """
    keyed = modules if isinstance(modules, Mapping) else {module: module for module in modules}
    with ExitStack() as stack:
        for key, module in keyed.items():
            hooks = (
                (module.register_forward_pre_hook, before),
                (module.register_forward_hook, after),
            )
            for register, hook in hooks:
                if hook is not None and not isinstance(module, RecursiveScriptModule):
                    call = partial(lambda hook, key, _, *rest: hook(key, *rest), hook, key)
                    stack.enter_context(
                        register(call, with_kwargs=True, prepend=goes_first and hook is before)
                    )
        yield


class Intercepting(TorchFunctionMode):
    """Inside it, `on_call(func, args, kwargs)` is called in place of each torch function."""

    def __init__(self, on_call: Hook) -> None:
        super().__init__()
        self._on_call = on_call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._on_call(func, args, kwargs or {})
