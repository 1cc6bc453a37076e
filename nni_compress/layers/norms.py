"""The adapter for norms whose statistics span all channels, such as LayerNorm and RMSNorm.

Every library writes its own, so they are recognised by their names, and are then tried out.
"""

from __future__ import annotations

import inspect
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.execution.torch_private import parameter_slots
from nni_compress.layers.adapter import LayerAdapter, type_names
from nni_compress.support.patching import patched

_SPANS = re.compile(r"(RMSNorm|RmsNorm|LayerNorm)(1P|[12]d)?(Fp32)?$")
_IS_RESPONSE_NORM = re.compile(r"(GlobalResponseNorm|GRN)$")
EPSILONS = ("eps", "variance_epsilon", "epsilon")


@dataclass(frozen=True)
class Behaviour:
    """What decides how a norm can lose channels.

    Attributes:
        is_centred: Whether it subtracts the mean. Channels of zeros then count towards that.
        offset: What it adds to its weight. That is 1 in Gemma.
    """

    is_centred: bool
    offset: float


class SpanningNormAdapter(LayerAdapter):
    """Channels of zeros add nothing to its sums, but it divides those by the number of channels."""

    def fits(self) -> bool:
        module = self.module
        kind: Any = type(module)
        if not _has_fitting_class(kind) or next(module.children(), None) is not None:
            return False
        tensors = dict(module.named_parameters()) | dict(module.named_buffers())
        are_vectors = all(t.ndim and t.numel() == max(t.shape) for t in tensors.values())
        shape = getattr(module, "normalized_shape", None)
        is_flat = not isinstance(shape, tuple | list) or len(shape) == 1
        return tensors.keys() <= {"weight", "bias"} and are_vectors and is_flat

    @property
    def weight(self) -> Tensor | None:
        return parameter_slots(self.module).get("weight")

    @property
    def is_response_norm(self) -> bool:
        """Whether it is ConvNeXt V2's, which spans a block's neurons and not the hidden width."""
        return any(map(_IS_RESPONSE_NORM.search, type_names(self.module)))

    @property
    def title(self) -> str:
        """What messages call it."""
        if self.is_response_norm:
            return "response norm"
        return "RMSNorm" if "rms" in "".join(type_names(self.module)).lower() else "LayerNorm"

    def channel_dim(self, x: Tensor, labelled: list[int]) -> int:
        """Return the dimension that it spans. If sizes can't tell, that is one with labels."""
        last = x.ndim - 1
        if type(self.module).forward in (nn.LayerNorm.forward, nn.RMSNorm.forward):
            return last
        size = x.shape[last] if self.weight is None else self.weight.numel()
        possible = [dim for dim in (last, min(1, last)) if x.shape[dim] == size]
        return next((dim for dim in possible if dim in labelled), (*possible, last)[0])

    def behaviour(self, like: Tensor) -> Behaviour:
        """Try it on made-up values, in the shape of an input."""
        if self.is_response_norm:
            return Behaviour(is_centred=False, offset=0)

        def answers(x: Tensor, weight: float) -> bool:
            fills, own = {"weight": weight, "bias": 0}, parameter_slots(self.module)
            filled = {k: v if v is None else torch.full_like(v, fills[k]) for k, v in own.items()}
            with patched(self.module, "_parameters", filled):
                return bool(self.module.forward(x).abs().mean() > 0.1)

        uneven = torch.arange(like.numel(), device=like.device).sin().to(like).view(like.shape)
        return Behaviour(not answers(torch.ones_like(like), 1), float(answers(uneven, 0)))

    def rescaled(self, weight: Tensor, kept: float, behaviour: Behaviour) -> Tensor:
        """Return the weight that gives the same outputs when only this share of channels stays."""
        gain = 1 / kept if self.is_response_norm else kept**-0.5
        return ((weight.double() + behaviour.offset) * gain - behaviour.offset).to(weight.dtype)

    def epsilons(self) -> dict[str, float]:
        """Return what it adds to the mean that it divides by, under that attribute's name."""
        found = {name: vars(self.module).get(name) for name in EPSILONS}
        return {name: value for name, value in found.items() if type(value) is float}


def as_if_narrow(x: Tensor, keep: Tensor, dim: int) -> Tensor:
    """Return the input for which a centred norm gives what it will once it has only some channels.

    The other channels get the mean of those, and the variance that this takes away is restored.
    """
    keep = keep.to(x.device).view(-1, *[1] * (-1 - dim))
    mean = (x * keep).sum(dim, keepdim=True) / keep.sum()
    return torch.where(keep, x, mean) * keep.to(x).mean().rsqrt()


@cache
def _has_fitting_class(kind: type[nn.Module]) -> bool:
    names = [each.__name__ for each in kind.__mro__]
    is_named = any(_SPANS.search(name) or _IS_RESPONSE_NORM.search(name) for name in names)
    return is_named and len(inspect.signature(kind.forward).parameters) == 2
