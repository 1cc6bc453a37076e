"""One batch on its way through the blocks of the dense model and of the compressed one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from nni_compress.blockwise.pieces import Call
from nni_compress.blockwise.replay import Replay, Run
from nni_compress.blockwise.shell import Shell
from nni_compress.calibration.lockstep import in_dense_pass
from nni_compress.execution.batches import first_tensor, map_tensors, private_copy
from nni_compress.execution.padding import named_arguments
from nni_compress.execution.watching import hooked


class Sample:
    """A batch in both models. Its methods return the inputs of an `Excerpt`."""

    def __init__(self, batch: Any, run: Run, dense: Shell, changed: Shell) -> None:
        self.batch, self._first = batch, dense.blocks[0]
        self.dense, self.changed = Replay(dense.model, run), Replay(changed.model, run)
        given = dict(batch) if isinstance(batch, Mapping) else {}

        def note(model: nn.Module, args: Any, kwargs: Any) -> None:
            given.update(named_arguments(model, args, kwargs))

        with hooked([dense.model], note):
            self.dense.arguments(self._first)
        self._masks = {k: v for k, v in given.items() if k.endswith(("mask", "decoder_input_ids"))}

    def before_blocks(self) -> dict[str, Any]:
        return self._inputs(lambda *_: first_tensor(*self.changed.arguments(self._first)))

    def at_block(self, name: str, *, is_example: bool = False) -> dict[str, Any]:
        """An example has the block's input as a tensor of its own, which a trace can follow."""
        dense, changed = self.dense.arguments(name), self.changed.arguments(name)

        def call(excerpt: nn.Module, hidden: Tensor | None) -> Any:
            # The arguments may hold a key-value cache, which the block would fill.
            args, kwargs = private_copy(dense if in_dense_pass() else changed)
            if hidden is not None:
                old = first_tensor(args, kwargs)
                args, kwargs = map_tensors(lambda t: hidden if t is old else t, (args, kwargs))
            return excerpt.get_submodule(name)(*args, **kwargs)

        return (
            {"hidden": first_tensor(*changed), "call": call} if is_example else self._inputs(call)
        )

    def after_blocks(self) -> dict[str, Any]:
        def call(*_: Any) -> Any:
            outputs = (self.dense if in_dense_pass() else self.changed).outputs
            return replace(self.changed, outputs=outputs).finish()

        return self._inputs(call)

    def _inputs(self, call: Call) -> dict[str, Any]:
        return {"call": call, **self._masks}
