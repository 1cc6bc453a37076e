"""Following the user's training loop: counting its steps, and collecting statistics from them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from nni_compress.calibration.hook_stream import HookStream
from nni_compress.errors import listing
from nni_compress.execution.precision import at_least_float32
from nni_compress.execution.ranks import Ranks
from nni_compress.execution.sharding import full_tensor
from nni_compress.execution.steps import Step, StepListener, parameter_ids
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.pruners.binding import Binding


class TrainingWatcher(StepListener):
    """Commits statistics and calls `on_step` after each step of the pruner's optimizer.

    That is the optimizer that the pruner was given, or else the first one that updates a pruned
    tensor. Any other that shares parameters with it, such as a wrapper, counts as the same.

    What the hooks observe during a step is first staged, and then committed (added to the running
    statistics) when the step ends. It is merged over the ranks at each step, so that every rank's
    state is complete.

    Attributes:
        has_seen_data: Whether any step has fed the statistics that are being collected.
        is_following: Whether this rank has run out of batches and only follows the other ranks'
            steps. Its weights are then out of date.
    """

    def __init__(
        self,
        binding: Binding,
        optimizer: Optimizer | None,
        ranks: Ranks,
        on_step: Callable[[], None],
    ) -> None:
        self.stream = HookStream(binding.model, binding.masker.statistics, training=True)
        self.ranks = ranks
        self.has_seen_data = self.is_following = False
        self._wrappers, self._optimizer, self._on_step = binding.wrappers, optimizer, on_step

    def start(self, wrappers: Sequence[Wrapper]) -> None:
        """Collect fresh statistics for these wrappers from the coming steps."""
        if any(wrapper not in self.stream.hooks for wrapper in wrappers):
            self.has_seen_data = False
            self.stream.start(wrappers)

    def batches(self, wrapper: Wrapper) -> int | None:
        """Return the number of steps in a wrapper's statistics, or None if it isn't hooked."""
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
        if not self._is_ours(step):
            # Another optimizer's gradients are committed at once. If they stayed staged, a
            # checkpoint before our optimizer's next step would lack them.
            for hook in self.stream.hooks.values():
                if hook.sources == {"gradient"} and step.owns(hook.layer.ref.tensor):
                    hook.commit(hook.take_staged())
        elif step.overflowed:
            self.stream.discard()
        else:
            self._count_step()

    def follow_step(self) -> None:
        """Count a step that only other ranks make, and join its collective operations."""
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

    def _is_ours(self, step: Step) -> bool:
        if self._optimizer is None and any(step.owns(w.ref.tensor) for w in self._wrappers):
            self._optimizer = step.optimizer
        return self._optimizer is not None and (
            step.optimizer is self._optimizer
            or not step.parameter_ids.isdisjoint(parameter_ids(self._optimizer))
        )


class EarlyStatistics:
    """Keeps the statistics of the latest `window` whole steps from before pruning starts.

    Older ones are dropped, since they describe weights that training has changed since.
    """

    def __init__(self, watcher: TrainingWatcher, wrappers: Sequence[Wrapper], window: int) -> None:
        self._watcher, self._wrappers, self._window = watcher, wrappers, window
        self._complete: dict[Wrapper, dict[str, Any]] = {}
        watcher.start(wrappers)

    def after_step(self) -> None:
        if all((self._watcher.batches(wrapper) or 0) >= self._window for wrapper in self._wrappers):
            for wrapper in self._wrappers:
                states = {name: each.state_dict() for name, each in wrapper.statistics.items()}
                self._complete[wrapper] = {"batches": self._window, "statistics": states}
            self._watcher.stream.stop(self._wrappers)
            self._watcher.stream.start(self._wrappers)

    def hand_over(self, wanted: Collection[Wrapper]) -> None:
        """Give the watcher the latest complete statistics of these wrappers, and drop the rest."""
        if self._complete:
            self._watcher.restore({w: self._complete[w] for w in wanted}, has_seen_data=True)
        else:
            self._watcher.stream.discard()
            self._watcher.stream.stop(set(self._wrappers).difference(wanted))
