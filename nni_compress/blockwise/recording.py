"""Running a changed model only from the first block that the change affects."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from nni_compress.execution.batches import private_copy
from nni_compress.layers.blocks import outermost_stacks
from nni_compress.support.patching import patched
from nni_compress.surgery.check import difference


class Recording:
    """One run of a model, with what each of its blocks returned.

    Attributes:
        outputs: What `run` returned.
    """

    def __init__(self, model: nn.Module, run: Callable[[], list[Tensor]]) -> None:
        self._run = run
        self._finished: list[tuple[nn.Module, Any]] = []
        # For each module, how many blocks had finished when it, or its block, was first called.
        self._starts: dict[nn.Module, int] = {}
        blocks = [model.get_submodule(name) for stack in outermost_stacks(model) for name in stack]
        with ExitStack() as stack:
            for module in model.modules():
                stack.enter_context(module.register_forward_pre_hook(self._on_start))
            for block in blocks:
                stack.enter_context(block.register_forward_hook(self._on_finish))
            self.outputs = run()
        for block in filter(self._starts.__contains__, blocks):
            self._starts.update(dict.fromkeys(block.modules(), self._starts[block]))

    def _on_start(self, module: nn.Module, _: Any) -> None:
        self._starts.setdefault(module, len(self._finished))

    def _on_finish(self, block: nn.Module, _: Any, output: Any) -> None:
        self._finished.append((block, private_copy(output)))

    def check(self) -> None:
        """Forget the blocks if they can't be left out, as when they share more than they return."""
        is_sound = len(dict(self._finished)) == len(self._finished)
        with suppress(Exception):  # a later block misses what an earlier one would have stored
            half = len(self._finished) // 2
            again = self._rerun(half) if is_sound and half else self.outputs
            if is_sound and max(map(difference, again, self.outputs), default=0) <= 1e-5:
                return
        self._finished = []

    def rerun(self, changed: Iterable[nn.Module]) -> list[Tensor]:
        """Return the outputs now that these modules have changed."""
        return self._rerun(min((self._starts.get(module, 0) for module in changed), default=0))

    def _rerun(self, skipped: int) -> list[Tensor]:
        with ExitStack() as stack:
            for block, output in self._finished[:skipped]:
                answer = partial(lambda output, /, *_, **__: private_copy(output), output)
                stack.enter_context(patched(block, "forward", answer))
            return self._run()
