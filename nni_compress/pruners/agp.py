"""Automated gradual pruning."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from nni_compress.config import schedules, values
from nni_compress.config.entries import GRADUAL_KEYS, ConfigList, Entry, with_sparsity
from nni_compress.errors import ConfigError
from nni_compress.maskers.base import WeightMasker
from nni_compress.maskers.plan import Plan, Scope
from nni_compress.pruners.base import Pruner


class AGPPruner(Pruner):
    """Raises the sparsity during training, with any masker (Zhu and Gupta, 2017).

    The target is `final + (initial - final) * (1 - progress)^3`. An entry with `end_epoch` follows
    `update_epoch`; one with `end_step` counts the optimizer's steps. It takes the keywords of
    `Pruner`, too.

    Args:
        regrow: Let cut weights train freely between updates, so that they may come back. From the
            last update on, the masks hold.
        schedule: A function from the epoch or step to the sparsity, in place of the cubic. An
            entry's `final_sparsity` is then optional, and a ceiling.
    """

    config_keys: ClassVar = GRADUAL_KEYS

    def __init__(
        self,
        model: nn.Module,
        config_list: ConfigList,
        optimizer: Optimizer | None,
        pruning_algorithm: str | type = "level",
        *,
        regrow: bool = False,
        schedule: Callable[[int], float] | None = None,
        **kwargs: Any,
    ) -> None:
        self.regrow: bool = values.check(regrow, values.FLAG, "regrow")
        if schedule is not None and not callable(schedule):
            raise ConfigError(
                f"schedule is {schedule!r:.60}, but must be a function from the epoch or step "
                "to the sparsity",
                path=("schedule",),
            )
        self.schedule = schedule
        super().__init__(
            model, config_list, optimizer, pruning_algorithm=pruning_algorithm, **kwargs
        )

    def compute_target_sparsity(self, config: Mapping[str, Any]) -> float:
        """The target now, for a config entry."""
        return self._sparsity_at(self._now(config), config)

    def _sparsity_at(self, time: int, config: Mapping[str, Any]) -> float:
        start, end, frequency = _timing(config)
        if self.schedule is None:
            final = with_sparsity(dict(config), "final_sparsity")["final_sparsity"]
            initial = config.get("initial_sparsity", 0.0)
            return schedules.cubic(
                time, initial=initial, final=final, start=start, end=end or 0, frequency=frequency
            )
        if time < start:
            return 0.0
        time = schedules.latest_update(time, start, frequency)
        sparsity = self.schedule(time)
        sparsity = sparsity.item() if isinstance(sparsity, torch.Tensor) else sparsity
        share: float = values.check(sparsity, values.SHARE, "schedule", name=f"schedule({time})")
        return min(share, float(config.get("final_sparsity", 1.0)))

    def _now(self, config: Mapping[str, Any]) -> int:
        return self.step if _unit(config) == "step" else self.epoch

    def _final_sparsity(self, config: Mapping[str, Any]) -> float:
        start, end, frequency = _timing(config)
        if end is None:
            return float(config.get("final_sparsity", 0.0))
        return self._sparsity_at(schedules.final_update(start, end, frequency), config)

    def _complete_entry(self, entry: Entry, masker: WeightMasker) -> Entry:
        unit = _unit(entry)
        if unit == "step" and entry.keys() & {"start_epoch", "end_epoch"}:
            raise ConfigError("it mixes epochs and steps; use *_epoch or *_step keys, not both")
        if self.schedule is None or "pattern" in entry:
            entry = with_sparsity(entry, "final_sparsity")
        start, end, frequency = _timing(entry)
        if end is None and (self.schedule is None or self.regrow):
            raise ConfigError(
                f"'end_{unit}' is missing; add it, to say when pruning is complete",
                path=(f"end_{unit}",),
            )
        if end is not None and end < start:
            raise ConfigError(
                f"'end_{unit}' is {end}, before 'start_{unit}', which is {start}; swap them",
                path=(f"end_{unit}",),
            )
        if entry.get("initial_sparsity", 0) > entry.get("final_sparsity", 1):
            raise ConfigError(
                f"'initial_sparsity' is {entry['initial_sparsity']}, above 'final_sparsity', "
                f"which is {entry['final_sparsity']}; swap them",
                path=("initial_sparsity",),
            )
        return {"initial_sparsity": 0.0, f"start_{unit}": start, "frequency": frequency} | entry

    # With `regrow`, every update ranks all weights anew, even if the target is the same.

    def _update_time(self, config: Mapping[str, Any]) -> int:
        if not self.regrow:
            return 0
        start, _, frequency = _timing(config)
        return min(schedules.latest_update(self._now(config), start, frequency), _last(config))

    def _due_scopes(self) -> list[Scope]:
        due = super()._due_scopes()
        if due and self.regrow and self._are_coupled():
            return [scope for scope in self._scopes if self._update_of(scope)[0]]
        return due

    def _has_statistics(self, scope: Scope) -> bool:
        scopes = self._due_scopes() if self.regrow and self._are_coupled() else [scope]
        return all(Pruner._has_statistics(self, each) for each in scopes)

    def _plan(self, updates: Mapping[Scope, tuple[float, int]]) -> Plan:
        if not self.regrow:
            return super()._plan(updates)
        with self._masks.hidden():
            return super()._plan(updates)

    def _write(self, plan: Plan) -> None:
        if not self.regrow:
            super()._write(plan)
            return
        growing = [w for w in self._wrappers if self._now(w.config) < _last(w.config)]
        if self._are_coupled():
            renewed = set(self._masks.guards)
            unenforced = set(plan.masks) if growing else set()
        else:
            renewed = {ref for w in plan.outcomes for ref in (w.ref, w.bias_ref) if ref}
            unenforced = {ref for w in growing for ref in (w.ref, w.bias_ref) if ref}
        self._masks.clear(renewed)
        self._masks.write(plan, unenforced)

    def _are_coupled(self) -> bool:
        """Whether scopes share tensors, so that one's masks can't be renewed without the rest."""
        return self._groups is not None


def _unit(config: Mapping[str, Any]) -> str:
    return "step" if "start_step" in config or "end_step" in config else "epoch"


def _timing(config: Mapping[str, Any]) -> tuple[int, int | None, int]:
    unit = _unit(config)
    return config.get(f"start_{unit}", 0), config.get(f"end_{unit}"), config.get("frequency", 1)


def _last(config: Mapping[str, Any]) -> int:
    start, end, frequency = _timing(config)
    return schedules.final_update(start, end or 0, frequency)


AGP_Pruner = AGPPruner
