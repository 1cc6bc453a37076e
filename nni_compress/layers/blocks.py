"""Finding a model's stacks of repeated blocks, from its structure alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from torch import nn

from nni_compress.execution.tensors import index_tensors, join


def find_stacks(model: nn.Module) -> list[list[str]]:
    """Return the names of the blocks of each stack. One that lies inside a block comes after it.

    A stack is a `ModuleList` or a `Sequential` that has several blocks of one class. A block has
    layers of its own, and shares no parameter with the rest of the model.
    """
    tensors, stacks = index_tensors(model), []

    def is_block(name: str, module: nn.Module) -> bool:
        refs = [tensors[each] for each, _ in module.named_parameters(prefix=name)]
        return (
            next(module.children(), None) is not None
            and any(ref.tensor.ndim > 1 for ref in refs)
            and all(is_inside(place.name, [name]) for ref in refs for place in ref.places)
        )

    for path, container in model.named_modules():
        if isinstance(container, nn.ModuleList | nn.Sequential):
            children = {join(path, key): child for key, child in container.named_children()}
            blocks = [name for name, child in children.items() if is_block(name, child)]
            if max(Counter(type(children[name]) for name in blocks).values(), default=0) > 1:
                stacks.append(blocks)
    return stacks


def is_inside(name: str, modules: Iterable[str]) -> bool:
    """Tell whether a module or a tensor is one of some modules, or lies in one."""
    return any(name == each or name.startswith(f"{each}.") for each in modules)


def outermost_stacks(model: nn.Module) -> list[list[str]]:
    """Return the stacks that lie in no other's blocks."""
    stacks: list[list[str]] = []
    for stack in find_stacks(model):
        if not any(is_inside(stack[0], outer) for outer in stacks):
            stacks.append(stack)
    return stacks


def kind_of_block(block: nn.Module) -> tuple[object, ...]:
    """Return what tells one kind of block from another, such as attention from a convolution.

    That is its modules' types, their flags and the names of their tensors, but no size or index.
    """

    def traits(module: nn.Module) -> tuple[object, ...]:
        flags = {k: v for k, v in vars(module).items() if type(v) in (bool, str) and k[0] != "_"}
        flags.pop("training")
        return type(module), *sorted(flags.items()), *dict(module.named_parameters(recurse=False))

    return tuple((name, traits(module)) for name, module in block.named_modules())
