"""A copy of a model whose blocks are hollow, and are read one at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.blockwise.replay import stand_in
from nni_compress.execution.batches import device_of
from nni_compress.execution.models import clean_copy, unshare
from nni_compress.execution.offloading import hollow_like, is_offloaded, offloaded_tensors, unhook
from nni_compress.execution.tensors import TensorRef, index_tensors
from nni_compress.execution.torch_private import without_modes
from nni_compress.layers.blocks import is_inside, outermost_stacks
from nni_compress.layers.pretrained import is_config
from nni_compress.surgery.edits import ReplaceModule, Surgery


class Shell:
    """The user's model without its blocks' weights, which it reads when they are asked for.

    Args:
        blocks: Their names, in the order in which they run.

    Attributes:
        model: The copy. Its tensors outside the blocks are in memory, and may be the user's own.
    """

    def __init__(self, original: nn.Module, blocks: list[str], device: torch.device) -> None:
        self.blocks, self._device = blocks, device
        tensors = index_tensors(original)
        self._readers = {name: ref.tensor.detach for name, ref in tensors.items()}
        self._readers |= offloaded_tensors(original)
        values = {}
        for ref in dict.fromkeys(tensors.values()):
            if is_inside(ref.name, blocks):
                value = hollow_like(ref.tensor, device)
            else:
                value = self._readers[ref.name]().to(device)
            values[id(ref.tensor)] = _like(ref.tensor, value)
        self.model = clean_copy(original, values).eval()
        unhook(self.model)
        if any(ref.tensor.is_meta for ref in tensors.values()):
            _tie_again(self.model)
        for name in blocks:
            vars(self.model.get_submodule(name))["forward"] = partial(stand_in, name)

    def tensors(self) -> Iterator[Tensor]:
        """Read each of the original's tensors, one at a time."""
        return (self._readers[name]() for name in sorted(self._readers))

    def block(self, name: str, *, is_empty: bool = False) -> nn.Module:
        """Return a new copy of a block, with its weights, or else on the meta device."""
        hollow = self.model.get_submodule(name)
        attributes = (value for module in hollow.modules() for value in vars(module).values())
        values: dict[int, Any] = {id(each): each for each in attributes if is_config(each)}
        for key, ref in index_tensors(hollow).items():
            if is_empty:
                value = torch.empty_like(ref.tensor, device="meta")
            else:
                value = self._readers[f"{name}.{key}"]().to(self._device, copy=True)
            values[id(ref.tensor)] = _like(ref.tensor, value)
        block = clean_copy(hollow, values)
        del block.forward
        return block

    def paged(self) -> nn.Module:
        """Return the copy with blocks that hold their weights while they run. That uses it up."""
        for name in self.blocks:
            block = self.model.get_submodule(name)
            refs = index_tensors(block).items()
            readers = {ref.tensor: self._readers[f"{name}.{key}"] for key, ref in refs}
            vars(block)["forward"] = _Paging(block, readers, self._device)
        return self.model

    def filled(self, blocks: Mapping[str, nn.Module]) -> nn.Module:
        """Return the copy on the CPU, with these blocks in it. That uses the shell up."""
        Surgery([ReplaceModule(name, block) for name, block in blocks.items()]).apply(self.model)
        unshare(self.model, except_in=self.blocks)
        return self.model.cpu()


def hollowed(model: nn.Module) -> nn.Module:
    """Return a model in which to look up shapes and ties: itself, or its shell if it is on disk."""
    if not is_offloaded(model):
        return model
    blocks = [name for stack in outermost_stacks(model) for name in stack]
    return Shell(model, blocks, device_of(model)).model


class _Paging:
    """A block's `forward`. Passes in lockstep may be inside it at once, so they are counted."""

    def __init__(
        self, block: nn.Module, readers: Mapping[Tensor, Callable[[], Tensor]], device: torch.device
    ) -> None:
        self._block, self._readers, self._device = block, readers, device
        self._running = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._running += 1
        try:
            if self._running == 1:
                with without_modes():
                    for tensor, read in self._readers.items():
                        tensor.data = read().to(self._device)
            return type(self._block).forward(self._block, *args, **kwargs)
        finally:
            self._running -= 1
            with without_modes():
                for tensor in self._readers if not self._running else ():
                    tensor.data = hollow_like(tensor, self._device)


def _like(old: Tensor, value: Tensor) -> Tensor:
    return nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value


def _tie_again(model: nn.Module) -> None:
    """Offloading unties a table from its head. They are recognised by their equal values."""
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    refs: list[TensorRef] = list(dict.fromkeys(index_tensors(model).values()))
    for table in tables:
        for ref in refs:
            is_real = isinstance(ref.tensor, nn.Parameter) and 0 not in ref.tensor.stride()
            if is_real and ref.tensor is not table and ref.tensor.equal(table) and table.any():
                for place in ref.places:
                    setattr(place.module, place.attribute, table)
