"""Running compiled code eagerly for a while.

A hook that is added to a module after `torch.compile` never fires. So while we collect statistics
through hooks, the whole process is switched to eager mode. Nothing is recompiled afterwards.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

_holders: set[object] = set()  # they may overlap in any order, so the last to leave restores
_stance = ExitStack()


def _acquire() -> Callable[[], None]:
    """Switch to eager mode, and return the function that gives up this hold on it."""
    if not _holders:
        _stance.enter_context(torch.compiler.set_stance("force_eager"))
    _holders.add(holder := object())

    def release() -> None:
        _holders.remove(holder)
        if not _holders:
            _stance.close()

    # It may be called from inside a compiled function, where no stance can be set.
    return torch.compiler.disable(release)  # type: ignore[no-any-return]


@contextmanager
def eager_mode() -> Iterator[None]:
    """Run compiled code eagerly inside the block."""
    with ExitStack() as stack:
        # Without this module nothing has been compiled, and importing it takes seconds.
        if "torch._dynamo" in sys.modules:
            stack.callback(_acquire())
        yield


def hold_eager_mode(owner: object) -> Callable[[], object]:
    """Run compiled code eagerly until the returned function is called.

    The mode also ends when `owner` is garbage-collected. A user may drop a model in the middle of
    collecting statistics without telling us, and all their other models would then stay uncompiled.
    """
    release = weakref.finalize(owner, _acquire())
    release.atexit = False
    return release
