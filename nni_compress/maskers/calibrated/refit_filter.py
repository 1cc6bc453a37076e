"""Our best masker of channels and heads: cut what the next layer can best do without."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nni_compress.calibration.regression import Regression, group_count, matrices
from nni_compress.execution.tensors import TensorRef, join
from nni_compress.graph.groups import Member, Role
from nni_compress.layers.adapter import (
    weights_of,
)
from nni_compress.layers.weight import Wrapper
from nni_compress.maskers.base import Replay, StructuredWeightMasker
from nni_compress.maskers.calibrated.base import is_matrix, is_tied
from nni_compress.maskers.calibrated.elimination import elimination_costs
from nni_compress.maskers.calibrated.least_squares import (
    Problem,
    damped_inverse,
    pose,
)
from nni_compress.maskers.calibrated.rectified import refine
from nni_compress.maskers.filter_scope import FilterScope, SelectedGroup
from nni_compress.maskers.norm import filter_norms
from nni_compress.maskers.plan import Plan, Scope, scored
from nni_compress.maskers.registry import register_masker

_MIN_RIDGE = 2e-4  # keeps the inverse accurate through many rounds of elimination
_MASKED_STEPS = 30  # of conjugate gradients, for a layer that also has single weights cut


@dataclass(eq=False)
class ReadScope(FilterScope):
    """A filter scope, with the layers that read its groups."""

    readers: list[tuple[SelectedGroup, Wrapper, Member]] = field(default_factory=list)

    @property
    def scored(self) -> list[Wrapper]:
        return list(dict.fromkeys(reader for _, reader, _ in self.readers))


@register_masker("refit_filter")
class RefitFilterMasker(StructuredWeightMasker):
    """Cuts the channels whose loss the layers that read them can best make up for.

    Those layers are then refitted to the dense model's outputs.
    """

    sequential = True
    statistics = {"regression": Regression}
    _needs_groups = True

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[arg-type]
        self._readers: dict[TensorRef, Wrapper] = {}
        self._costs: dict[Wrapper, Tensor] = {}  # of each selected layer's filters

    def score(self, wrapper: Wrapper) -> Tensor:
        """The costs found at the latest cut; the L1 norm, if no reader can be refitted."""
        return self._costs[wrapper] if wrapper in self._costs else filter_norms(wrapper.weight, 1)

    def _filter_scope(self, groups: list[SelectedGroup]) -> ReadScope:
        readers = [
            (selected, reader, member)
            for selected in groups
            if not selected.group.pinned.all()
            for member in selected.group.members
            if member.role is Role.CONSUMES
            and (reader := self._reader(member, selected.wrappers[0]))
        ]
        return ReadScope(**vars(super()._filter_scope(groups)), readers=readers)

    def _reader(self, member: Member, sibling: Wrapper) -> Wrapper | None:
        """A wrapper for a layer that reads a group: the pruner's own, if it is selected too."""
        ref, place = member.ref, member.ref.places[0]
        layout = next((w for w in weights_of(place.module) if w.attribute == place.attribute), None)
        if layout is None:
            return None
        if ref not in self._readers:
            bias = (
                self.pruner._tensors[join(place.module_name, layout.bias)] if layout.bias else None
            )
            selected = [w for w in self.pruner.get_modules_wrapper() if w.ref is ref]
            self._readers[ref] = next(
                iter(selected), Wrapper(place, layout, ref, bias, {}, sibling.mask_of)
            )
        return self._readers[ref] if is_matrix(self._readers[ref]) and not is_tied(ref) else None

    def _plan(self, targets: Mapping[Scope, float], replay: Replay) -> Plan:
        scopes = {scope: s for scope, s in targets.items() if isinstance(scope, ReadScope)}
        self._costs, plan = {}, Plan()
        # With one reader, the choice is made on the way, from the pruned model's own statistics.
        # Otherwise it takes a pass of its own, to hear from all readers first.
        early = [scope for scope in scopes if len(scope.readers) != 1]
        for reader in replay(scored(early), None):
            self.add_costs(pose(reader), early)
        for scope in early:
            plan.include(scope.plan(scopes[scope]))

        for layer in replay(scored(scopes), plan):
            problem = pose(layer)
            for scope in scopes:
                if scope not in early and scope.readers[0][1] is layer:
                    self.add_costs(problem, [scope])
                    plan.include(scope.plan(scopes[scope]))
            refit_reader(problem, plan)
        for scope in scopes:
            if scope.wrappers[0] not in plan.outcomes:  # the data never reached its reader
                plan.include(scope.plan(scopes[scope]))
        return plan

    def add_costs(self, problem: Problem, scopes: list[ReadScope]) -> None:
        """Add to the filters' scores what losing them costs one reader."""
        for selected, reader, member in (each for scope in scopes for each in scope.readers):
            if reader is problem.wrapper:
                per_unit = unit_costs(problem, selected, member)
                for wrapper, own in selected.selected:
                    self._costs[wrapper] = self._costs.get(wrapper, 0) + per_unit[own.units]


def unit_costs(problem: Problem, selected: SelectedGroup, member: Member) -> Tensor:
    """What losing each unit costs one reader, as a share of its outputs' variance."""
    wrapper, group = problem.wrapper, selected.group
    units = torch.where(member.per_channel(group.pinned, elsewhere=True), -1, member.units)
    positions = wrapper.weight[0, 0].numel()
    units = (
        units.repeat_interleave(positions).view(group_count(wrapper), -1).to(problem.gram.device)
    )
    ridge = _MIN_RIDGE + problem.ridge(problem.error(problem.weight), problem.gram.shape[1])
    inverses = damped_inverse(problem.gram, ridge)
    weights = (problem.cross + ridge * problem.weight) @ inverses * problem.importance[..., None]
    total = float((problem.variance * problem.importance.square()).sum().clamp(min=1e-30))

    costs = torch.zeros(group.size + 1, dtype=torch.float64)
    for inverse, weight, own in zip(inverses, weights, units, strict=True):
        for unit, cost in elimination_costs(inverse, weight, own).items():
            costs[unit] += cost / total
    return costs


def refit_reader(problem: Problem, plan: Plan) -> None:
    """Add to a plan the best weights for the inputs that it leaves a layer."""
    wrapper = problem.wrapper
    kept = wrapper.weight_mask & plan.kept(wrapper.ref)
    mask = matrices(wrapper, wrapper.outputs_first(kept))
    columns = mask.any(1)
    inputs = int(columns.sum(1).max())
    weight = problem.on_columns(columns, problem.ridge(0, inputs))
    ridge = problem.ridge(problem.error(weight), inputs)
    weight = problem.on_columns(columns, ridge)
    if not mask.equal(columns[:, None] & mask.any(2, keepdim=True)):
        weight = problem.on_mask(mask, ridge, weight, _MASKED_STEPS)
    elif problem.rectified and len(columns) == 1:
        weight = refine(problem, weight, columns, ridge)
    problem.write(weight, plan)
