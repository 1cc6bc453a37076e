"""Network slimming: train with a penalty on BatchNorm's scales, then cut the smallest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nni_compress.config import values
from nni_compress.config.entries import ConfigList
from nni_compress.execution import steps
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.pruners.oneshot import Preset


class _L1Penalty(steps.StepListener):
    """Adds the gradient of `strength * sum |scale|` before each optimizer step."""

    def __init__(self, wrappers: Sequence[Wrapper], strength: float) -> None:
        self._wrappers, self._strength = wrappers, strength

    def before_update(self, step: steps.Step) -> None:
        for wrapper in self._wrappers:
            scale = wrapper.ref.tensor
            if scale.grad is not None and step.owns(scale):
                scale.grad.add_(scale.detach().sign() * (self._strength * step.gradient_scale))


class SlimPruner(Preset):
    """Cuts the channels with the smallest BatchNorm scale, ranked over all selected layers.

    Args:
        penalty: The strength of an L1 penalty. Until `compress` is called, each optimizer step
            trains as if the loss had the term `penalty * sum |scale|`, which drives the scales of
            unimportant channels to zero.
    """

    algorithm = "slim"

    def __init__(
        self,
        model: nn.Module,
        config_list: ConfigList,
        optimizer: Optimizer | None = None,
        *,
        penalty: float = 0.0,
        global_sort: bool = True,
        **kwargs: Any,
    ) -> None:
        strength = values.check(penalty, values.number(0), "penalty")
        super().__init__(model, config_list, optimizer, global_sort=global_sort, **kwargs)
        self._penalty = _L1Penalty(self.get_modules_wrapper(), strength)
        if strength:
            steps.listen(self._penalty)

    def _end_preparation(self) -> None:
        steps.unlisten(self._penalty)
