"""The parts that a model can do without: whole blocks, and their residual branches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.calibration.lockstep import in_dense_pass
from nni_compress.execution.batches import arguments, first_tensor, fresh_example, run_example
from nni_compress.execution.closeness import difference, tolerance
from nni_compress.execution.models import structural_copy
from nni_compress.execution.modes import evaluating
from nni_compress.execution.padding import named_arguments
from nni_compress.execution.watching import hooked
from nni_compress.layers.adapter import adapter_for
from nni_compress.layers.blocks import find_stacks, is_inside, kind_of_block
from nni_compress.surgery import check, probes
from nni_compress.surgery.edits import DropBranch, DropModule, Edit, Surgery
from nni_compress.surgery.made_up import generated_scores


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
    the same, and returns the output of a linear layer as it is. The parts of each kind are then
    really dropped from a copy, to see that the model's code can bear it, and still generates.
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

    parts = [part for part in found if part.block in outermost]
    by_kind: dict[object, list[Part]] = {}
    for part in parts:
        kind = kind_of_block(model.get_submodule(part.name))
        by_kind.setdefault((part.stack, part.name.removeprefix(part.block), kind), []).append(part)
    generates = _generates(model, example)
    free = {part for alike in by_kind.values() for part in _free(model, example, alike, generates)}
    return [part for part in parts if part in free]


def _free(model: nn.Module, example: Any, alike: list[Part], generates: bool) -> list[Part]:
    """Return those of one kind of parts that may go. A hybrid's cache needs one attention block."""
    size = len(list(model.get_submodule(alike[0].stack).children()))
    for offered in (alike, alike[:-1], alike[-1:]):
        gone = offered[: size - 1] if alike[0].is_block else offered  # a stack keeps one block
        without = Surgery(drop_edits(model, gone)).apply(structural_copy(model))
        with skipping(model, gone):
            agrees = check.agrees(without, model, probes.probe_of(example))
        if offered and agrees and (not generates or _generates(without, example)):
            return offered
    return []


def _generates(model: nn.Module, example: Any) -> bool:
    """Tell whether `generate` works, and begins to give with its cache what it gives without."""
    inputs = named_arguments(model, *arguments(example))
    if (cached := generated_scores(model, inputs)) is None:
        return False
    plain = generated_scores(model, inputs, use_cache=False)
    # In half precision, rounding may choose another first token, and then all that follows differs.
    is_comparable = plain is not None and plain[0].argmax() == cached[0].argmax()
    allowed = 10 * max(map(tolerance, model.parameters()))
    return plain is None or not is_comparable or difference(cached[1], plain[1]) <= allowed


def _observe(model: nn.Module, example: Any, blocks: dict[str, str]) -> list[Part]:
    """Run the model, and return those of the candidates that behave as a part must."""
    calls: Counter[str] = Counter()
    parts: dict[str, Part] = {}
    latest: list[Any] = [None]  # the output of the last linear layer so far

    def note(name: str, args: Any, kwargs: Any, output: Any) -> None:
        calls[name] += 1
        x, y = first_tensor(args, kwargs), _first(output)
        if not isinstance(y, Tensor) or x is None or (x.shape, x.dtype) != (y.shape, y.dtype):
            return
        is_projected = latest[0] is not None and y.flatten().equal(latest[0].flatten())
        if name == blocks[name] or is_projected:
            parts[name] = Part(name, blocks[name], 0 if y is output else len(output))

    layers = {module for module in model.modules() if adapter_for(module).is_matrix}
    offered = {
        name: module
        for name, module in model.named_modules()
        if name in blocks and module not in layers and any(p.ndim > 1 for p in module.parameters())
    }
    keeping = hooked(layers, after=lambda *call: latest.__setitem__(0, _first(call[-1])))
    with evaluating(model), keeping, hooked(offered, after=note):
        run_example(model, fresh_example(model, example))
    return [parts[name] for name, _ in model.named_modules() if name in parts and calls[name] == 1]


def _first(output: Any) -> Any:
    return output[0] if type(output) in (tuple, list) and output else output


def drop_edits(model: nn.Module, parts: Iterable[Part]) -> list[Edit]:
    """Return the edits that remove these parts. They go from the back, so that no name changes."""
    by_name = {part.name: part for part in parts}
    ordered = [by_name[name] for name, _ in model.named_modules() if name in by_name]
    return [
        DropModule(part.name) if part.is_block else DropBranch(part.name, part.outputs)
        for part in reversed(ordered)
    ]


def skipping(model: nn.Module, parts: Sequence[Part]) -> AbstractContextManager[None]:
    """Make the model compute what it would without these parts, except in dense passes.

    So a refit inside the block aims at the whole model's outputs, and makes up for the parts.
    """

    def undo(part: Part, args: Any, kwargs: Any, output: Any) -> Any:
        x = first_tensor(args, kwargs)
        if in_dense_pass() or x is None:
            return None
        # A new tensor, so that the next module is seen as the start of the next shortcut.
        y = x.clone() if part.is_block else torch.zeros_like(x)
        return type(output)([y, *output[1:]]) if part.outputs else y

    return hooked({part: model.get_submodule(part.name) for part in parts}, after=undo)
