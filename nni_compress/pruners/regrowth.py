"""Mask updates after which cut weights go on training, so that they can come back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from nni_compress.maskers.plan import Plan, Scope
from nni_compress.pruners.updater import Config, MaskUpdater, Update


class RegrowingUpdater(MaskUpdater):
    """Ranks all weights anew at each update, and enforces the masks only from the last one on.

    If the model was traced, scopes share tensors, and one's masks can't be renewed without the
    others'. All scopes are then updated together.

    Args:
        update_time: Returns the epoch or step of an entry's latest update.
        is_growing: Tells whether an entry's last update is still to come.
    """

    def __init__(
        self,
        *args: Any,
        update_time: Callable[[Config], int],
        is_growing: Callable[[Config], bool],
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._update_time, self._is_growing = update_time, is_growing
        self._are_coupled = self.binding.groups is not None

    def update_of(self, scope: Scope) -> Update:
        target = super().update_of(scope).sparsity
        time = max(self._update_time(wrapper.config) for wrapper in scope.wrappers)
        return Update(target, time if target else 0)

    def due_scopes(self) -> list[Scope]:
        due = super().due_scopes()
        if due and self._are_coupled:
            return [scope for scope in self.scopes if self.update_of(scope).sparsity]
        return due

    def has_statistics(self, scope: Scope) -> bool:
        return all(map(super().has_statistics, self.due_scopes() if self._are_coupled else [scope]))

    def _plan(self, updates: Mapping[Scope, Update]) -> Plan:
        with self.masks.hidden():
            return super()._plan(updates)

    def _write(self, plan: Plan) -> None:
        growing = [w for w in self.binding.wrappers if self._is_growing(w.config)]
        if self._are_coupled:
            renewed = set(self.masks.guards)
            unenforced = set(plan.masks) if growing else set()
        else:
            renewed = {ref for w in plan.outcomes for ref in (w.ref, w.bias_ref) if ref}
            unenforced = {ref for w in growing for ref in (w.ref, w.bias_ref) if ref}
        self.masks.clear(renewed)
        self.masks.write(plan, unenforced)
