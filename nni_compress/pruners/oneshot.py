"""One-shot pruners, which prune in a single step. Each also takes the keywords of `Pruner`."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import nn
from torch.optim import Optimizer

from nni_compress.config.entries import ConfigList
from nni_compress.errors import ConfigError
from nni_compress.pruners.base import Pruner


class OneshotPruner(Pruner):
    """Prunes to the target sparsity in one step, with the masker given as `pruning_algorithm`."""

    def __init__(
        self,
        model: nn.Module,
        config_list: ConfigList,
        pruning_algorithm: str | type = "level",
        optimizer: Optimizer | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            model, config_list, optimizer, pruning_algorithm=pruning_algorithm, **kwargs
        )


class Preset(OneshotPruner):
    """The base of the one-shot pruners that always use one masker, named by `algorithm`."""

    algorithm: ClassVar[str]

    def __init__(
        self,
        model: nn.Module,
        config_list: ConfigList,
        optimizer: Optimizer | None = None,
        **kwargs: Any,
    ) -> None:
        if "pruning_algorithm" in kwargs:
            raise ConfigError(
                f"{type(self).__name__} always uses {self.algorithm!r}; to choose a "
                "pruning_algorithm, use OneshotPruner"
            )
        super().__init__(model, config_list, self.algorithm, optimizer, **kwargs)


class LevelPruner(Preset):
    """Cuts the weights of the smallest magnitude."""

    algorithm = "level"


class L1FilterPruner(Preset):
    """Cuts the filters with the smallest L1 norm."""

    algorithm = "l1"


class L2FilterPruner(Preset):
    """Cuts the filters with the smallest Euclidean norm."""

    algorithm = "l2"


class FPGMPruner(Preset):
    """Cuts the filters with the smallest total distance to the other filters of their layer."""

    algorithm = "fpgm"


class _StatisticsPreset(Preset):
    """Given an optimizer, it also watches the steps before `compress`, as NNI's pruners do."""

    def __init__(
        self, model: nn.Module, config_list: ConfigList, optimizer: Optimizer | None, **kwargs: Any
    ) -> None:
        super().__init__(model, config_list, optimizer, **kwargs)
        if optimizer is not None:
            self._updater.collect_early()


class TaylorFOWeightFilterPruner(_StatisticsPreset):
    """Cuts the filters with the smallest `sum (weight * gradient)^2`."""

    algorithm = "taylorfo"

    def __init__(
        self,
        model: nn.Module,
        config_list: ConfigList,
        optimizer: Optimizer | None = None,
        statistics_batch_num: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            model, config_list, optimizer, statistics_batch_num=statistics_batch_num, **kwargs
        )


class _ActivationPreset(_StatisticsPreset):
    def __init__(
        self,
        model: nn.Module,
        config_list: ConfigList,
        optimizer: Optimizer | None = None,
        activation: str = "relu",
        statistics_batch_num: int = 1,
        **kwargs: Any,
    ) -> None:
        kwargs |= {"activation": activation, "statistics_batch_num": statistics_batch_num}
        super().__init__(model, config_list, optimizer, **kwargs)


class ActivationAPoZRankFilterPruner(_ActivationPreset):
    """Cuts the filters whose activations are zero most often."""

    algorithm = "apoz"


class ActivationMeanRankFilterPruner(_ActivationPreset):
    """Cuts the filters with the lowest mean activation."""

    algorithm = "mean_activation"
