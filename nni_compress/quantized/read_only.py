"""The dense copy that a packed layer gives out as its `weight`, which refuses to be edited."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nni_compress.execution.batches import map_tensors, tensors_in
from nni_compress.execution.self_edits import storage_of, written_by

EDIT_WOULD_BE_LOST = (
    "this layer's weight is packed, so an edit to it would be lost; pass the new weight to "
    "load_state_dict, or edit the original model and convert that again"
)


class ReadOnlyWeight(Tensor):
    """A tensor whose in-place operations raise, as do those of its views.

    The layer computes from its packed form, so an edit to this copy would be lost in silence.
    """

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented  # a quantised weight is among the arguments, and goes first
        kwargs = kwargs or {}
        if any(isinstance(tensor, cls) for tensor in written_by(func, args, kwargs)):
            raise RuntimeError(EDIT_WOULD_BE_LOST)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if isinstance(result, np.ndarray):
                result.flags.writeable = False
            own = {storage_of(t) for t in tensors_in((args, kwargs)) if isinstance(t, cls)}
            if next(tensors_in(result), None) is None or type(result) not in (Tensor, tuple, list):
                return result
            return map_tensors(lambda t: t.as_subclass(cls) if storage_of(t) in own else t, result)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def read_only(weight: Tensor) -> Tensor:
    """Return the weight as a `ReadOnlyWeight`, except in compiled code, which only reads it."""
    return weight if torch.compiler.is_compiling() else weight.as_subclass(ReadOnlyWeight)
