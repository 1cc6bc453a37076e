"""Following the user's training loop: counting its steps, and collecting statistics from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nni_compress.calibration.hook_stream import HookStream
from nni_compress.calibration.statistic import StatisticKinds
from nni_compress.errors import listing
from nni_compress.execution.precision import at_least_float32
from nni_compress.execution.ranks import Ranks
from nni_compress.execution.sharding import full_tensor
from nni_compress.execution.steps import Step, StepListener, parameter_ids
from nni_compress.maskers.wrapper import Wrapper


class TrainingWatcher(StepListener):
    """Calls `on_step` after each step of the optimizer that sets the pace.

    That is the given optimizer, or else the first one seen to update a pruned tensor. Any other
    that shares parameters with it, such as a wrapper or a successor, counts as the same.

    Statistics are merged over the ranks at each step that collects them, so that any rank's state
    is the whole state.

    Attributes:
        is_following: Whether this rank has no batches left, and so has stale weights.
    """

    def __init__(
        self,
        model: nn.Module,
        wrappers: Sequence[Wrapper],
        kinds: StatisticKinds,
        optimizer: Optimizer | None,
        ranks: Ranks,
        on_step: Callable[[], None],
    ) -> None:
        self.stream = HookStream(model, kinds, training=True)
        self.ranks = ranks
        self.has_seen_data = self.is_following = False
        self._wrappers, self._optimizer, self._on_step = wrappers, optimizer, on_step

    def start(self, wrappers: Sequence[Wrapper]) -> None:
        """Collect fresh statistics for these wrappers from the coming steps."""
        if any(wrapper not in self.stream.hooks for wrapper in wrappers):
            self.has_seen_data = False
            self.stream.start(wrappers)

    def batches(self, wrapper: Wrapper) -> int | None:
        """From how many steps a wrapper has statistics. None if none are being collected."""
        hook = self.stream.hooks.get(wrapper)
        return None if hook is None else hook.batches

    def restore(self, layers: Mapping[Wrapper, Mapping[str, Any]], has_seen_data: bool) -> None:
        """Load each layer's stored statistics, and go on collecting those that were unfinished."""
        self.stream.stop(self.stream.hooks)
        self.stream.start(layers)
        for wrapper, stored in layers.items():
            self.stream.hooks[wrapper].batches = stored["batches"] or 0
            for name, statistic in wrapper.statistics.items():
                if stored["statistics"].get(name):
                    statistic.load_state_dict(stored["statistics"][name])
        self.stream.stop(w for w, stored in layers.items() if stored["batches"] is None)
        self.has_seen_data = has_seen_data

    def before_update(self, step: Step) -> None:
        for hook in self.stream.observing("gradient"):
            parameter = hook.layer.ref.tensor
            if parameter.grad is not None and step.owns(parameter) and not step.overflowed:
                gradient = at_least_float32(full_tensor(parameter.grad))
                hook.observe_gradient(gradient / step.gradient_scale)

    def after_update(self, step: Step) -> None:
        if not self._sets_pace(step):
            # Its gradients count at once, or a checkpoint before the next step would lack them.
            for hook in self.stream.hooks.values():
                if hook.sources == {"gradient"} and step.owns(hook.layer.ref.tensor):
                    hook.commit(hook.take_staged())
        elif step.overflowed:
            self.stream.discard()
        else:
            self._count_step()

    def follow_step(self) -> None:
        """Take part in a step that only other ranks make."""
        self.is_following = True
        try:
            self._count_step()
        finally:
            self.is_following = False

    def _count_step(self) -> None:
        self.has_seen_data |= self.stream.commit(self.ranks)
        waiting = [hook for hook in self.stream.hooks.values() if hook.sources != {"gradient"}]
        if waiting and not self.has_seen_data:
            names = listing(hook.layer.label for hook in waiting)
            raise RuntimeError(
                f"an optimizer step saw no activation of {names}. Call the layers themselves, with "
                "gradients enabled, between steps, or give compress() calibration batches"
            )
        self._on_step()

    def _sets_pace(self, step: Step) -> bool:
        if self._optimizer is None and any(step.owns(w.ref.tensor) for w in self._wrappers):
            self._optimizer = step.optimizer
        return self._optimizer is not None and (
            step.optimizer is self._optimizer
            or not step.parameter_ids.isdisjoint(parameter_ids(self._optimizer))
        )
