"""Labelled batches that can be read again and again, whole or by one rank."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nni_compress.errors import ConfigError
from nni_compress.execution.batches import map_tensors, split_labels
from nni_compress.execution.modes import keeping_random_state
from nni_compress.execution.ranks import Ranks


@dataclass(frozen=True)
class Batches:
    """Samples that are fetched by their indices, a batch at a time.

    Attributes:
        part: A rank and the number of ranks. Only that rank's part of each batch is fetched.
    """

    fetch: Callable[[Tensor], Any]
    indices: Tensor
    batch_size: int
    shuffle: bool = False
    part: tuple[int, int] = (0, 1)

    def __len__(self) -> int:
        whole, rest = divmod(len(self.indices), self.batch_size)
        least = 2 * self.part[1] if self.shuffle and whole else 1  # BatchNorm can't train on one
        return whole + (rest >= least)

    def __iter__(self) -> Iterator[Any]:
        order = self.indices[torch.randperm(len(self.indices))] if self.shuffle else self.indices
        for indices in order.split(self.batch_size)[: len(self)]:
            yield self.fetch(indices[self.part[0] :: self.part[1]])


def hold_out(indices: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Those to keep and those to hold out: the same ones whatever the experiment's seed."""
    order = indices[torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))]
    held = int(len(order) * share)
    return order[held:], order[:held]


@dataclass(frozen=True)
class Data:
    """Three splits.

    Attributes:
        classes: The name of each class by its index, where the data was given names.
        is_blank: Whether blank images stand in for files that aren't downloaded yet.
    """

    train: Iterable[Any]
    validation: Iterable[Any] | None
    test: Iterable[Any]
    class_count: int | None = None
    classes: Sequence[str] = ()
    is_blank: bool = False

    def sample(self, count: int, seed: int) -> list[Any]:
        """The same training batches each time, drawn without moving the random state."""
        with keeping_random_state():
            torch.default_generator.manual_seed(seed)
            batches = list(itertools.islice(self.train, count))
        if not batches:
            raise ConfigError("the training data has no samples")
        return batches

    def count_classes(self) -> int:
        with keeping_random_state():
            return self.class_count or 1 + max(int(split_labels(b)[1].max()) for b in self.train)

    def train_part(self, ranks: Ranks) -> Iterable[Any]:
        """This rank's part of each training batch. All ranks get equally many."""
        return self.train if ranks.size == 1 else _RankPart(self.train, ranks)


class _RankPart:
    def __init__(self, batches: Iterable[Any], ranks: Ranks) -> None:
        self._ranks, self._is_split = ranks, isinstance(batches, Batches)
        part = ranks.rank, ranks.size
        self._batches = replace(batches, part=part) if isinstance(batches, Batches) else batches

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        rank, size = self._ranks.rank, self._ranks.size
        seed = self._ranks.first(int(torch.randint(1 << 62, ())))
        torch.manual_seed(seed)  # one order for all ranks
        for index, batch in enumerate(self._batches):
            if index == 0:
                torch.manual_seed(seed + rank)  # and then dropout of its own for each
            if self._is_split:
                yield batch
            elif len(split_labels(batch)[1]) >= size:
                yield map_tensors(lambda tensor: tensor[rank::size], batch)
