"""Running compiled code eagerly for a while, since hooks added after compiling never fire."""

from __future__ import annotations

import sys
import weakref
from contextlib import ExitStack
from typing import Any

import torch


class _Stance:
    """Keeps the whole process eager for as long as it lives."""

    def __init__(self) -> None:
        stack = ExitStack()
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # The collector may free this inside a compiled function, where no stance can be set.
        weakref.finalize(self, torch.compiler.disable(stack.close)).atexit = False


_current: weakref.WeakValueDictionary[None, _Stance] = weakref.WeakValueDictionary()


def eager_token(*, even_for_later_compiles: bool = False) -> Any:
    """Compiled code runs eagerly until every such token is dropped. Nothing is recompiled then."""
    if not even_for_later_compiles and "torch._dynamo" not in sys.modules:
        return None  # nothing is compiled, and importing the compiler takes seconds
    return _current.get(None) or _current.setdefault(None, _Stance())
