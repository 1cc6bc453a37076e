"""Finding large weights that take part in products, but belong to no layer that we know.

No masker selects such a weight by default, and its products may be missing from the MACs. Reports
name it, so that neither happens in silence.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from nni_compress.execution.batches import fresh_example, run_example, tensors_in
from nni_compress.execution.modes import evaluating
from nni_compress.execution.watching import Intercepting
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
    names, found = WeakIdKeyDictionary(), dict[str, Unhandled]()
    for name, weight in unknown_weights(model).items():
        names[weight] = name

    def follow(func: Any, args: Any, kwargs: Any) -> Any:
        """Follow each weight through slices, casts and the like, up to the product that uses it."""
        floats = [tensor for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()]
        used = [names[tensor] for tensor in floats if tensor in names]
        before = macs() if used else 0
        output, operation = func(*args, **kwargs), getattr(func, "__name__", "")
        is_custom = (getattr(func, "__module__", None) or "").startswith("torch._ops")
        if used and len(floats) > 1 and (is_custom or _PRODUCTS.search(operation)):
            use = Unhandled(operation.partition(".")[0], macs() > before)
            found.update(dict.fromkeys(used, use))
        elif used and len(floats) == 1:
            names.update(dict.fromkeys(tensors_in(output), used[0]))
        return output

    if names:
        with evaluating(model), counting_macs(model) as macs, Intercepting(follow):
            run_example(model, fresh_example(model, dummy_input))
    return found
