"""Planning with a masker that makes its own masks, by overriding `calc_mask`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nni_compress.config.schedules import cut_count
from nni_compress.errors import suggest
from nni_compress.execution.sharding import full_tensor
from nni_compress.execution.tensors import TensorRef, join
from nni_compress.maskers.plan import Outcome, Plan
from nni_compress.maskers.selection import count_true
from nni_compress.maskers.wrapper import Wrapper

_KEYS = ("weight_mask", "bias_mask", "values")


@dataclass(eq=False)
class CustomScope:
    """A `Scope` of one tensor, which validates the result of `calc_mask` and makes it a plan."""

    wrapper: Wrapper
    calc_mask: Callable[[float], Any]
    tensors: Mapping[str, TensorRef]

    @property
    def wrappers(self) -> list[Wrapper]:
        return [self.wrapper]

    scored = wrappers

    def plan(self, sparsity: float) -> Plan | None:
        with torch.no_grad():
            answer = self.calc_mask(sparsity)
        if answer is None:
            return None
        if not isinstance(answer, Mapping) or "weight_mask" not in answer:
            raise self._error(f"a {type(answer).__name__}; return {{'weight_mask': mask}} or None")
        for key in answer:
            if key not in _KEYS:
                raise self._error(f"the unknown key {key!r}; {suggest(key, _KEYS)}")

        wrapper, plan = self.wrapper, Plan()
        plan.cut(wrapper.ref, self._mask("weight_mask", answer["weight_mask"], wrapper.ref))
        if answer.get("bias_mask") is not None and wrapper.bias_ref is not None:
            plan.cut(
                wrapper.bias_ref, self._mask("bias_mask", answer["bias_mask"], wrapper.bias_ref)
            )
        for name, value in (answer.get("values") or {}).items():
            ref = self.tensors.get(join(wrapper.name, name), self.tensors.get(name))
            if ref is None:
                raise self._error(f"values for {name!r}, which is no parameter of the layer")
            plan.values[ref] = self._shaped(f"the values for {name!r}", value, ref)
            if not value.to(ref.tensor.dtype).isfinite().all():
                raise self._error(f"values for {name!r} that hold NaN or infinity")

        mask = plan.kept(wrapper.ref) & wrapper.weight_mask
        cut = mask.numel() - count_true(mask)
        notes = [] if cut == cut_count(mask.numel(), sparsity) else ["the masker decides how many"]
        plan.outcomes[wrapper] = Outcome(cut, mask.numel(), "weights", notes)
        return plan

    def _mask(self, key: str, value: Any, ref: TensorRef) -> Tensor:
        mask = self._shaped(key, value, ref)
        if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
            raise self._error(f"a {key} with values other than 0 and 1")
        return mask.to(torch.bool, copy=True)

    def _shaped(self, what: str, value: Any, ref: TensorRef) -> Tensor:
        if not isinstance(value, Tensor) or value.shape != ref.tensor.shape:
            found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise self._error(
                f"{found} as {what}; it must be a tensor shaped as stored, {list(ref.tensor.shape)}"
            )
        return full_tensor(value.detach())

    def _error(self, what: str) -> ValueError:
        return ValueError(f"for {self.wrapper.label!r}, the masker's calc_mask returned {what}")
