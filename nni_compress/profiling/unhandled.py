"""Finding large weights that take part in products, but belong to no layer that we know.

No masker selects such a weight by default, and its products may be missing from the MACs. Reports
name it, so that neither happens in silence.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from nni_compress.execution.batches import fresh_example, run_example, tensors_in
from nni_compress.execution.modes import evaluating
from nni_compress.layers.weight import unknown_weights
from nni_compress.profiling.macs import counting_macs

_PRODUCTS = re.compile(r"matmul|mm$|mv$|einsum|linear|conv\w*[123]d|tensordot|inner")


@dataclass(frozen=True)
class Unhandled:
    """The product that a weight takes part in, and whether its MACs are counted."""

    operation: str
    is_counted: bool

    def __str__(self) -> str:
        missing = "" if self.is_counted else ", and its MACs aren't counted"
        return f"it is used by {self.operation} outside any layer type that we know{missing}"


def unhandled_weights(model: nn.Module, dummy_input: Any) -> dict[str, Unhandled]:
    """Run the model if it has such weights, and return those that a product uses, by name."""
    weights = unknown_weights(model)
    if not weights:
        return {}
    with evaluating(model), counting_macs(model) as macs:
        follower = _Follower(weights, macs)
        with follower:
            run_example(model, fresh_example(model, dummy_input))
    return follower.found


class _Follower(TorchFunctionMode):
    """Follows each weight through slices, casts and the like, up to the product that uses it."""

    def __init__(self, weights: dict[str, Tensor], macs: Callable[[], int]) -> None:
        super().__init__()
        self.found: dict[str, Unhandled] = {}
        self._macs, self._names = macs, WeakIdKeyDictionary()
        for name, weight in weights.items():
            self._names[weight] = name

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        floats = [tensor for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()]
        names = [self._names[tensor] for tensor in floats if tensor in self._names]
        before = self._macs() if names else 0
        output = func(*args, **(kwargs or {}))
        operation = getattr(func, "__name__", "")
        is_custom = (getattr(func, "__module__", None) or "").startswith("torch._ops")
        if names and len(floats) > 1 and (is_custom or _PRODUCTS.search(operation)):
            use = Unhandled(operation.partition(".")[0], self._macs() > before)
            self.found.update(dict.fromkeys(names, use))
        elif names and len(floats) == 1:
            for tensor in tensors_in(output):
                self._names[tensor] = names[0]
        return output
