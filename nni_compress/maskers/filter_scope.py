"""Planning cuts of whole filters, with everything that is coupled to them.

A *group* is a set of channels that are coupled across layers, and its *members* are the tensor axes
along which they lie. A *unit* is what must be cut as a whole, such as a channel or an attention
head. A *pinned* unit can't be cut.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nni_compress.config.schedules import cut_count
from nni_compress.execution.sharding import full_tensor
from nni_compress.graph.groups import EXPERTS, Group, Member, Role
from nni_compress.maskers.plan import Outcome, Plan, Score, checked_scores
from nni_compress.maskers.selection import Candidates, Source, select
from nni_compress.maskers.wrapper import Wrapper


@dataclass(eq=False)
class SelectedGroup:
    """A group, with the layers in it that the config selects, each paired with its member."""

    group: Group
    selected: list[tuple[Wrapper, Member]]

    @property
    def wrappers(self) -> list[Wrapper]:
        return list(dict.fromkeys(wrapper for wrapper, _ in self.selected))

    def units(self) -> Tensor:
        """Return a flag for each unit: whether a selected layer has channels in it."""
        flags = torch.zeros(self.group.size + 1, dtype=torch.bool)
        for _, member in self.selected:
            flags[member.units] = True
        return flags[:-1]

    def alive(self) -> Tensor:
        """Return a flag for each unit: whether it is still uncut.

        A unit is uncut if a selected layer has weights left in it, or if no selected layer has
        channels in it.
        """
        flags = [
            member.any_per_unit(_alive_channels(wrapper, member), self.group.size)
            for wrapper, member in self.selected
        ]
        return torch.stack([*flags, ~self.units()]).any(0)

    def scores(self, score: Score, *, normalize: bool) -> Tensor:
        """Return the mean score of each unit's filters, over all selected layers."""
        sums = torch.zeros(self.group.size + 1, dtype=torch.float64)
        counts = torch.zeros_like(sums)
        for wrapper, member in self.selected:
            alive = _alive_channels(wrapper, member)
            scores = checked_scores(score, wrapper, member.units.shape, alive).cpu().double()
            scale = scores[alive & scores.isfinite()].abs().mean()
            if normalize and scale > 0:
                scores = scores / scale
            # Channels of other groups have the unit -1, and go to the extra slot at the end.
            slots = member.units % len(sums)
            sums.index_add_(0, slots, torch.where(alive, scores, 0))
            counts.index_add_(0, slots, torch.ones_like(scores))
        return (sums / counts.clamp(min=1))[:-1]

    def eligible(self, scores: Tensor, alive: Tensor) -> Tensor:
        """Return a flag for each unit: whether it may be cut now.

        Units that are pinned or already cut are excluded. So is a layer's best remaining unit, if
        the layer could otherwise lose all its filters; and the best of the experts that a router
        can't do without.
        """
        safe = self.group.pinned & alive
        for member in self.group.members:
            if member.role is Role.PRODUCES and (member.units >= 0).all():
                own = member.units.unique()
                own = own[alive[own]].flip(0)  # in a tie the last is kept, as in `select`
                if len(own) and not safe[own].any():
                    safe[own[scores[own].argmax()]] = True
        for part in self.group.parts if self.group.least else ():
            own = part[alive[part]]
            safe[own[scores[own].argsort(stable=True)[-self.group.least :]]] = True
        return alive & ~safe & self.units()

    def step(self, round_to: int) -> int:
        """Return the number of which the count of kept units must be a multiple.

        The kept channels are then a multiple of `round_to`, and divide evenly among the group's
        parts.
        """
        _, member = self.selected[0]
        units = member.units[member.units >= 0]
        channels_per_unit = int((units == units[0]).sum())
        round_to = 1 if self.group.unit == EXPERTS else round_to
        per_part = len(self.group.parts) * self.group.multiple
        return math.lcm(round_to // math.gcd(round_to, channels_per_unit), per_part)


def _alive_channels(wrapper: Wrapper, member: Member) -> Tensor:
    mask = wrapper.mask_of(member.ref)
    if mask is None:
        return torch.ones(len(member.units), dtype=torch.bool)
    return member.axis.first(full_tensor(mask)).reshape(len(member.units), -1).any(1).cpu()


@dataclass(eq=False)
class FilterScope:
    """A `Scope` of filters: the groups that are planned together.

    It holds one group, or several that share a layer, or with `global_sort` all the groups of a
    config entry.
    """

    groups: list[SelectedGroup]
    score: Score
    normalize: bool = True
    round_to: int = 1
    global_sort: bool = False

    @property
    def wrappers(self) -> list[Wrapper]:
        return list(dict.fromkeys(w for group in self.groups for w in group.wrappers))

    @property
    def scored(self) -> list[Wrapper]:
        free = (group for group in self.groups if not group.group.pinned.all())
        return list(dict.fromkeys(wrapper for group in free for wrapper in group.wrappers))

    def plan(self, sparsity: float) -> Plan:
        rankings = [_Ranking(group, self.score, self.normalize) for group in self.groups]
        pooled = [ranking for ranking in rankings if self.global_sort and ranking.eligible.any()]
        counts = {ranking: cut_count(ranking.size, sparsity) for ranking in rankings}
        if len(pooled) > 1:
            counts.update(zip(pooled, _global_counts(pooled, sparsity), strict=True))
        plan = Plan()
        for ranking, count in counts.items():
            keep, notes = ranking.choose(count, self.round_to)
            if len(pooled) > 1 and ranking in pooled:
                notes.insert(0, "ranked globally")
            plan.include(plan_for(ranking.selected, keep, notes))
        return plan


def plan_for(selected: SelectedGroup, keep: Tensor, notes: list[str]) -> Plan:
    """Return a plan that cuts, across the group's parameters, the units where `keep` is False."""
    group, plan = selected.group, Plan()
    for member in group.members:
        tensor = member.ref.tensor
        channels = member.per_channel(keep | group.pinned, elsewhere=True)
        # A norm would still see what is only carried, such as position embeddings.
        is_masked = isinstance(tensor, nn.Parameter) and (
            group.spans or member.role is not Role.CARRIES
        )
        if is_masked and not channels.all():
            plan.cut(member.ref, member.axis.spread(channels, tensor.shape))
    for wrapper, member in selected.selected:
        own = member.units[member.units >= 0].unique()
        plan.outcomes[wrapper] = Outcome(int((~keep[own]).sum()), len(own), group.unit, notes)
    return plan


class _Ranking:
    """A group's scores at one mask update."""

    def __init__(self, selected: SelectedGroup, score: Score, normalize: bool) -> None:
        self.selected, self.group = selected, selected.group
        self.alive = selected.alive()
        self.scores = torch.zeros(self.group.size)
        if not self.group.pinned.all():
            self.scores = selected.scores(score, normalize=normalize)
        self.eligible = selected.eligible(self.scores, self.alive)
        self.size = int(selected.units().sum())
        self.already = self.group.size - int(self.alive.sum())

    def source(self, units: Tensor | slice = slice(None)) -> Source:
        candidates = Candidates(self.scores[units], self.eligible[units])
        return Source(len(candidates.scores), lambda: candidates)

    def choose(self, count: int, round_to: int) -> tuple[Tensor, list[str]]:
        """Return which units to keep when `count` should be cut, and notes on any difference."""
        group, notes = self.group, []
        if count < self.already:
            notes.append("earlier cuts stay")
        possible = len(group.parts) * int((self.eligible | ~self.alive)[group.parts].sum(1).min())
        if count > possible:
            notes += list(group.pins) or [_least_note(group)]
            count = possible
        step = self.selected.step(round_to)
        rounded = max(0, group.size - math.ceil((group.size - count) / step) * step)
        if rounded < count:
            parts = len(group.parts)
            if step != parts * group.multiple:
                notes.append(f"round_to={round_to}")
            elif group.multiple > 1:
                notes.append(f"{parts} parts each keep the same multiple of {group.multiple}")
            else:
                notes.append(f"{parts} parts stay equal")

        keep = self.alive.clone()
        for part in group.parts:
            more = rounded // len(group.parts) - int((~self.alive[part]).sum())
            keep[part] &= next(select([self.source(part)], max(0, more)))
        return keep, notes


def _least_note(group: Group) -> str:
    needed = group.least * len(group.parts)
    return f"the router needs {needed} experts" if needed else "one filter always stays"


def _global_counts(rankings: list[_Ranking], sparsity: float) -> list[int]:
    """Rank the groups together, and return how many units each loses, earlier cuts included."""
    wanted = cut_count(sum(ranking.size for ranking in rankings), sparsity)
    more = max(0, wanted - sum(ranking.already for ranking in rankings))
    survivors = select([ranking.source() for ranking in rankings], more)
    counts = []
    for ranking, mask in zip(rankings, survivors, strict=True):
        # If all of a group's eligible units are chosen, ask for the whole group. `choose` then
        # lowers the count again, and adds a note on why the rest can't be cut.
        is_exhausted = more > 0 and not (mask & ranking.eligible).any()
        counts.append(ranking.group.size if is_exhausted else ranking.already + int((~mask).sum()))
    return counts
