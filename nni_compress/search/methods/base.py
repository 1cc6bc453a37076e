"""What the search knows of a method of compression. A new one needs only to implement `Method`.

A method offers *dimensions*. Each has some units, such as channels, and a *cut* is the number of
those that are removed. The method says what each cut saves, measures its error, and applies it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Size, nn

from nni_compress.calibration.data import Calibration
from nni_compress.config.entries import ConfigList, Entry
from nni_compress.execution.tensors import TensorRef
from nni_compress.search.goal import Goal
from nni_compress.search.methods.error_meter import ErrorMeter

Counts = NDArray[np.int64]
Floats = NDArray[np.float64]


class SearchDimension(ABC):
    """One thing for which the search chooses a cut.

    Attributes:
        size: The number of units.
    """

    unit: str
    size: int

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def choices(self, round_to: int | None, preferred: int) -> Counts:
        """Return the numbers of units that may be removed, ascending from 0.

        Args:
            round_to: The number of channels kept must be a multiple of this.
            preferred: The multiple to use without `round_to`. It is reduced for narrow groups.
        """

    def shares(self, cuts: Counts) -> Floats:
        """Return how much of what all the units take is saved by each cut. It must ascend."""
        return np.asarray(cuts / self.size)

    @abstractmethod
    def axes(self) -> Iterator[tuple[TensorRef, Hashable, float]]:
        """Yield each affected tensor and axis, and the fraction of it that all the units take.

        Fractions along one axis add up, and what is left of different axes multiplies.
        """

    def refitted(self) -> set[str]:
        """Return the names of the other tensors that make up for a cut, and so lose their zeros."""
        return set()


Cuts = Mapping[SearchDimension, int]


@dataclass(frozen=True)
class Bundle:
    """Dimensions of one size, from which the search removes equally many units.

    Attributes:
        allowed: The numbers of units that may be removed, or None for any.
    """

    dimensions: Sequence[SearchDimension]
    allowed: Counts | None = None

    def choices(self, round_to: int | None, preferred: int) -> Counts:
        cuts = self.dimensions[0].choices(round_to, preferred)
        for dimension in self.dimensions[1:]:
            cuts = np.intersect1d(cuts, dimension.choices(round_to, preferred))
        return cuts if self.allowed is None else np.intersect1d(cuts, self.allowed)


@dataclass(frozen=True)
class ErrorCurve:
    """The estimated output error for each number of units removed from one dimension."""

    cuts: Counts
    errors: Floats

    def at(self, cuts: Any) -> Floats:
        return np.asarray(np.interp(cuts, self.cuts, self.errors))


@dataclass(frozen=True)
class Subject:
    """What is being compressed.

    Attributes:
        dense: A copy of the user's model that shares its memory, and so is never written to.
        calibration: The batches to measure and to refit on.
        samples: All the batches that may be trained on, which can be many more.
        config_list: The user's choice of the layers that may be pruned.
        on_disk: The user's model, if it goes block by block. `dense` then holds the weights of one
            of its `blocks` only while that runs.
        folder: Where its finished blocks go.
    """

    dense: nn.Module
    dummy_input: Any
    calibration: Calibration
    samples: Calibration
    config_list: ConfigList | None
    goal: Goal
    on_disk: nn.Module | None = None
    blocks: Sequence[str] = ()
    folder: Path | None = None

    @property
    def original(self) -> nn.Module:
        """The model that results are compared with."""
        return self.dense if self.on_disk is None else self.on_disk


@dataclass
class Work:
    """A copy of the dense model, on its way through the methods. It may share that one's memory.

    Attributes:
        calibration: The batches to fit on. It is None for a draft, which only needs the right
            sizes, and is built as quickly as possible.
        is_cut: Whether any method has changed it so far.
        rename: Takes the name of one of the dense model's modules or tensors, and returns its name
            now, or None if it is gone.
        pending: By a method's name, the entries that it has left for a later step to apply.
    """

    model: nn.Module
    calibration: Calibration | None
    is_cut: bool = False
    rename: Callable[[str], str | None] = lambda name: name
    pending: dict[str, list[Entry]] = field(default_factory=dict)
    folder: Path | None = None

    def entries(self) -> list[Entry]:
        return [entry for entries in self.pending.values() for entry in entries]


Curves = Mapping[SearchDimension, ErrorCurve]


class Remainder(NamedTuple):
    """What some cuts leave of a tensor.

    Attributes:
        density: The share of its values that aren't zero.
        clustering: The correlation between a weight's being zero and its neighbour's.
    """

    shape: Size
    density: float
    clustering: float = 0

    @property
    def density_of_pairs(self) -> float:
        zeros = 1 - self.density
        return 1 - zeros * (zeros + self.clustering * self.density)


class Stored(NamedTuple):
    """The bytes that a tensor takes in a file, and those that it may take besides."""

    certain: int
    possible: int


class Advisor(Protocol):
    """What a method can ask of the search while it is being measured.

    Attributes:
        price: The error for which the methods measured so far save a unit of the summed costs. It
            is infinite if they can't meet the budgets.
    """

    price: float

    @property
    def has_alternative(self) -> bool:
        """Whether those methods can meet the budgets."""

    def predicted(self, cuts: Cuts) -> Mapping[str, float]:
        """Return each kind of cost that some cuts would leave, as a share of the dense model's."""

    def may_pay(self, curves: Curves) -> bool:
        """Tell whether dimensions with these errors would do noticeably better than they."""

    def likely_cuts(self, curves: Curves) -> Cuts:
        """Return what the search would choose, if it had these curves too."""


class Step(ABC):
    """One thing that is done to a copy of the dense model, on the way to a candidate.

    Attributes:
        name: What the user, or the report, calls it.
    """

    name: ClassVar[str]

    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    @classmethod
    @abstractmethod
    def is_wanted(cls, subject: Subject) -> bool:
        """Tell whether it is allowed, and can be of any use."""

    @abstractmethod
    def apply(self, work: Work, cuts: Cuts) -> bool:
        """Cut its dimensions, and tell whether that changed anything. Others stay whole."""


class Method(Step):
    """A step that makes a model smaller.

    Attributes:
        saves: The kinds of cost that its cuts reduce.
        acts_uncut: Whether it changes a model even without cuts, as quantising to eight bits does.
            The other methods' cuts are then priced with that change.
        rounds_widths: Whether its choices depend on the multiple to which widths are rounded.
        fast_multiple: The multiple of channels that its result needs in order to be fast.
        pins: For each layer that was selected but can't be changed, the reason.
    """

    saves: ClassVar[Sequence[str]] = ("macs", "params", "nonzeros", "bytes", "latency")
    acts_uncut: ClassVar[bool] = False
    rounds_widths: ClassVar[bool] = False
    fast_multiple: ClassVar[int] = 1

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self.pins: dict[str, str] = {}

    @classmethod
    def is_wanted(cls, subject: Subject) -> bool:
        goal = subject.goal
        return cls.name in goal.methods and not set(cls.saves).isdisjoint(goal.kinds)

    @classmethod
    def offer(cls, kind: str) -> list[str]:
        """Say what it could do for a budget that can't be met without it."""
        return []

    def limits(self, largest: Sequence[nn.Module]) -> list[str]:
        """Say why it can't cut more, given the layers that cost most after its deepest cuts."""
        return [f"{name!r} stays: {why}" for name, why in list(self.pins.items())[:3]]

    def before_measuring(self, meter: ErrorMeter) -> None:
        """Ask for what it needs of the backward pass, which all methods share."""
        return

    def stored(self, name: str, left: Remainder, cuts: Cuts) -> Stored | None:
        """Return the bytes of what is left of a tensor, if the method stores it in its own way."""
        return None

    def bundles(self) -> list[Bundle]:
        """Return the sets of dimensions for which the search makes one choice each."""
        return []

    def dimensions(self) -> list[SearchDimension]:
        """Return all the dimensions that may be in its bundles, now or after `measure`."""
        return [dimension for bundle in self.bundles() for dimension in bundle.dimensions]

    @abstractmethod
    def measure(self, meter: ErrorMeter, advisor: Advisor) -> Curves:
        """Return the errors of its dimensions, or none if it can't pay. Its bundles may change."""
