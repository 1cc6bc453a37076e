"""What a pruner can cut: groups of coupled channels or heads, or the weights of each layer."""

from __future__ import annotations

import copy
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nni_compress.calibration.problem import LayerProblem
from nni_compress.config.entries import Entry
from nni_compress.config.schedules import cut_count
from nni_compress.execution.offloading import is_hollow
from nni_compress.execution.tensors import TensorRef
from nni_compress.graph.groups import EXPERTS, HIDDEN
from nni_compress.layers.layout import Axis
from nni_compress.layers.weight import LayerWeight
from nni_compress.maskers.calibrated.hidden import norms_as_if_narrow
from nni_compress.maskers.calibrated.readers import refit_reader
from nni_compress.maskers.calibrated.refit import refit_sparse
from nni_compress.maskers.calibrated.refit_filter import ReaderScope, RefitFilterPlanner
from nni_compress.maskers.plan import Plan
from nni_compress.maskers.weight_scope import WeightScope
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.search.methods.base import Counts, Floats, SearchDimension
from nni_compress.search.methods.error_meter import ErrorMeter

Problems = Mapping[Wrapper, LayerProblem | None]  # whole experts have none

HIDDEN_CHANNELS = "hidden channels"
_FINEST = 1000  # the largest number of sparsities to consider for one layer's weights
_MAX_WEIGHTS = 0.99  # the highest unstructured sparsity of any layer
BLOCK, _MAX_BLOCKS = [1, 4], 0.95
_LEAST_SAVING = 0.2  # of a layer's time. A smaller one could be lost in the noise


class PrunedDimension(SearchDimension):
    """A set of layers that are pruned together, to one sparsity.

    Attributes:
        wrappers: The layers that are pruned.
        readers: The layers that are refitted to make up for the pruning. Their inputs are used to
            estimate its error.
        affected: The layers whose outputs the pruning changes, whether they are refitted or not.
        most: The largest number of units that may be removed.
    """

    wrappers: list[Wrapper]
    readers: list[Wrapper]
    affected: Sequence[LayerWeight]
    most: int

    @property
    def name(self) -> str:
        return self.wrappers[0].label

    def entry(self, cut: int) -> Entry:
        """Return the `config_list` entry that removes exactly this many units."""
        is_plain = all(wrapper.label == wrapper.name for wrapper in self.wrappers)
        names = [w.name if is_plain else w.tensor_fqn for w in self.wrappers]
        # Use the fewest decimal places that still give this count.
        roundings = (math.ceil(cut / self.size * 10**n) / 10**n for n in range(1, 13))
        share = next(s for s in roundings if cut_count(self.size, s) == cut)
        entry = {"op_names" if is_plain else "tensor_fqn": names, "sparsity": share}
        return entry | ({"unit": unit} if (unit := self.wrappers[0].unit) else {})

    def refitted(self) -> set[str]:
        return {reader.ref.name for reader in self.readers}

    def trial(self, plan: Plan, meter: ErrorMeter) -> float:
        return meter.error(plan)

    @abstractmethod
    def local_errors(self, problems: Problems, cuts: Counts) -> Floats:
        """Return the estimated error at the readers for each cut, on an arbitrary scale."""

    @abstractmethod
    def rehearse(self, problems: Problems, cut: int) -> Plan:
        """Return the plan that prunes and refits this dimension, with nothing else pruned.

        `local_errors` must have been called first.
        """


class FilterDimension(PrunedDimension):
    """A group of coupled channels or attention heads, for structured pruning.

    Attributes:
        multiple: The least that is preferred for its width.
    """

    multiple = 1

    def __init__(self, planner: RefitFilterPlanner, scope: ReaderScope, index: int) -> None:
        self.index = index  # of its group, among those that a trace of the model finds
        self._planner, self._scope, (self._selected,) = planner, scope, scope.groups
        self.wrappers, self.readers, self.group = scope.wrappers, scope.scored, self._selected.group
        self.unit = HIDDEN_CHANNELS if self.wrappers[0].unit == HIDDEN else self.group.unit
        self.size = int(self._selected.units().sum())
        self.affected = (
            self.wrappers if self.unit == EXPERTS else planner.layers_reading(self.group)
        )
        self._eligible = self._selected.eligible(
            torch.zeros(self.group.size), self._selected.alive()
        )
        possible = len(self.group.parts) * int(self._eligible[self.group.parts].sum(1).min())
        self.most = min(possible, cut_count(self.size, _ceiling(self.wrappers)))

    def with_readers(self, readers: list[Wrapper]) -> FilterDimension:
        """Return it as it would be if only some of its readers were there."""
        twin = copy.copy(self)
        twin.readers = twin.affected = readers
        return twin

    def trial(self, plan: Plan, meter: ErrorMeter) -> float:
        with norms_as_if_narrow([self.group], plan):
            return meter.error(plan)

    def choices(self, round_to: int | None, preferred: int) -> Counts:
        preferred = max(preferred, self.multiple)
        while round_to is None and preferred > 1 and self._selected.step(preferred) * 4 > self.size:
            preferred //= 2  # a narrow group would have too few choices
        step, cuts = self._selected.step(round_to or preferred), np.arange(self.most + 1)
        is_allowed = (cuts == 0) | ((self.group.size - cuts) % step == 0)
        return cuts[is_allowed]  # type: ignore[no-any-return]

    def axes(self) -> Iterator[tuple[TensorRef, Axis | None, float]]:
        for member in self.group.members:
            channels = member.per_channel(self._eligible, elsewhere=False).double().mean()
            yield member.ref, member.axis, float(channels) * self.size / int(self._eligible.sum())

    def local_errors(self, problems: Problems, cuts: Counts) -> Floats:
        for problem in filter(None, map(problems.get, self.readers)):
            self._planner.add_costs(problem, [self._scope])
        scores = self._selected.scores(self._planner.masker.score, normalize=False)
        return _running_sums(scores[self._selected.eligible(scores, self._selected.alive())], cuts)

    def rehearse(self, problems: Problems, cut: int) -> Plan:
        plan = self._scope.plan(cut / self.size)
        for reader in self.readers:
            if problem := problems.get(reader):
                refit_reader(reader, problem, plan, is_rough=True)
        return plan


class WeightDimension(PrunedDimension):
    """The individual weights of one layer, for unstructured pruning.

    Attributes:
        stored_bits: Those of each weight, if what counts is the size of the file.
        zeros: The share that is zero already. To cut those saves nothing.
    """

    unit = "weights"
    stored_bits: int | None = None

    def __init__(self, wrapper: Wrapper) -> None:
        self.wrappers = self.readers = self.affected = [wrapper]
        self.size = wrapper.shape.numel()
        self.most = cut_count(self.size, min(_ceiling(self.wrappers), _MAX_WEIGHTS))
        self.zeros = 1 - density_of(wrapper.ref.tensor)
        self._clustering: dict[int, float] = {}

    def clustering(self, cut: int) -> float:
        """Return that of a `Remainder`, from the masks that have been rehearsed."""
        cuts, values = zip(*sorted(self._clustering.items()) or [(0, 0)], strict=True)
        return float(np.interp(cut, cuts, values))

    def choices(self, round_to: int | None, preferred: int) -> Counts:
        cuts = np.unique(np.linspace(0, self.most, _FINEST).round().astype(np.int64))
        return cuts[(cuts == 0) | (self.shares(cuts) > 0)]  # type: ignore[no-any-return]

    def shares(self, cuts: Counts) -> Floats:
        left = self._cost(cuts / self.size) / max(self._cost(self.zeros), 1e-9)
        return np.asarray(np.maximum(1 - left, 0))

    def _cost(self, zeros: Any) -> Any:
        if (bits := self.stored_bits) is None:
            return 1 - zeros
        # Two 4-bit weights share a byte, which goes only if both are zero.
        return np.minimum(1 - zeros ** max(1, 8 // bits) + 1 / max(8, bits), 1)

    def axes(self) -> Iterator[tuple[TensorRef, Axis | None, float]]:
        yield self.wrappers[0].ref, None, 1.0

    def local_errors(self, problems: Problems, cuts: Counts) -> Floats:
        problem = self._problem(problems)
        return _running_sums((problem.prior * problem.importance[..., None]).square(), cuts)

    def rehearse(self, problems: Problems, cut: int) -> Plan:
        (wrapper,), share = self.wrappers, cut / self.size
        if wrapper.ref.is_tied:
            scores = self._problem(problems).prior.abs().reshape(wrapper.shape)
            plan = WeightScope([wrapper], lambda _: scores).plan(share)
        else:
            plan = refit_sparse(wrapper, self._problem(problems), share)
        if 0 < share < 1 and wrapper.shape[1:].numel() > 1:
            zeros = ~wrapper.outputs_first(plan.masks[wrapper.ref]).flatten(1)
            both = float((zeros[:, :-1:2] & zeros[:, 1::2]).float().mean())
            self._clustering[cut] = (both - share**2) / (share * (1 - share))
        return plan

    def _problem(self, problems: Problems) -> LayerProblem:
        problem = problems[self.wrappers[0]]
        assert problem is not None
        return problem


class BlockDimension(WeightDimension):
    """One layer's blocks of 1x4 weights, which the sparse kernel for integers skips.

    Attributes:
        times: That kernel's time over the dense one's, as a constant and a slope by the density.
    """

    unit = "1x4 blocks"
    times: tuple[float, float] = 0, 1

    def __init__(self, wrapper: Wrapper) -> None:
        super().__init__(wrapper)
        self.size = wrapper.shape[0] * -(-wrapper.shape[1:].numel() // BLOCK[1])
        self.most = cut_count(self.size, min(_ceiling(self.wrappers), _MAX_BLOCKS))

    def entry(self, cut: int) -> Entry:
        return super().entry(cut) | {"block_shape": BLOCK}

    def shares(self, cuts: Counts) -> Floats:
        saved = 1 - self.times[0] - self.times[1] * (1 - cuts / self.size)
        return np.where(saved >= _LEAST_SAVING, saved, 0)

    def local_errors(self, problems: Problems, cuts: Counts) -> Floats:
        problem = self._problem(problems)
        squares = (problem.prior * problem.importance[..., None]).square()
        return _running_sums(F.avg_pool1d(squares, BLOCK[1], ceil_mode=True), cuts)


def density_of(tensor: Tensor) -> float:
    """Return the share of non-zeros. A tensor on disk, or in a sparse layout, counts as full."""
    if tensor.layout != torch.strided or is_hollow(tensor):
        return 1
    return int(tensor.count_nonzero()) / max(1, tensor.numel())


def _ceiling(wrappers: Sequence[Wrapper]) -> float:
    return float(min(wrapper.config["sparsity"] for wrapper in wrappers))


def _running_sums(costs: Tensor, cuts: Counts) -> Floats:
    """Return the sum of the `n` smallest costs, for each `n` in `cuts`."""
    sums = np.concatenate([[0], np.cumsum(np.sort(costs.cpu().numpy(), None), dtype=np.float64)])
    return sums[np.minimum(cuts, len(sums) - 1)]
