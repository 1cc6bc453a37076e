"""What a refit needs when the residual stream itself loses channels, or loses experts' outputs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from nni_compress.calibration.lockstep import current_pass, in_dense_pass
from nni_compress.execution.tensors import TensorRef
from nni_compress.execution.watching import hooked
from nni_compress.graph.groups import Group, Role
from nni_compress.layers.norms import as_if_narrow
from nni_compress.maskers.plan import Plan


def writers_of(groups: Sequence[Group], changed: Collection[TensorRef]) -> Iterator[TensorRef]:
    """Yield the weights that add to the same stream as one of these does."""
    for group in groups:
        writers = [member.ref for member in group.members if member.role is Role.PRODUCES]
        if group.is_hidden and not set(changed).isdisjoint(writers):
            yield from writers


def norms_as_if_narrow(
    groups: Sequence[Group], plan: Plan, *, only_in_passes: bool = False
) -> AbstractContextManager[None]:
    """Inside the block, the model has the shrunk one's LayerNorms, except in dense passes."""
    narrowed: dict[nn.Module, tuple[Tensor, int]] = {}
    for span, _ in (each for group in groups for each in group.spans):
        masks = (mask for ref, mask in plan.masks.items() if ref.tensor is span.norm.weight)
        if span.behaviour.is_centred and (keep := next(masks, None)) is not None:
            narrowed[span.norm.module] = keep.flatten(), span.dim

    def narrow(norm: nn.Module, args: Any, kwargs: Any) -> Any:
        if in_dense_pass() or (only_in_passes and current_pass() is None):
            return None
        return (as_if_narrow(args[0], *narrowed[norm]),), kwargs

    return hooked(list(narrowed), narrow)
