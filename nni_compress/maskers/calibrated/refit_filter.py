"""Pruning the channels and heads whose removal the following layers can best compensate for.

A *reader* is a layer whose inputs are the channels in question.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nni_compress.calibration.mixtures import ExpertUse
from nni_compress.calibration.problem import LayerProblem, build_problem
from nni_compress.calibration.regression import CarefulRegression, has_room_for_hessian
from nni_compress.calibration.statistic import Statistic, finite_statistic
from nni_compress.execution.tensors import TensorRef
from nni_compress.graph.groups import EXPERTS, Group, Member, Role
from nni_compress.layers.layout import WeightLayout
from nni_compress.layers.weight import LayerWeight
from nni_compress.maskers.base import StructuredWeightMasker
from nni_compress.maskers.calibrated.experts import refit_experts
from nni_compress.maskers.calibrated.hidden import norms_as_if_narrow, writers_of
from nni_compress.maskers.calibrated.readers import refit_reader
from nni_compress.maskers.filter_scope import FilterScope, SelectedGroup
from nni_compress.maskers.norm import filter_norms
from nni_compress.maskers.plan import Plan, Scope, scored
from nni_compress.maskers.planner import FilterPlanner, Scorer, Stream
from nni_compress.maskers.registry import register_masker
from nni_compress.maskers.wrapper import MaskLookup, Wrapper
from nni_compress.solvers.elimination import elimination_costs
from nni_compress.solvers.linalg import damped_inverse

_MIN_RIDGE = 2e-4  # keeps the inverse accurate through many rounds of elimination


@dataclass(eq=False)
class ReaderScope(FilterScope):
    """A filter scope that also lists its readers, each as `(group, reader, reader's member)`."""

    readers: list[tuple[SelectedGroup, Wrapper, Member]] = field(default_factory=list)

    @property
    def scored(self) -> list[Wrapper]:
        """Whole experts have no reader, and are judged by their own use."""
        free = (each for each in self.groups if not each.group.pinned.all())
        experts = [w for each in free for w in each.wrappers if w.unit == EXPERTS]
        return list(dict.fromkeys([*experts, *(reader for _, reader, _ in self.readers)]))

    @property
    def is_decided_late(self) -> bool:
        """Whether one reader's statistics are all that it needs, so that it is cut on the way."""
        return len(self.readers) == len(self.scored) == 1


class RefitFilterPlanner(FilterPlanner):
    """Scores filters from their readers' statistics, cuts them, and refits the readers.

    Attributes:
        costs: For each selected layer, the error that removing each filter causes in the readers.
    """

    masker: RefitFilterMasker
    needs_groups = True

    def __init__(self, masker: Scorer) -> None:
        super().__init__(masker)
        self.costs: dict[Wrapper, Tensor] = {}
        self._wrappers: dict[TensorRef, Wrapper] = {}
        self._tensors: Mapping[str, TensorRef] = {}
        self._groups: Sequence[Group] = ()

    def scopes(
        self,
        wrappers: Sequence[Wrapper],
        groups: Sequence[Group] | None,
        tensors: Mapping[str, TensorRef],
    ) -> list[Scope]:
        self._wrappers |= {each.ref: each for each in wrappers if each.unit != EXPERTS}
        self._tensors, self._groups = tensors, groups or ()
        return super().scopes(wrappers, groups, tensors)

    def filter_scope(self, groups: list[SelectedGroup]) -> ReaderScope:
        readers = [
            (selected, reader, member)
            for selected in groups
            if not selected.group.pinned.all() and selected.group.unit != EXPERTS
            for member in selected.group.members
            if member.role is Role.CONSUMES
            and (reader := self._reader(member.ref, selected.wrappers[0].mask_of))
        ]
        return ReaderScope(**vars(super().filter_scope(groups)), readers=readers)

    def layers_reading(self, group: Group) -> list[LayerWeight]:
        """Return all that read a group's channels, also those that can't be refitted."""
        refs = dict.fromkeys(each.ref for each in group.members if each.role is Role.CONSUMES)
        unknown = (LayerWeight.of(r.places[0], WeightLayout(""), self._tensors, {}) for r in refs)
        return [self._wrappers.get(layer.ref, layer) for layer in unknown]

    def _reader(self, ref: TensorRef, mask_of: MaskLookup) -> Wrapper | None:
        """Return a reader's wrapper, or None if the reader can't be refitted.

        A reader that the config doesn't select has no wrapper yet, so one is created.
        """
        reader = self._wrappers.get(ref) or Wrapper.at(ref.places[0], self._tensors, {}, mask_of)
        if reader is None:
            return None
        self._wrappers[ref] = reader
        can_refit = reader.is_matrix and not ref.is_tied and has_room_for_hessian(reader)
        return reader if can_refit else None

    def plan(self, targets: Mapping[Scope, float], stream: Stream) -> Plan:
        scopes = {scope: s for scope, s in targets.items() if isinstance(scope, ReaderScope)}
        if not scopes:  # a subclass of the masker makes its own masks
            return super().plan(targets, stream)
        self.costs, plan = {}, Plan()
        # A group with several readers needs all their costs before it can be cut, which takes an
        # extra pass. A group with a single reader is cut during the refitting pass, using
        # statistics from the model as pruned so far.
        early = [scope for scope in scopes if not scope.is_decided_late]
        by_reader: dict[Wrapper, list[ReaderScope]] = {}
        for scope in scopes:
            for reader in scope.scored:
                by_reader.setdefault(reader, []).append(scope)
        for reader in stream(scored(early), None):
            if reader.unit == EXPERTS:
                self.add_use(reader)
            else:
                shared = [scope for scope in by_reader[reader] if not scope.is_decided_late]
                self.add_costs(build_problem(reader), shared)
        for scope in early:
            plan.include(scope.plan(scopes[scope]))

        with norms_as_if_narrow(self._groups, plan, only_in_passes=True):
            for layer in stream(self._refitted(scopes, plan), plan):
                if layer.unit != EXPERTS and layer.statistics:
                    problem = build_problem(layer)
                    for scope in by_reader.get(layer, ()):
                        if scope.is_decided_late:
                            self.add_costs(problem, [scope])
                            plan.include(scope.plan(scopes[scope]))
                    refit_reader(layer, problem, plan)
                refit_experts(layer, plan)
        for scope in scopes:
            if scope.wrappers[0] not in plan.outcomes:  # the data never reached its reader
                plan.include(scope.plan(scopes[scope]))
        return plan

    def _refitted(self, scopes: Collection[ReaderScope], plan: Plan) -> list[Wrapper]:
        """Return the readers, and if the stream itself has changed, all that write to it."""
        mask_of = next(iter(scopes)).wrappers[0].mask_of
        changed = [
            w.ref for scope in scopes for w in scope.wrappers if w.unit and w.ref in plan.masks
        ]
        writers = (self._reader(ref, mask_of) for ref in writers_of(self._groups, changed))
        layers = {layer.ref: layer for layer in writers if layer is not None}
        # Experts that lose neurons too are refitted once, as their readers.
        for layer in sorted(scored(scopes), key=lambda each: each.unit != EXPERTS):
            layers[layer.ref] = layer
        return list(layers.values())

    def add_use(self, experts: Wrapper) -> None:
        """Give each filter of the experts' second matrix the score of its expert."""
        scores = self.masker.score_experts(finite_statistic(experts, "regression"))
        self.costs[experts] = scores.repeat_interleave(experts.shape[0] // experts.groups)

    def add_costs(self, problem: LayerProblem, scopes: list[ReaderScope]) -> None:
        """Add to `costs` the error that removing each filter causes in the problem's layer."""
        for selected, reader, member in (each for scope in scopes for each in scope.readers):
            if reader is problem.layer:
                per_unit = unit_costs(problem, selected, member)
                for wrapper, own in selected.selected:
                    self.costs[wrapper] = self.costs.get(wrapper, 0) + per_unit[own.units]


def _statistic_for(layer: LayerWeight) -> Statistic:
    return ExpertUse(layer) if layer.unit == EXPERTS else CarefulRegression(layer)


@register_masker("refit_filter")
class RefitFilterMasker(StructuredWeightMasker):
    """Cuts the channels whose removal the layers that read them can best compensate for.

    Those layers are then refitted to the dense model's outputs.
    """

    sequential = True
    statistics = {"regression": _statistic_for}
    planner_class = RefitFilterPlanner
    planner: RefitFilterPlanner

    def score(self, wrapper: Wrapper) -> Tensor:
        """Return each filter's cost to its readers, or its L1 norm if no reader is refitted."""
        costs = self.planner.costs
        return costs[wrapper] if wrapper in costs else filter_norms(wrapper.weight, 1)

    def score_experts(self, use: Statistic) -> Tensor:
        """Return what each expert adds to the calibration tokens, from an `ExpertUse`."""
        return use["squares"]


def unit_costs(problem: LayerProblem, selected: SelectedGroup, member: Member) -> Tensor:
    """Return the error from removing each unit, as a fraction of one reader's output variance."""
    layer, group = problem.layer, selected.group
    units = torch.where(member.per_channel(group.pinned, elsewhere=True), -1, member.units)
    kernel_positions = layer.shape[2:].numel()
    units = units.repeat_interleave(kernel_positions).view(layer.groups, -1)
    ridge = _MIN_RIDGE + problem.ridge(problem.error(problem.prior), problem.inputs)
    inverses = damped_inverse(problem.hessian, ridge)
    weights = (problem.cross + ridge * problem.prior) @ inverses * problem.importance[..., None]
    total = float((problem.variance * problem.importance.square()).sum().clamp(min=1e-30))

    costs = torch.zeros(group.size + 1, dtype=torch.float64)
    for inverse, weight, own in zip(inverses, weights, units.to(weights.device), strict=True):
        for unit, cost in elimination_costs(inverse, weight, own).items():
            costs[unit] += cost / total
    return costs
