"""An adapter that turns a `torch.nn.utils.prune` method, built-in or custom, into a masker."""

from __future__ import annotations

import inspect
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.utils import prune

from nni_compress.config.schedules import cut_count
from nni_compress.errors import ConfigError
from nni_compress.execution.modes import generators_of, keeping_random_state
from nni_compress.execution.torch_private import pruning_container
from nni_compress.maskers.base import WeightMasker, seed_for
from nni_compress.maskers.planner import RankingSettings
from nni_compress.maskers.wrapper import Wrapper


class TorchMethodMasker(WeightMasker):
    """Lets a `BasePruningMethod` choose among the uncut weights, in the module's own layout."""

    method: ClassVar[type[prune.BasePruningMethod]]

    def __init__(self, model: nn.Module, pruner: RankingSettings, **kwargs: Any) -> None:
        super().__init__(model, pruner)
        self._arguments = kwargs
        self.planner.takes_sparsity = "amount" in inspect.signature(self.method).parameters
        if "amount" in kwargs:
            raise ConfigError("'amount' comes from each entry's 'sparsity'; leave it out")
        try:
            self._instance(0)
        except TypeError as error:
            raise ConfigError(f"can't make {self.method.__name__} from {kwargs}: {error}") from None

    def calc_mask(
        self, sparsity: float, wrapper: Wrapper, wrapper_idx: int | None = None
    ) -> dict[str, Any]:
        weight, kept = wrapper.stored, wrapper.weight_mask
        left = self._uncut_units(kept)
        more = max(0, cut_count(len(left), sparsity) - int((~left).sum()))
        container = pruning_container(self._instance(more), wrapper.place.attribute)
        with keeping_random_state([weight]):
            for generator in generators_of([weight]):
                generator.manual_seed(seed_for(self.pruner.seed, wrapper))
            mask = container.compute_mask(weight.clone(), kept.to(weight.dtype))
        return {"weight_mask": mask}

    def _instance(self, amount: int) -> prune.BasePruningMethod:
        arguments = self._arguments | ({"amount": amount} if self.planner.takes_sparsity else {})
        return self.method(**arguments)

    def _uncut_units(self, kept: Tensor) -> Tensor:
        if getattr(self.method, "PRUNING_TYPE", None) != "structured":
            return kept.flatten()
        dim: int = self._instance(0).dim  # type: ignore[attr-defined]
        return kept.movedim(dim, 0).reshape(kept.shape[dim], -1).any(1)


def is_torch_method(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, prune.BasePruningMethod)


def adapt(method: type[prune.BasePruningMethod]) -> type[WeightMasker]:
    """Return a masker class for the method. It takes the method's name, for error messages."""
    if getattr(method, "PRUNING_TYPE", None) not in ("unstructured", "structured", "global"):
        raise ConfigError(
            f"{method.__name__} needs a PRUNING_TYPE: 'unstructured', 'structured' or 'global'"
        )
    return type(method.__name__, (TorchMethodMasker,), {"method": method})
