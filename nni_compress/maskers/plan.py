"""A plan: the decision about what to cut, made in full before anything is changed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from nni_compress.execution.precision import at_least_float32
from nni_compress.execution.sharding import full_tensor, sharded_like
from nni_compress.execution.tensors import TensorRef
from nni_compress.execution.torch_private import version_of
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.support.tensor_store import TensorStore

Score = Callable[[Wrapper], Tensor]


@dataclass(frozen=True)
class Outcome:
    """How many of a layer's units are cut, and why that differs from what was asked."""

    cut: int
    total: int
    unit: str
    notes: list[str]

    def plus(self, other: Outcome | None) -> Outcome:
        """Add another outcome, for a layer whose channels lie in several groups."""
        if other is None:
            return self
        notes = list(dict.fromkeys(other.notes + self.notes))
        return Outcome(self.cut + other.cut, self.total + other.total, self.unit, notes)


@dataclass
class Plan:
    """New masks and new values for a model's tensors, and what to report about them.

    For a sharded tensor, it holds only this rank's shard.

    Attributes:
        masks: True where a weight is kept. A mask broadcasts to its tensor as that is stored.
        values: The contents of refitted tensors. They spill to disk, so that a large model's
            weights needn't be in memory twice.
    """

    masks: dict[TensorRef, Tensor] = field(default_factory=dict)
    values: MutableMapping[TensorRef, Tensor] = field(default_factory=TensorStore)
    outcomes: dict[Wrapper, Outcome] = field(default_factory=dict)

    def result(self, ref: TensorRef) -> Tensor:
        """Return what a tensor will be once the plan is written."""
        value = self.values.get(ref, ref.tensor.detach())
        return value.masked_fill(~self.masks[ref], 0) if ref in self.masks else value

    def kept(self, ref: TensorRef) -> Tensor:
        """Return the plan's full mask for a tensor, in a shape that broadcasts to it."""
        if ref in self.masks:
            return full_tensor(self.masks[ref])
        return torch.tensor(True, device=ref.tensor.device)

    def cut(self, ref: TensorRef, mask: Tensor) -> None:
        """Add a mask to whatever the plan already cuts from this tensor."""
        mask = sharded_like(mask.to(ref.tensor.device), ref.tensor)
        self.masks[ref] = self.masks[ref] & mask if ref in self.masks else mask

    def include(self, other: Plan) -> None:
        for ref, mask in other.masks.items():
            self.cut(ref, mask)
        for ref, value in other.values.items():
            self.values[ref] = sharded_like(value, ref.tensor)
        for wrapper, outcome in other.outcomes.items():
            self.outcomes[wrapper] = outcome.plus(self.outcomes.get(wrapper))


class Scope(Protocol):
    """A set of tensors that are ranked together, and so are cut at one moment to one sparsity."""

    @property
    def wrappers(self) -> list[Wrapper]: ...

    @property
    def scored(self) -> list[Wrapper]:
        """The wrappers that need statistics before the scope can be planned."""

    def plan(self, sparsity: float) -> Plan | None:
        """Return what to cut, or None if the masker isn't ready."""


def scored(scopes: Iterable[Scope]) -> list[Wrapper]:
    """Return the wrappers that need statistics for any of the scopes, each once."""
    return list(dict.fromkeys(wrapper for scope in scopes for wrapper in scope.scored))


def checked_scores(
    score: Score, wrapper: Wrapper, shape: tuple[int, ...], kept: Tensor | None
) -> Tensor:
    """Call a masker's `score`, and check that it returned a usable tensor and changed nothing."""
    version = version_of(wrapper.ref.tensor)
    with torch.no_grad():
        scores = score(wrapper)
    if version_of(wrapper.ref.tensor) != version:
        raise ValueError(
            f"the masker changed the weights of {wrapper.label!r}; wrapper.weight is the live "
            "tensor, so use no in-place operation on it"
        )
    if not isinstance(scores, Tensor) or scores.shape != shape:
        found = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise ValueError(
            f"the masker's score for {wrapper.label!r} is {found}, but must be a tensor of shape "
            f"{list(shape)}: a WeightMasker scores each element of wrapper.weight, and a "
            "StructuredWeightMasker each filter"
        )
    return without_nan(scores.detach().to(wrapper.ref.tensor.device), wrapper, kept)


def without_nan(scores: Tensor, wrapper: Wrapper, kept: Tensor | None) -> Tensor:
    """Return the scores in float32 or better. Raise for a NaN, unless its weight is cut already."""
    if not scores.is_floating_point():  # Apple's GPUs have no float64
        scores = scores.float() if scores.is_mps else scores.double()
    scores = at_least_float32(scores)
    if scores.sum().isnan():  # a cheap first test, which inf plus -inf also triggers
        invalid = scores.isnan()
        if (invalid if kept is None else invalid & kept.to(scores.device)).any():
            raise ValueError(
                f"the scores of {wrapper.label!r} contain NaN; look for NaN in its weights or in "
                "the data, or lower the learning rate if training diverged"
            )
        scores = scores.masked_fill(invalid, 0)
    return scores
