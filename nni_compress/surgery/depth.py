"""The parts that a model can do without: whole blocks, and their residual branches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.calibration.lockstep import in_dense_pass
from nni_compress.execution.batches import first_tensor, fresh_example, run_example
from nni_compress.execution.models import structural_copy
from nni_compress.execution.modes import evaluating
from nni_compress.layers.adapter import adapter_for
from nni_compress.layers.blocks import find_stacks, is_inside
from nni_compress.surgery import check, probes
from nni_compress.surgery.edits import DropBranch, DropModule, Edit, Surgery


@dataclass(frozen=True)
class Part:
    """A block, or one of its branches.

    Attributes:
        block: The name of the block, which is `name` itself for a whole one.
        outputs: The length of the tuple that it returns, or 0 for a tensor.
    """

    name: str
    block: str
    outputs: int

    @property
    def is_block(self) -> bool:
        return self.name == self.block

    @property
    def stack(self) -> str:
        return self.block.rpartition(".")[0]


def find_parts(model: nn.Module, example: Any) -> list[Part]:
    """Return the parts that can be dropped, in the model's order.

    A block must run once, and keep the shape of its input. A branch is a child of a block that does
    the same, and returns the output of a linear layer as it is. The last part of each kind is then
    really dropped from a copy, to see that the model's code can bear it.
    """
    stacks = find_stacks(model)
    candidates = {
        name: block
        for block in (block for stack in stacks for block in stack)
        for name in (
            block,
            *(f"{block}.{k}" for k, _ in model.get_submodule(block).named_children()),
        )
    }
    found = _observe(model, example, candidates | {b: b for stack in stacks for b in stack})
    blocks = [part.name for part in found if part.is_block]
    outermost = {name for name in blocks if not is_inside(name.rpartition(".")[0], blocks)}

    def kind(part: Part) -> tuple[str, str]:
        return part.stack, part.name.removeprefix(part.block)

    parts = [part for part in found if part.block in outermost]
    bearable = {k: _can_drop(model, example, p) for k, p in {kind(p): p for p in parts}.items()}
    return [part for part in parts if bearable[kind(part)]]


def _observe(model: nn.Module, example: Any, blocks: dict[str, str]) -> list[Part]:
    """Run the model, and return those of the candidates that behave as a part must."""
    calls: Counter[str] = Counter()
    parts: dict[str, Part] = {}
    latest: list[Any] = [None]  # the output of the last linear layer so far

    def note(name: str, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        calls[name] += 1
        x, y = first_tensor(args, kwargs), _first(output)
        if not isinstance(y, Tensor) or x is None or (x.shape, x.dtype) != (y.shape, y.dtype):
            return
        is_projected = latest[0] is not None and y.flatten().equal(latest[0].flatten())
        if name == blocks[name] or is_projected:
            parts[name] = Part(name, blocks[name], 0 if y is output else len(output))

    with ExitStack() as stack, evaluating(model):
        for name, module in model.named_modules():
            if adapter_for(module).is_matrix:
                keep = module.register_forward_hook(
                    lambda _, __, y: latest.__setitem__(0, _first(y))
                )
                stack.enter_context(keep)
            elif name in blocks and any(p.ndim > 1 for p in module.parameters()):
                hook = partial(note, name)
                stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        run_example(model, fresh_example(model, example))
    return [parts[name] for name, _ in model.named_modules() if name in parts and calls[name] == 1]


def _first(output: Any) -> Any:
    return output[0] if type(output) in (tuple, list) and output else output


def _can_drop(model: nn.Module, example: Any, part: Part) -> bool:
    without = Surgery(drop_edits(model, [part])).apply(structural_copy(model))
    with skipping(model, [part]):
        return check.agrees(without, model, probes.probe_of(example))


def drop_edits(model: nn.Module, parts: Iterable[Part]) -> list[Edit]:
    """Return the edits that remove these parts. They go from the back, so that no name changes."""
    by_name = {part.name: part for part in parts}
    ordered = [by_name[name] for name, _ in model.named_modules() if name in by_name]
    return [
        DropModule(part.name) if part.is_block else DropBranch(part.name, part.outputs)
        for part in reversed(ordered)
    ]


@contextmanager
def skipping(model: nn.Module, parts: Sequence[Part]) -> Iterator[None]:
    """Make the model compute what it would without these parts, except in dense passes.

    So a refit inside the block aims at the whole model's outputs, and makes up for the parts.
    """

    def undo(part: Part, _: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        x = first_tensor(args, kwargs)
        if in_dense_pass() or x is None:
            return None
        # A new tensor, so that the next module is seen as the start of the next shortcut.
        y = x.clone() if part.is_block else torch.zeros_like(x)
        return type(output)([y, *output[1:]]) if part.outputs else y

    with ExitStack() as stack:
        for part in parts:
            module = model.get_submodule(part.name)
            stack.enter_context(module.register_forward_hook(partial(undo, part), with_kwargs=True))
        yield
