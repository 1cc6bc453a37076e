"""Updating masks when they fall due: gather the statistics, make a plan, and only then write it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch.optim import Optimizer

from nni_compress.calibration.data import Calibration
from nni_compress.config import values
from nni_compress.errors import listing, warn
from nni_compress.execution import steps
from nni_compress.execution.ranks import Ranks
from nni_compress.execution.sharding import reshard
from nni_compress.layers.routers import set_skipping, skipping_masked_experts
from nni_compress.maskers.plan import Outcome, Plan, Scope, scored
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.pruners.binding import Binding
from nni_compress.pruners.mask_set import MaskSet
from nni_compress.pruners.planning import agreed_plan
from nni_compress.pruners.report import PruningReport, report_layer, skipped_layers
from nni_compress.pruners.watcher import EarlyStatistics, TrainingWatcher
from nni_compress.support.interrupts import uninterrupted

Config = Mapping[str, Any]

_log = logging.getLogger(__name__)


class Schedule(Protocol):
    """What an updater needs of its pruner: the clock, and the target at that time."""

    epoch: int
    step: int
    statistics_batch_num: int
    optimizer: Optimizer | None

    def compute_target_sparsity(self, config: Config) -> float: ...


class Update(NamedTuple):
    """Identifies a mask update. A scope is due whenever its update differs from its last one.

    Attributes:
        time: Tells apart updates that have the same sparsity. It is 0 where those don't occur.
    """

    sparsity: float
    time: int = 0


@dataclass(frozen=True)
class Progress:
    """The latest mask update of one layer, and what came of it."""

    update: Update = Update(0.0)  # noqa: RUF009, it is immutable
    outcome: Outcome | None = None


class MaskUpdater:
    """Keeps a model's masks in step with a pruner's targets.

    The model's guards hold a reference to it, so a schedule goes on even if the user drops the
    pruner.

    Args:
        final_sparsity: Returns the sparsity at which an entry's schedule ends.
        on_start: Called once, before the first masks are written or loaded.

    Attributes:
        calibration: Where statistics come from. If it is None, they come from training.
        scopes: The scopes that are still ours. A later pruner may take layers over.
        progress: An entry for each selected layer, and for each other that needs statistics.
        early: The statistics from steps before the start, while those are being collected.
    """

    def __init__(
        self,
        schedule: Schedule,
        binding: Binding,
        masks: MaskSet,
        ranks: Ranks,
        *,
        final_sparsity: Callable[[Config], float],
        on_start: Callable[[], None],
    ) -> None:
        self.schedule, self.binding, self.masks, self.ranks = schedule, binding, masks, ranks
        self._final_sparsity, self._on_start = final_sparsity, on_start
        self.calibration: Calibration | None = None
        self.is_started = False
        self.early: EarlyStatistics | None = None
        self.scopes = binding.scopes
        self.progress = dict.fromkeys([*binding.wrappers, *scored(self.scopes)], Progress())
        self.watcher = TrainingWatcher(binding, schedule.optimizer, ranks, self._after_step)
        masks.updater = self

    def collect_early(self) -> None:
        """Collect statistics from now on, so that the first update can cut at once."""
        if self.binding.masker.statistics:
            window = self.schedule.statistics_batch_num
            self.early = EarlyStatistics(self.watcher, scored(self.scopes), window)
            steps.listen(self.watcher)

    def start(self) -> None:
        """Take over the selected tensors, and begin to follow the optimizer's steps."""
        if not self.is_started:
            self.is_started, self.early = True, None
            self.masks.take_over(wrapper.ref for wrapper in self.binding.wrappers)
            steps.listen(self.watcher)
            for router in self.binding.routers:
                set_skipping(router, True)
            self._on_start()

    def stop(self) -> None:
        """Leave the zeros in place, and remove every hook."""
        reshard(self.binding.model)
        self.masks.release()
        self.calibration = None
        self.watcher.stream.stop(self.progress)
        steps.unlisten(self.watcher)

    def update(self) -> None:
        """Carry out every update that is due and has its statistics. An error changes nothing."""
        due = self.due_scopes()
        if self.early is not None:
            self.early.hand_over(scored(due) if self.calibration is None else ())
        observed = scored(due) if self.binding.masker.statistics else []
        if observed and self.calibration is not None:
            self.watcher.stream.stop(observed)
        elif observed:
            due = [scope for scope in due if self.has_statistics(scope)]
        updates = {scope: self.update_of(scope) for scope in due}
        plan = self._plan(updates) if updates else Plan()

        self.start()
        with uninterrupted() if plan.outcomes else nullcontext():
            if plan.outcomes:
                self._write(plan)
            for scope, update in updates.items():
                if scope.wrappers[0] in plan.outcomes:  # otherwise the masker wasn't ready
                    self.watcher.stream.stop(scope.scored)
                    for wrapper in scope.wrappers:
                        self.progress[wrapper] = Progress(update, plan.outcomes[wrapper])
        if plan.outcomes:
            names = listing(wrapper.label for wrapper in plan.outcomes)
            _log.info("updated the masks of %s at step %d", names, self.schedule.step)
        if observed and self.calibration is None:
            self.watcher.start(scored(self.due_scopes()))

    def target(self, config: Config) -> float:
        """Return the checked sparsity that an entry's layers should have now."""
        name = f"the target sparsity at epoch {self.schedule.epoch}, step {self.schedule.step}"
        target = self.schedule.compute_target_sparsity(config)
        return float(values.check(target, values.SHARE, name=name))

    def update_of(self, scope: Scope) -> Update:
        """Return the update that a scope should have had by now. Its lowest target counts."""
        configs = {id(wrapper.config): wrapper.config for wrapper in scope.wrappers}.values()
        target = min(map(self.target, configs))
        # A masker that takes no sparsity is due once, although its target stays 0.
        return Update(target, 0 if self.binding.masker.planner.takes_sparsity else 1)

    def due_scopes(self) -> list[Scope]:
        return [s for s in self.scopes if self.update_of(s) != self.progress[s.wrappers[0]].update]

    def has_statistics(self, scope: Scope) -> bool:
        """Tell whether training has given enough steps of statistics to all a scope's layers."""
        counts = (self.watcher.batches(wrapper) or 0 for wrapper in scope.scored)
        return all(count >= self.schedule.statistics_batch_num for count in counts)

    def forget_lost_layers(self) -> None:
        """Stop updating the tensors that another pruner took over, or that were finalized."""
        owned = [wrapper for wrapper in self.binding.wrappers if self.masks.owns(wrapper.ref)]
        self.scopes = self.binding.scopes_of(owned)
        self.watcher.stream.stop(self.progress.keys() - scored(self.scopes))
        if not self.scopes:
            steps.unlisten(self.watcher)

    def report(self) -> PruningReport:
        model, wrappers, unfinished = self.binding.model, self.binding.wrappers, self._unfinished()
        shared = {
            w: self.update_of(scope).sparsity for scope in self.scopes for w in scope.wrappers
        }
        rows = []
        for wrapper in wrappers:
            asked = self.target(wrapper.config)
            notes = [unfinished[wrapper]] if wrapper in unfinished else []
            if shared.get(wrapper, asked) < asked:
                notes.append(f"coupled to a layer with a target of {shared[wrapper]:.1%}")
            rows.append(report_layer(model, wrapper, asked, self.progress[wrapper].outcome, notes))
        return PruningReport(tuple(rows), skipped_layers(model, wrappers))

    def warn_if_unfinished(self) -> None:
        if unfinished := self._unfinished():
            warn(
                f"pruning of {listing(wrapper.label for wrapper in unfinished)} is unfinished: "
                f"{next(iter(unfinished.values()))}; the sparsity reached is "
                f"{self.report().sparsity:.1%}"
            )

    def _unfinished(self) -> dict[Wrapper, str]:
        """Return the layers whose masks aren't final, each with the reason."""
        reasons, due = {}, self.due_scopes()
        for scope in self.scopes:
            final = min(self._final_sparsity(wrapper.config) for wrapper in scope.wrappers)
            if not self.is_started:
                reason = "compress() wasn't called"
            elif scope in due and self.binding.masker.statistics:
                reason = (
                    f"still waiting for statistics from {self.schedule.statistics_batch_num} "
                    "optimizer step(s), or from calibration batches given to compress()"
                )
            elif scope in due:
                reason = "the masker wasn't ready"
            elif self.update_of(scope).sparsity < final:
                reason = f"the schedule goes on to {final:.1%}"
            else:
                continue
            reasons.update(dict.fromkeys(scope.wrappers, reason))
        return reasons

    def _after_step(self) -> None:
        if self.early is not None:
            self.early.after_step()
        else:
            self.schedule.step += 1
            self.update()

    def _plan(self, updates: Mapping[Scope, Update]) -> Plan:
        reshard(self.binding.model)
        self.masks.apply(only_enforced=True)  # so that the masker sees zeros where masks say so
        targets = {scope: update.sparsity for scope, update in updates.items()}
        is_stale = self.watcher.is_following
        with skipping_masked_experts(self.binding.routers):
            return agreed_plan(
                self.binding, targets, self.calibration, self.ranks, is_stale=is_stale
            )

    def _write(self, plan: Plan) -> None:
        self.masks.write(plan)
