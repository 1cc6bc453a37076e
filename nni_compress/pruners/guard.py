"""Hooks that keep a tensor's pruned weights, and their gradients, at zero during training."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from nni_compress.execution import steps
from nni_compress.execution.models import GUARDS, LocalHook
from nni_compress.execution.sharding import local_shard, sharded_like
from nni_compress.execution.tensors import TensorRef
from nni_compress.execution.torch_private import parameter_slots

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 1 << 18
_ADAMS = (torch.optim.Adam, torch.optim.AdamW, torch.optim.NAdam, torch.optim.RAdam)


def zero_cut(tensor: Tensor, mask: Tensor) -> None:
    """Set `tensor` to zero, in place, wherever `mask` is False.

    Multiplying the bits as integers is faster than `masked_fill_`, and unlike multiplying the
    floats it leaves neither NaN nor -0.0.
    """
    bits, factors = (
        local_shard(tensor).view(_INTEGERS[tensor.itemsize]),
        local_shard(mask).view(torch.uint8),
    )
    if bits.is_cpu and bits.numel() > _CHUNK and bits.is_contiguous() and factors.is_contiguous():
        # On the CPU torch first converts the whole mask to the wider dtype. Working in chunks
        # keeps that temporary copy in the cache.
        pieces = zip(bits.view(-1).split(_CHUNK), factors.view(-1).split(_CHUNK), strict=True)
        for piece, factor in pieces:
            piece.mul_(factor)
    else:
        bits.mul_(factors)


def _keep_adam_fast(state: dict[str, Any], mask: Tensor) -> None:
    """Every 64 steps, raise Adam's second moments of the cut weights to a tiny positive floor.

    Without gradients they would be zero or subnormal, and the CPU's square root takes up to twenty
    times as long for such values, which can be a third of a step. The floor is far below any `eps`
    in use, and no kept weight is affected.
    """
    moments = state.get("exp_avg_sq")
    if moments is not None and moments.is_cpu and int(state["step"]) % 64 == 1:
        moments = local_shard(moments)
        torch.maximum(moments, (~local_shard(mask)).to(moments.dtype).mul_(1e-26), out=moments)


class _Guards(dict[str, "Guard"]):
    """A module's guards, by parameter name. In a copy or a pickle of the module it becomes None."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(None), ()


class Guard(steps.StepListener):
    """Enforces a mask on one parameter, after backward passes, optimizer steps and loads.

    The guard is stored on the modules that hold the parameter, so it lasts as long as they do, or
    until it is released.

    Attributes:
        owner: The `MaskSet` that will release it.
        mask: True where a weight is kept. None until the first cut.
        enforced: False while cut weights may grow back.
    """

    def __init__(self, ref: TensorRef, owner: Any) -> None:
        self.ref, self.owner = ref, owner
        self.mask: Tensor | None = None
        self.enforced = True
        self.is_active = True
        self._hooks: list[RemovableHandle] = []
        self._hooked: weakref.ref[Tensor] | None = None
        self._erased_on_load: Tensor | None = None
        for place in ref.places:
            guards = vars(place.module).get(GUARDS) or _Guards()
            guards[place.attribute] = self
            vars(place.module)[GUARDS] = guards
            hook = LocalHook(self._after_load)
            self._hooks.append(place.module.register_load_state_dict_post_hook(hook))
        steps.listen(self)

    def current_mask(self) -> Tensor | None:
        """Return the mask, moved to the parameter's current device and sharded in the same way."""
        if self.mask is not None:
            self.mask = sharded_like(self.mask.to(self.ref.tensor.device), self.ref.tensor)
        return self.mask

    def set_mask(self, mask: Tensor | None, *, enforced: bool = True) -> None:
        self.mask, self.enforced, self._erased_on_load = mask, enforced, None
        self._hook_gradient()
        self._zero_gradient(self.ref.tensor)

    def apply(self) -> None:
        """Zero the cut weights now."""
        if (mask := self.current_mask()) is not None:
            zero_cut(self.ref.tensor, mask)
            self._hook_gradient()

    def undo_load(self) -> None:
        """Restore the values that the mask zeroed in weights loaded since the last step.

        A script that resumes may call `compress()`, load its weights, and only then load the
        pruner's state. The masks in force in between were for other weights.
        """
        if self._erased_on_load is not None and (mask := self.current_mask()) is not None:
            weight = local_shard(self.ref.tensor)
            weight.masked_scatter_(~local_shard(mask), self._erased_on_load.to(weight))
            self._erased_on_load = None

    def release(self) -> None:
        """Remove the guard and its hooks from the model. The mask can still be read."""
        self.is_active, self._erased_on_load = False, None
        steps.unlisten(self)
        for hook in self._hooks:
            hook.remove()
        for place in self.ref.places:
            guards = vars(place.module).get(GUARDS) or {}
            guards.pop(place.attribute, None)
            if not guards:
                vars(place.module).pop(GUARDS, None)

    def before_update(self, step: steps.Step) -> None:
        # A parameter that was replaced since the last step, as by sharding, has no hook yet.
        if (parameter := self._stepped(step)) is not None and not self._is_hooked(parameter):
            self._zero_gradient(parameter)

    def after_update(self, step: steps.Step) -> None:
        if (parameter := self._stepped(step)) is not None:
            self._erased_on_load = None
            self.apply()
            if self.mask is not None and isinstance(step.optimizer, _ADAMS):
                _keep_adam_fast(step.optimizer.state.get(parameter, {}), self.mask)

    def _stepped(self, step: steps.Step) -> Tensor | None:
        """Return the parameter if this step updates it and its mask is enforced, or else None."""
        parameter = parameter_slots(self.ref.places[0].module).get(self.ref.places[0].attribute)
        is_held = self.enforced and parameter is not None and step.owns(parameter)
        return parameter if is_held else None

    def _is_hooked(self, parameter: Tensor) -> bool:
        return self._hooked is not None and self._hooked() is parameter

    def _after_load(self, module: nn.Module, incompatible_keys: Any) -> None:
        if self.enforced and (mask := self.current_mask()) is not None:
            erased = local_shard(self.ref.tensor)[~local_shard(mask)]
            self._erased_on_load = erased.cpu() if erased.any() else None
            self.apply()

    def _hook_gradient(self) -> None:
        parameter = self.ref.tensor
        if self.is_active and not self._is_hooked(parameter):
            self._hooked = weakref.ref(parameter)
            # A hook can only be registered on a tensor that requires gradients. A frozen parameter
            # is unfrozen for a moment, so that the hook is in place if it is trained later.
            trainable = parameter.requires_grad
            parameter.requires_grad_(True)
            # The garbage collector can't detect a reference cycle through this hook, so the hook
            # refers to the guard only weakly.
            method = weakref.WeakMethod(self._zero_gradient)
            hook = parameter.register_post_accumulate_grad_hook(
                lambda tensor: zero(tensor) if (zero := method()) else None
            )
            self._hooks.append(hook)
            parameter.requires_grad_(trainable)

    def _zero_gradient(self, parameter: Tensor) -> None:
        gradient, mask = parameter.grad, self.current_mask()
        if gradient is None or mask is None or not self.enforced:
            return
        if gradient.is_sparse:
            parameter.grad = gradient = gradient.coalesce()
            zero_cut(gradient.values(), mask[tuple(gradient.indices())])
        elif gradient.requires_grad:  # from backward(create_graph=True)
            parameter.grad = gradient.masked_fill(~mask, 0)
        else:
            zero_cut(gradient, mask)


def guard_of(ref: TensorRef) -> Guard | None:
    """Return a tensor's active guard, whichever pruner placed it, or None if it has none."""
    found = ((vars(p.module).get(GUARDS) or {}).get(p.attribute) for p in ref.places)
    return next((guard for guard in found if guard is not None), None)


def guards_in(model: nn.Module) -> Iterator[Guard]:
    """Return the active guards of all the model's tensors, each once."""
    found = (g for module in model.modules() for g in (vars(module).get(GUARDS) or {}).values())
    return iter(dict.fromkeys(found))
