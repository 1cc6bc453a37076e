"""The registry that maps the names of pruning algorithms to masker classes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from nni_compress.maskers.base import WeightMasker
from nni_compress.maskers.torch_method import adapt, is_torch_method
from nni_compress.support.registry import Registry

MASKERS = Registry(WeightMasker, "masker", argument="pruning_algorithm")

_Masker = TypeVar("_Masker", bound=type[WeightMasker])


def register_masker(name: str) -> Callable[[_Masker], _Masker]:
    """Return a class decorator that makes `name` a `pruning_algorithm`, in Python and in YAML.

    Examples:
        >>> @nc.register_masker("keep_positive")
        ... class KeepPositive(nc.WeightMasker):
        ...     def score(self, wrapper):
        ...         return wrapper.weight
        >>> config_list = [{"op_types": ["Linear"], "sparsity": 0.9}]
        >>> model = nc.OneshotPruner(nn.Linear(20, 20), config_list, "keep_positive").compress()
        >>> bool((model.weight >= 0).all())
        True
    """
    return MASKERS.decorator(name)


def find_masker(algorithm: Any) -> type[WeightMasker]:
    """Return the masker class that a `pruning_algorithm` argument stands for."""
    if is_torch_method(algorithm):
        return adapt(algorithm)
    return MASKERS.find(algorithm, " or of torch.nn.utils.prune.BasePruningMethod")
