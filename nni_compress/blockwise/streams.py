"""One batch on its way through the blocks of the dense model and of the compressed one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.blockwise.pieces import Call
from nni_compress.blockwise.shell import Arguments, Run, Shell, stack_of
from nni_compress.calibration.lockstep import in_dense_pass
from nni_compress.errors import ConfigError
from nni_compress.execution.batches import first_tensor, map_tensors, private_copy
from nni_compress.execution.padding import named_arguments


@dataclass
class Stream:
    """A batch in one model.

    Attributes:
        outputs: What the latest block of each stack returned for it.
    """

    shell: Shell
    run: Run
    outputs: dict[str, Any] = field(default_factory=dict)

    def arguments(self, block: str) -> Arguments:
        if (arguments := self.shell.arguments(self.run, self.outputs, block)) is None:
            raise ConfigError(
                f"a batch never reaches {block!r}, so the model can't go block by block"
            )
        return arguments

    @torch.no_grad()
    def advance(self, name: str, block: nn.Module) -> None:
        args, kwargs = self.arguments(name)
        self.outputs[stack_of(name)] = block(*args, **kwargs)

    def finish(self) -> Any:
        return self.shell.finish(self.run, self.outputs)


class Sample:
    """A batch in both models. Its methods return the inputs of an `Excerpt`."""

    def __init__(self, batch: Any, run: Run, dense: Shell, changed: Shell) -> None:
        self.batch, self.dense, self.changed = batch, Stream(dense, run), Stream(changed, run)
        given = dict(batch) if isinstance(batch, Mapping) else {}

        def note(model: nn.Module, args: Any, kwargs: Any) -> None:
            given.update(named_arguments(model, args, kwargs))

        with dense.model.register_forward_pre_hook(note, with_kwargs=True):
            self.dense.arguments(dense.blocks[0])
        self._masks = {k: v for k, v in given.items() if k.endswith(("mask", "decoder_input_ids"))}

    def before_blocks(self) -> dict[str, Any]:
        first = self.changed.shell.blocks[0]
        return self._inputs(lambda *_: first_tensor(*self.changed.arguments(first)))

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
            return self.changed.shell.finish(self.changed.run, outputs)

        return self._inputs(call)

    def _inputs(self, call: Call) -> dict[str, Any]:
        return {"call": call, **self._masks}
