"""Running a model while its finished blocks only return what they returned before.

Everything around the blocks really runs: embeddings, masks, rotary tables and the head. So a block
gets the very arguments that the model's own code gives it, whatever the architecture. This serves
models on disk, and the search, whose trials begin at the first block that they change.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, islice
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError
from nni_compress.execution.batches import private_copy, tensors_in
from nni_compress.execution.closeness import are_close
from nni_compress.execution.watching import hooked
from nni_compress.layers.blocks import outermost_stacks
from nni_compress.support.patching import patched

Run = Callable[[nn.Module], Any]  # runs a model on one batch
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# The outputs to return, and the block to stop at. Threads in lockstep share one model.
_replay: ContextVar[tuple[Mapping[str, Any], str | None]] = ContextVar("replay")


class _ArrivedError(BaseException):
    """Ends a run at the block whose arguments are wanted. Its `args` are those."""


def stand_in(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Take the place of a block's `forward`."""
    outputs, wanted = _replay.get()
    if name == wanted:
        raise _ArrivedError(args, kwargs)
    return outputs[name if name in outputs else name.rpartition(".")[0]]


@dataclass
class Replay:
    """One batch in one model, whose blocks have a `stand_in`.

    Attributes:
        outputs: By a block's name, its output; or by a stack's name, its latest block's.
    """

    model: nn.Module
    run: Run
    outputs: dict[str, Any] = field(default_factory=dict)

    def finish(self, stop: str | None = None) -> Any:
        """Return the model's outputs. The model gets copies, through which gradients pass."""
        copies = {id(tensor): tensor.clone() for tensor in tensors_in(self.outputs)}
        token = _replay.set((copy.deepcopy(self.outputs, copies), stop))
        try:
            return self.run(self.model)
        finally:
            _replay.reset(token)

    def arguments(self, block: str, *, with_gradients: bool = False) -> Arguments:
        """Return what a block is called with."""
        try:
            with torch.set_grad_enabled(with_gradients):
                self.finish(block)
        except _ArrivedError as arrival:
            return arrival.args
        raise ConfigError(f"a batch never reaches {block!r}, so the model can't go block by block")

    @torch.no_grad()
    def advance(self, name: str, block: nn.Module) -> None:
        """Run the next block. Only its output is kept for its stack."""
        args, kwargs = self.arguments(name)
        self.outputs[name.rpartition(".")[0]] = block(*args, **kwargs)


class Recording:
    """One real run of a model. `run` must return tensors by their names.

    Args:
        keep: Gives what to keep of a block's output.

    Attributes:
        blocks: What was kept, by name and in order, for the stacks whose blocks each ran once.
        starts: How many of those had finished when a module, or its block, was first called.
    """

    def __init__(
        self, model: nn.Module, run: Run, keep: Callable[[Any], Any] = private_copy
    ) -> None:
        self._model, self._run = model, run
        stacks, finished = outermost_stacks(model), list[tuple[str, Any]]()
        modules = {name: model.get_submodule(name) for stack in stacks for name in stack}
        starts: dict[nn.Module, int] = {}

        def on_start(module: nn.Module, *_: Any) -> None:
            starts.setdefault(module, len(finished))

        def on_finish(name: str, args: Any, kwargs: Any, output: Any) -> None:
            finished.append((name, keep(output)))

        with hooked(model.modules(), on_start), hooked(modules, after=on_finish):
            self.outputs: dict[str, Tensor] = run(model)
        counts = Counter(name for name, _ in finished)
        once = {name for stack in stacks if all(counts[n] == 1 for n in stack) for name in stack}
        self.blocks = {name: output for name, output in finished if name in once}
        for name in self.blocks:
            starts.update(dict.fromkeys(modules[name].modules(), starts[modules[name]]))
        before = [0, *accumulate(name in once for name, _ in finished)]
        self.starts = {module: before[start] for module, start in starts.items()}

    def check(self) -> None:
        """Forget the blocks if they can't be left out, as when they share more than they return."""
        with suppress(Exception):  # a later block misses what an earlier one would have stored
            half = len(self.blocks) // 2
            if not half or are_close(self._rerun(half), self.outputs, slack=0.01):
                return
        self.blocks = {}

    def rerun(self, changed: Iterable[nn.Module]) -> dict[str, Tensor]:
        """Return the outputs now that these modules have changed."""
        return self._rerun(min((self.starts.get(module, 0) for module in changed), default=0))

    def _rerun(self, skipped: int) -> dict[str, Tensor]:
        replay = Replay(self._model, self._run, dict(islice(self.blocks.items(), skipped)))
        with ExitStack() as stack:
            for name in replay.outputs:
                block = self._model.get_submodule(name)
                stack.enter_context(patched(block, "forward", partial(stand_in, name)))
            return dict(replay.finish())
