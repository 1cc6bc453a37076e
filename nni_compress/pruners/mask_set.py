"""The masks of one pruner, and how pruners hand tensors over to each other."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor, nn

from nni_compress.execution.models import unwrap
from nni_compress.execution.sharding import reshard
from nni_compress.execution.tensors import TensorRef, index_tensors
from nni_compress.maskers.plan import Plan
from nni_compress.pruners.guard import Guard, guard_of, guards_in


class Updater(Protocol):
    """The callbacks through which a `MaskSet` notifies the object that updates its masks."""

    def forget_lost_layers(self) -> None: ...

    def warn_if_unfinished(self) -> None: ...


class MaskSet:
    """The guards (one for each masked tensor) that a pruner has placed, or has taken over.

    Attributes:
        updater: The object that updates these masks. It is None for fixed masks, as from `hold`.
    """

    def __init__(self) -> None:
        self.updater: Updater | None = None
        self.guards: dict[TensorRef, Guard] = {}
        self._selected: list[Guard] = []
        self._hidden = False

    def mask_of(self, ref: TensorRef) -> Tensor | None:
        """Return the tensor's mask, whether it is from this pruner or from an earlier one."""
        guard = guard_of(ref) or self.guards.get(ref)
        return None if guard is None or self._hidden else guard.current_mask()

    def copies(self, selected: Mapping[TensorRef, str]) -> dict[str, Tensor]:
        """Return copies of the masks of the selected tensors and of all others that were cut.

        `selected` gives the name to use for each selected tensor. One that has no mask yet gets a
        mask that is all True.
        """
        copies = {}
        for ref in dict.fromkeys([*selected, *self.guards]):
            if (mask := self.mask_of(ref)) is not None:
                copies[selected.get(ref, ref.name)] = mask.clone()
            elif ref in selected:
                copies[selected[ref]] = torch.ones_like(ref.tensor, dtype=torch.bool)
        return copies

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Hide the masks from the masker inside the block, so that it ranks all weights anew."""
        self._hidden = True
        try:
            yield
        finally:
            self._hidden = False

    def owns(self, ref: TensorRef) -> bool:
        guard = self.guards.get(ref)
        return guard is not None and guard.is_active and guard.owner is self

    def take_over(self, refs: Iterable[TensorRef]) -> None:
        """Become the owner of the selected tensors. What earlier pruners cut stays cut."""
        self._selected = [self._guard(ref) for ref in refs]
        previous = {guard.owner for guard in self._selected} - {self}
        for guard in self._selected:
            guard.owner = self
        for other in previous:
            other.hand_over_to(self)

    def hand_over_to(self, successor: MaskSet) -> None:
        """Update this set after `successor` has taken over some of its selected tensors.

        Once none of them is left, the successor also gets the guards of the tensors that were cut
        along with them, such as biases and normalisation parameters.
        """
        if self._selected and not any(guard.owner is self for guard in self._selected):
            for ref in list(filter(self.owns, self.guards)):
                guard = self.guards[ref]
                guard.owner = successor
                if guard not in successor.guards.values():
                    successor.guards[ref] = guard
        if self.updater is not None:
            self.updater.forget_lost_layers()

    def clear(self, refs: Iterable[TensorRef]) -> None:
        """Drop these tensors' masks, so that the next ones start from nothing."""
        for ref in filter(self.owns, refs):
            self.guards[ref].set_mask(None)

    def write(self, plan: Plan, unenforced: Container[TensorRef] = ()) -> None:
        """Write a plan's values, and add its masks to the current ones. This empties `plan.masks`.

        Args:
            unenforced: The tensors whose cut weights are zeroed once, and may then grow back.
        """
        for ref, value in plan.values.items():
            ref.tensor.detach().copy_(value)
        while plan.masks:
            ref, mask = plan.masks.popitem()
            guard = self._guard(ref)
            mask = mask.expand(ref.tensor.shape).contiguous()
            if (earlier := guard.current_mask()) is not None:
                mask = mask & earlier
            guard.set_mask(mask, enforced=ref not in unenforced)
            guard.apply()
        for ref in plan.values:
            if (refitted := guard_of(ref)) is not None:
                refitted.apply()
        torch.clear_autocast_cache()

    def restore(self, masks: Mapping[TensorRef, Tensor], unenforced: Container[TensorRef]) -> None:
        """Replace all masks with stored ones."""
        for ref in [*filter(self.owns, self.guards), *masks]:
            guard = self._guard(ref)
            guard.undo_load()
            mask = masks[ref].to(ref.tensor.device, copy=True) if ref in masks else None
            guard.set_mask(mask, enforced=ref not in unenforced)
            if guard.enforced:
                guard.apply()
        torch.clear_autocast_cache()

    def apply(self, *, only_enforced: bool = False) -> None:
        for guard in self.guards.values():
            if guard.enforced or not only_enforced:
                guard.apply()
        torch.clear_autocast_cache()

    def release(self) -> None:
        """Remove the guards that this set owns. The cut weights are left at zero."""
        _release([guard for ref, guard in self.guards.items() if self.owns(ref)])

    def _guard(self, ref: TensorRef) -> Guard:
        self.guards[ref] = guard_of(ref) or Guard(ref, self)
        return self.guards[ref]


def _release(guards: list[Guard]) -> None:
    for guard in guards:
        guard.apply()
        guard.release()
    torch.clear_autocast_cache()


def held_masks(model: nn.Module) -> dict[str, Tensor]:
    """Return the masks that are enforced now, by any pruner, by tensor name."""
    masks = {guard.ref.name: guard.current_mask() for guard in guards_in(model) if guard.enforced}
    return {name: mask for name, mask in masks.items() if mask is not None}


def hold(model: nn.Module, masks: Mapping[str, Tensor]) -> None:
    """Enforce fixed masks on a model, without a pruner, until `finalize` is called."""
    tensors, plan = index_tensors(model), Plan()
    for name, mask in masks.items():
        plan.cut(tensors[name], mask)
    MaskSet().write(plan)


def hold_zeros(model: nn.Module, names: Iterable[str]) -> None:
    """Mask the current zeros of the named tensors. A tensor that is all zeros gets no mask."""
    tensors = index_tensors(model)
    masks = {name: tensors[name].tensor != 0 for name in names}
    hold(model, {name: mask for name, mask in masks.items() if mask.any() and not mask.all()})


def finalize(model: nn.Module) -> nn.Module:
    """Remove all pruning hooks from `model`, leave its cut weights at zero, and return it.

    From then on, training is free to change the zeros.

    Examples:
        >>> model = nn.Linear(8, 4)
        >>> pruner = nc.LevelPruner(model, [{"op_types": ["Linear"], "sparsity": 0.5}])
        >>> int(nc.finalize(pruner.compress()).weight.count_nonzero())
        16
    """
    reshard(inner := unwrap(model))
    guards = list(guards_in(inner))
    updaters = list(filter(None, dict.fromkeys(guard.owner.updater for guard in guards)))
    for updater in updaters:
        updater.warn_if_unfinished()
    _release(guards)
    for updater in updaters:
        updater.forget_lost_layers()
    return model
