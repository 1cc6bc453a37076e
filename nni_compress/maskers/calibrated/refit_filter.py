"""Our best masker of channels and heads: cut what the next layer can best do without."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nni_compress.calibration.problem import STATISTICS, LayerProblem, build_problem
from nni_compress.execution.tensors import TensorRef, join
from nni_compress.graph.groups import Member, Role
from nni_compress.layers.adapter import (
    weights_of,
)
from nni_compress.maskers.base import Replay, StructuredWeightMasker
from nni_compress.maskers.filter_scope import FilterScope, SelectedGroup
from nni_compress.maskers.norm import filter_norms
from nni_compress.maskers.plan import Plan, Scope, scored
from nni_compress.maskers.registry import register_masker
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.solvers.elimination import elimination_costs
from nni_compress.solvers.linalg import damped_inverse
from nni_compress.solvers.rectified import rectified_ridge
from nni_compress.solvers.ridge import ridge_on_columns, ridge_on_mask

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
    statistics = STATISTICS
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
        return self._readers[ref] if self._readers[ref].is_matrix and not ref.is_tied else None

    def _plan(self, targets: Mapping[Scope, float], replay: Replay) -> Plan:
        scopes = {scope: s for scope, s in targets.items() if isinstance(scope, ReadScope)}
        self._costs, plan = {}, Plan()
        # With one reader, the choice is made on the way, from the pruned model's own statistics.
        # Otherwise it takes a pass of its own, to hear from all readers first.
        early = [scope for scope in scopes if len(scope.readers) != 1]
        for reader in replay(scored(early), None):
            self.add_costs(build_problem(reader), early)
        for scope in early:
            plan.include(scope.plan(scopes[scope]))

        for layer in replay(scored(scopes), plan):
            problem = build_problem(layer)
            for scope in scopes:
                if scope not in early and scope.readers[0][1] is layer:
                    self.add_costs(problem, [scope])
                    plan.include(scope.plan(scopes[scope]))
            refit_reader(layer, problem, plan)
        for scope in scopes:
            if scope.wrappers[0] not in plan.outcomes:  # the data never reached its reader
                plan.include(scope.plan(scopes[scope]))
        return plan

    def add_costs(self, problem: LayerProblem, scopes: list[ReadScope]) -> None:
        """Add to the filters' scores what losing them costs one reader."""
        for selected, reader, member in (each for scope in scopes for each in scope.readers):
            if reader is problem.layer:
                per_unit = unit_costs(problem, selected, member)
                for wrapper, own in selected.selected:
                    self._costs[wrapper] = self._costs.get(wrapper, 0) + per_unit[own.units]


def unit_costs(problem: LayerProblem, selected: SelectedGroup, member: Member) -> Tensor:
    """Return what losing each unit costs one reader, as a share of its outputs' variance."""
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


def refit_reader(reader: Wrapper, problem: LayerProblem, plan: Plan) -> None:
    """Add to a plan the reader's best weights for the inputs that the plan leaves it."""
    mask = reader.as_matrices(reader.outputs_first(reader.weight_mask & plan.kept(reader.ref)))
    keep, system = mask.any(1), (problem.hessian, problem.cross, problem.prior)
    inputs = int(keep.sum(1).max())
    # A first fit tells how large the error is, and that sets the ridge of the second.
    weight = ridge_on_columns(*system, problem.ridge(0, inputs), keep)
    ridge = problem.ridge(problem.error(weight), inputs)
    weight = ridge_on_columns(*system, ridge, keep)
    shift: Tensor | float = 0
    if not mask.equal(keep[:, None] & mask.any(2, keepdim=True)):  # single weights are cut too
        weight = ridge_on_mask(*system, ridge, mask, start=weight, steps=_MASKED_STEPS)
    elif problem.rectified and reader.groups == 1:
        weight, shift = _refit_through_relu(problem, weight, keep[0].nonzero().flatten(), ridge)
    plan.values.update(problem.new_values(weight, shift))


def _refit_through_relu(
    problem: LayerProblem, weight: Tensor, columns: Tensor, ridge: float
) -> tuple[Tensor, Tensor]:
    """Run `rectified_ridge` on the kept columns, scaled and centred as the problem is."""
    samples, has_intercept = problem.rectified, problem.intercept is not None
    x = torch.cat([each.patches[:, columns] for each in samples])
    targets = torch.cat([each.targets for each in samples])
    if has_intercept:
        x -= problem.input_mean[0, columns]
        targets -= problem.target_mean[0]
    refitted, shift = rectified_ridge(
        x.div_(problem.scale[0, columns]),
        targets,
        torch.cat([each.slack for each in samples]),
        problem.hessian[0][columns][:, columns],
        problem.prior[0][:, columns],
        ridge,
        start=weight[0][:, columns],
        has_intercept=has_intercept,
    )
    return torch.zeros_like(weight).index_copy_(2, columns, refitted[None]), shift
