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
from nni_compress.pruners.base import Pruner
from nni_compress.pruners.regrowth import RegrowingUpdater
from nni_compress.pruners.updater import MaskUpdater


class AGPPruner(Pruner):
    """Raises the sparsity during training, with any masker (Zhu and Gupta, 2017).

    The target is `final + (initial - final) * (1 - progress)^3`. An entry with `end_epoch` follows
    `update_epoch`; one with `end_step` counts the optimizer's steps. It takes the keywords of
    `Pruner`, too.

    Args:
        regrow: Let cut weights train freely between updates, so that they may come back. The masks
            are enforced from the last update on.
        schedule: A function from the epoch or step to the sparsity, in place of the cubic one.
            An entry's `final_sparsity` is then optional, and acts as an upper limit.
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
        """Return the sparsity that an entry's layers should have at this epoch or step."""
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

    def _make_updater(self, *args: Any, **kwargs: Any) -> MaskUpdater:
        if not self.regrow:
            return super()._make_updater(*args, **kwargs)
        return RegrowingUpdater(
            *args, update_time=self._update_time, is_growing=self._is_growing, **kwargs
        )

    def _update_time(self, config: Mapping[str, Any]) -> int:
        start, _, frequency = _timing(config)
        latest = schedules.latest_update(self._now(config), start, frequency)
        return min(latest, _last_update(config))

    def _is_growing(self, config: Mapping[str, Any]) -> bool:
        return self._now(config) < _last_update(config)


def _unit(config: Mapping[str, Any]) -> str:
    return "step" if "start_step" in config or "end_step" in config else "epoch"


def _timing(config: Mapping[str, Any]) -> tuple[int, int | None, int]:
    """Return an entry's start, end and frequency, in epochs or steps as the entry gives them."""
    unit = _unit(config)
    return config.get(f"start_{unit}", 0), config.get(f"end_{unit}"), config.get("frequency", 1)


def _last_update(config: Mapping[str, Any]) -> int:
    """Return the epoch or step of an entry's last update."""
    start, end, frequency = _timing(config)
    return schedules.final_update(start, end or 0, frequency)


AGP_Pruner = AGPPruner
