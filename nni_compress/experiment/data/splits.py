"""The data splits: labelled batches that can be iterated repeatedly, and divided among ranks."""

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

_POOLED_BATCHES = 50  # sorting only within so many keeps the batches random


@dataclass(frozen=True)
class Batches:
    """An iterable of batches, each of which is fetched by the indices of its samples.

    Attributes:
        fetch: Returns the batch for a tensor of sample indices.
        indices: The samples that belong to this split.
        shuffle: Whether each pass has a new random order, as it does for training.
        part: A rank and the number of ranks. Only that rank's part of each batch is fetched.
        lengths: Those of all samples, if shuffled batches are to have samples of similar length.
    """

    fetch: Callable[[Tensor], Any]
    indices: Tensor
    batch_size: int
    shuffle: bool = False
    part: tuple[int, int] = (0, 1)
    lengths: Tensor | None = None

    def __len__(self) -> int:
        whole, rest = divmod(len(self.indices), self.batch_size)
        # BatchNorm can't train on a single sample. So in training, a short last batch is dropped
        # if a rank would get fewer than two samples of it, unless it is the only batch.
        least = 2 * self.part[1] if self.shuffle and whole else 1
        return whole + (rest >= least)

    def __iter__(self) -> Iterator[Any]:
        order = self.indices[torch.randperm(len(self.indices))] if self.shuffle else self.indices
        batches = order.split(self.batch_size)[: len(self)]
        if self.shuffle and self.lengths is not None and batches:
            pools = torch.cat(batches).split(_POOLED_BATCHES * self.batch_size)
            order = torch.cat([pool[self.lengths[pool].argsort(stable=True)] for pool in pools])
            batches = order.split(self.batch_size)
            batches = tuple(batches[index] for index in torch.randperm(len(batches)))
        for indices in batches:
            yield self.fetch(indices[self.part[0] :: self.part[1]])

    def limited(self, count: int) -> Batches:
        """Return the split with at most `count` of its samples, which are evenly spaced."""
        if count >= len(self.indices):
            return self
        spread = torch.linspace(0, len(self.indices) - 1, count, dtype=torch.float64).long()
        return replace(self, indices=self.indices[spread])


def hold_out(indices: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Split `indices` at random, and return those to keep and the fraction `share` to hold out.

    The split has a fixed seed, so it is the same whatever the experiment's seed is.
    """
    order = indices[torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))]
    held = int(len(order) * share)
    return order[held:], order[:held]


@dataclass(frozen=True)
class Data:
    """The training, validation and test splits, each an iterable of labelled batches.

    Attributes:
        class_count: The number of classes, if it is known without a pass over the batches.
        classes: The class names in index order, if they were numbered from the training labels
            because neither the model nor `data.classes` gave an order. Otherwise it is empty.
        features: For a table of numbers, the headers of its features in the order of the inputs.
        is_blank: Whether blank images stand in for files that aren't downloaded yet.
        own_text: The ids of all splits, if the model is to write them. A run does that first, in
            place; until then they are only stand-ins.
    """

    train: Iterable[Any]
    validation: Iterable[Any] | None
    test: Iterable[Any]
    class_count: int | None = None
    classes: Sequence[str] = ()
    features: Sequence[str] = ()
    is_blank: bool = False
    own_text: Tensor | None = None

    def sample(self, count: int, seed: int) -> list[Any]:
        """Return up to `count` training batches, which are the same for the same `seed`.

        Torch's random state is left unchanged.
        """
        with keeping_random_state():
            torch.default_generator.manual_seed(seed)
            batches = list(itertools.islice(self.train, count))
        if not batches:
            raise ConfigError("the training data has no samples")
        return batches

    def validation_sample(self, count: int) -> list[Any] | None:
        """Return up to `count` validation batches, or None if there is no validation split.

        Samples are taken from the whole split where that is possible, since it may be sorted by
        class. Torch's random state is left unchanged.
        """
        if (split := self.validation) is None:
            return None
        if isinstance(split, Batches):
            split = split.limited(count * split.batch_size)
        with keeping_random_state():
            return list(itertools.islice(split, count))

    def count_classes(self) -> int:
        """Return `class_count`, or if that is unknown, one more than the highest training label."""
        with keeping_random_state():
            return self.class_count or 1 + max(int(split_labels(b)[1].max()) for b in self.train)

    def train_part(self, ranks: Ranks) -> Iterable[Any]:
        """Return this rank's part of each training batch. All ranks get equally many batches."""
        return self.train if ranks.size == 1 else _RankPart(self.train, ranks)


class _RankPart:
    """One rank's part of each batch, in an order that all ranks share.

    A `Batches` fetches only this rank's samples. Any other iterable is read in full and sliced, and
    a batch with fewer samples than there are ranks is skipped.
    """

    def __init__(self, batches: Iterable[Any], ranks: Ranks) -> None:
        self._ranks, self._is_split = ranks, isinstance(batches, Batches)
        part = ranks.rank, ranks.size
        self._batches = replace(batches, part=part) if isinstance(batches, Batches) else batches

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        rank, size = self._ranks.rank, self._ranks.size
        seed = self._ranks.first(int(torch.randint(1 << 62, ())))
        torch.manual_seed(seed)  # so that all ranks shuffle into the same order
        for index, batch in enumerate(self._batches):
            if index == 0:
                torch.manual_seed(seed + rank)  # once shuffled, each rank gets its own dropout
            if self._is_split:
                yield batch
            elif len(split_labels(batch)[1]) >= size:
                yield map_tensors(lambda tensor: tensor[rank::size], batch)
