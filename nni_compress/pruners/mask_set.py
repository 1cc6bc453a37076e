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


class Holder(Protocol):
    """The pruner behind a `MaskSet`. Its guards keep it alive, so that a schedule goes on."""

    def _forget_lost_layers(self) -> None: ...

    def _warn_if_unfinished(self) -> None: ...


class MaskSet:
    """The guards that one pruner has placed, or has taken over."""

    def __init__(self, holder: Holder) -> None:
        self.holder = holder
        self.guards: dict[TensorRef, Guard] = {}
        self._selected: list[Guard] = []
        self._hidden = False

    def mask_of(self, ref: TensorRef) -> Tensor | None:
        """The tensor's mask, be it from this pruner or from an earlier one."""
        guard = guard_of(ref) or self.guards.get(ref)
        return None if guard is None or self._hidden else guard.current_mask()

    def copies(self, selected: Mapping[TensorRef, str]) -> dict[str, Tensor]:
        """The masks of the selected tensors, under the given names, and of all others touched."""
        copies = {}
        for ref in dict.fromkeys([*selected, *self.guards]):
            if (mask := self.mask_of(ref)) is not None:
                copies[selected.get(ref, ref.name)] = mask.clone()
            elif ref in selected:
                copies[selected[ref]] = torch.ones_like(ref.tensor, dtype=torch.bool)
        return copies

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Let maskers see no masks, and so rank all weights anew."""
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
            # A pruner that has lost all its layers also leaves their biases and norms.
            if other._selected and not any(guard.owner is other for guard in other._selected):
                for ref, guard in other.guards.items():
                    if other.owns(ref):
                        guard.owner = self
                        if guard not in self.guards.values():
                            self.guards[ref] = guard
            other.holder._forget_lost_layers()

    def clear(self, refs: Iterable[TensorRef]) -> None:
        """Drop these tensors' masks, so that the next ones start from nothing."""
        for ref in filter(self.owns, refs):
            self.guards[ref].set_mask(None)

    def write(self, plan: Plan, unenforced: Container[TensorRef] = ()) -> None:
        """Carry out a plan, on top of the present masks."""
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
        """Leave the zeros, and remove the guards."""
        _release([guard for ref, guard in self.guards.items() if self.owns(ref)])

    def _guard(self, ref: TensorRef) -> Guard:
        self.guards[ref] = guard_of(ref) or Guard(ref, self)
        return self.guards[ref]


def _release(guards: list[Guard]) -> None:
    for guard in guards:
        guard.apply()
        guard.release()
    torch.clear_autocast_cache()


class _Settled:
    """The holder of masks that will never be updated."""

    def _forget_lost_layers(self) -> None:
        """It has no schedule to stop."""

    def _warn_if_unfinished(self) -> None:
        """It is always finished."""


def held_masks(model: nn.Module) -> dict[str, Tensor]:
    """The masks that hold now, of any pruner, by name."""
    masks = {guard.ref.name: guard.current_mask() for guard in guards_in(model) if guard.enforced}
    return {name: mask for name, mask in masks.items() if mask is not None}


def hold(model: nn.Module, masks: Mapping[str, Tensor]) -> None:
    """Keep some masks on a model without a pruner, until `finalize`."""
    tensors, plan = index_tensors(model), Plan()
    for name, mask in masks.items():
        plan.cut(tensors[name], mask)
    MaskSet(_Settled()).write(plan)


def hold_zeros(model: nn.Module, names: Iterable[str]) -> None:
    """Keep the zeros that these tensors have now, unless a tensor has nothing else."""
    tensors = index_tensors(model)
    masks = {name: tensors[name].tensor != 0 for name in names}
    hold(model, {name: mask for name, mask in masks.items() if mask.any() and not mask.all()})


def finalize(model: nn.Module) -> nn.Module:
    """End all pruning of `model`, and return it: the zeros stay, and every hook goes.

    From then on, training is free to change the zeros.
    """
    reshard(inner := unwrap(model))
    guards = list(guards_in(inner))
    holders = dict.fromkeys(guard.owner.holder for guard in guards)
    for holder in holders:
        holder._warn_if_unfinished()
    _release(guards)
    for holder in holders:
        holder._forget_lost_layers()
    return model
