"""The calibration data, in the one form in which it travels from an entry point to a solver."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError, inside
from nni_compress.execution.batches import (
    Forward,
    Loss,
    call_model,
    check_dummy_input,
    inputs_of,
    private_copy,
    tensors_in,
    to_device,
)
from nni_compress.execution.ranks import ALONE, Ranks

# Where we stop reading batches from a source that doesn't say how long it is.
_MAX_BATCHES, _MAX_GIB = 10_000, 8
_Batch = TypeVar("_Batch")
VALIDATION = "the validation data"  # the source of a `Split` that has it


@dataclass(frozen=True)
class Calibration:
    """A user's batches, together with what is needed to run them.

    Attributes:
        forward: The user's `forward(model, batch)`. Without it the model is called on the batch's
            inputs.
        loss: The user's `loss(outputs, batch)`. Without it `outputs.loss` is used.
        dummy_input: An example that shows which part of a batch is the inputs.
        ranks: The processes that all have these batches, and divide the work on them.
    """

    batches: Iterable[Any]
    forward: Forward | None = None
    loss: Loss | None = None
    dummy_input: Any = None
    ranks: Ranks = ALONE

    def __post_init__(self) -> None:
        batches = self.batches
        if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
            raise ConfigError(
                f"calibration is a {type(batches).__name__}, but must be an iterable of batches, "
                "such as a DataLoader; put a single batch in a list"
            )
        if self.dummy_input is not None:
            check_dummy_input(self.dummy_input)

    def with_batches(self, batches: Iterable[Any]) -> Calibration:
        return replace(self, batches=batches)

    def own_share(self) -> Calibration:
        """Return this rank's batches. They are consecutive, so rank 0 has the first samples."""
        if (size := self.ranks.size) == 1:
            return self
        batches, rank = list(self.batches), self.ranks.rank
        start, stop = (-(-each * len(batches) // size) for each in (rank, rank + 1))
        return replace(self, batches=batches[start:stop], ranks=ALONE)

    def read(self) -> Iterator[Any]:
        """Yield the batches. Each stays valid, even if its source then refills the same buffer."""
        if isinstance(self.batches, list | tuple):
            yield from self.batches
            return
        may_be_endless, size = operator.length_hint(self.batches, -1) < 0, 0
        for count, batch in enumerate(self.batches, 1):
            size += sum(tensor.nbytes for tensor in tensors_in(batch) if not tensor.is_sparse)
            if may_be_endless and (count > _MAX_BATCHES or size > _MAX_GIB << 30):
                raise ConfigError(
                    f"calibration has no length, and still goes on after {_MAX_BATCHES:,} batches "
                    f"or {_MAX_GIB} GiB; take as many as you want with itertools.islice, and put "
                    "them in a list if they are more than that"
                )
            yield private_copy(batch)

    def in_memory(self) -> Calibration:
        """Read the batches into a list, so that they can be used more than once."""
        return self.with_batches(list(self.read()))

    def batches_on(self, device: torch.device) -> list[Any]:
        """Return all the batches, moved to a device. There must be at least one."""
        batches = [to_device(batch, device) for batch in self.read()]
        require_batches(len(batches))
        return batches

    def run(self, model: nn.Module, batch: Any) -> Any:
        """Return the model's outputs for a batch. The model gets a copy, which it may change."""
        batch = private_copy(batch)
        if self.forward is not None:
            return self.forward(model, batch)
        return call_model(model, inputs_of(batch, self.dummy_input))

    def loss_of(self, outputs: Any, batch: Any) -> Tensor:
        loss = self.loss(outputs, batch) if self.loss else getattr(outputs, "loss", None)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise ConfigError(
                "this masker needs the gradient of a scalar loss, and the model's outputs give "
                "none; pass loss=lambda outputs, batch: F.cross_entropy(outputs, batch[1]), "
                "or the like, to compress()"
            )
        return loss


def require_batches(count: int) -> None:
    if not count:
        raise ConfigError("calibration gave no batches; pass at least one")


def evenly_spaced(batches: Sequence[_Batch], most: int) -> list[_Batch]:
    count = min(most, len(batches))
    return [batches[index * len(batches) // count] for index in range(count)]


def hold_out(batches: Sequence[_Batch], one_in: int = 8) -> tuple[list[_Batch], list[_Batch]]:
    """Return the batches to fit on, and those to judge on. A few must serve for both."""
    if len(batches) < one_in // 2:
        return list(batches), list(batches)
    held = range(min(2, len(batches) - 1), len(batches), one_in)
    return [b for i, b in enumerate(batches) if i not in held], [batches[i] for i in held]


class Split(NamedTuple):
    """The batches to fit on, those to measure the fidelity on, and where those come from."""

    fitted: Calibration
    held_out: Calibration
    source: str


def split_data(
    example: Any,
    calibration: Iterable[Any] | None,
    validation: Iterable[Any] | None,
    forward: Forward | None,
) -> Split:
    """Read a user's batches. Without `validation`, some of `calibration` is held out."""
    data, source = Calibration([example], dummy_input=example), "dummy_input"
    if calibration is not None:
        data = Calibration(calibration, forward, dummy_input=example).in_memory()
        require_batches(len(list(data.batches)))
        source = "the calibration batches, which it was fitted on"
    if validation is not None:
        with inside("validation"):
            held_out = Calibration(validation, forward, dummy_input=example).in_memory()
            require_batches(len(list(held_out.batches)))
        return Split(data, held_out, VALIDATION)
    fitted, held = hold_out(batches := list(data.batches))
    source = source if len(fitted) == len(batches) else "held-out calibration batches"
    return Split(data.with_batches(fitted), data.with_batches(held), source)
