"""The registry that maps the names of pruning algorithms to masker classes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from nni_compress.errors import ConfigError, suggest
from nni_compress.maskers.base import WeightMasker
from nni_compress.maskers.torch_method import adapt, is_torch_method

MASKERS: dict[str, type[WeightMasker]] = {}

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
    if not isinstance(name, str) or not name:
        raise ConfigError(f'register_masker needs a name, not {name!r}: @register_masker("mine")')

    def register(masker: _Masker) -> _Masker:
        if not _is_masker(masker):
            raise ConfigError(f"{masker!r} can't be registered: derive it from WeightMasker")
        # Defining a class again, as a notebook does, replaces it.
        taken = MASKERS.get(name, masker)
        is_built_in = taken.__module__.startswith("nni_compress.")
        if taken is not masker and (is_built_in or taken.__qualname__ != masker.__qualname__):
            raise ConfigError(f"the name {name!r} belongs to {taken.__name__}; choose another")
        MASKERS[name] = masker
        return masker

    return register


def find_masker(algorithm: Any) -> type[WeightMasker]:
    """Return the masker class that a `pruning_algorithm` argument stands for."""
    if isinstance(algorithm, str):
        if algorithm not in MASKERS:
            raise ConfigError(
                f"pruning_algorithm is {algorithm!r}, but no masker has that name; "
                f"{suggest(algorithm, MASKERS)}",
                path=("pruning_algorithm",),
            )
        return MASKERS[algorithm]
    if _is_masker(algorithm):
        return algorithm  # type: ignore[no-any-return]
    if is_torch_method(algorithm):
        return adapt(algorithm)
    raise ConfigError(
        f"pruning_algorithm is {algorithm!r:.80}, but must be a masker's name, a subclass of "
        "WeightMasker, or a subclass of torch.nn.utils.prune.BasePruningMethod",
        path=("pruning_algorithm",),
    )


def _is_masker(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, WeightMasker)
