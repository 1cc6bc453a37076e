"""The stored form of a pruner's state, and its checks. `docs/formats.md` describes it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from nni_compress.errors import ConfigError, listing
from nni_compress.execution.sharding import full_tensor, is_sharded
from nni_compress.execution.tensors import TensorRef
from nni_compress.maskers.plan import Outcome
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.pruners.mask_set import MaskSet
from nni_compress.pruners.watcher import TrainingWatcher

FORMAT = "nni_compress.pruner"
VERSION = 1


@dataclass(frozen=True)
class Progress:
    """The latest mask update of one layer: which it was, and what came of it."""

    update: tuple[float, int] = (0.0, 0)  # the target, and the time at which it fell due
    outcome: Outcome | None = None

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Progress:
        target, time = stored["update"]
        return cls((target, time), stored["outcome"] and Outcome(**stored["outcome"]))


def dump_state(
    own: Mapping[str, Any],
    masks: MaskSet,
    progress: Mapping[Wrapper, Progress],
    watcher: TrainingWatcher,
) -> dict[str, Any]:
    guards = {ref.name: guard for ref, guard in masks.guards.items() if guard.mask is not None}
    return {
        "format": FORMAT,
        "version": VERSION,
        **own,
        "masks": {name: _stored(guard.mask) for name, guard in guards.items()},
        "regrowing": [name for name, guard in guards.items() if not guard.enforced],
        "has_seen_data": watcher.has_seen_data,
        "layers": {
            wrapper.tensor_fqn: {
                **asdict(latest),
                "batches": watcher.batches(wrapper),
                "statistics": {name: s.state_dict() for name, s in wrapper.statistics.items()},
            }
            for wrapper, latest in progress.items()
        },
    }


def _stored(mask: Any) -> Any:
    """A whole mask, which loads under any sharding, or none."""
    return full_tensor(mask).cpu() if is_sharded(mask) else mask


def check_state(
    state: Any,
    own: Mapping[str, Any],
    wrappers: Sequence[Wrapper],
    tensors: Mapping[str, TensorRef],
) -> None:
    """Raise unless `state` comes from a pruner like the one whose state is `own`."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise ConfigError("this is no pruner's state; pass what pruner.state_dict() returned")
    if state.get("version") != VERSION:
        raise ConfigError(
            f"the pruner's state has format version {state.get('version')!r}, and this release "
            f"reads version {VERSION}; upgrade nni_compress"
        )
    if "masker" in state and state["masker"] != own["masker"]:
        raise ConfigError(
            f"the state was saved with {state['masker']}, but this pruner has {own['masker']}; "
            "build the pruner as it was built then"
        )
    if differing := state.keys() ^ own.keys():
        raise ConfigError(
            f"the state differs from this pruner's in {listing(sorted(differing))}; it is "
            "damaged, or from another kind of pruner"
        )
    if differing := state["layers"].keys() ^ {wrapper.tensor_fqn for wrapper in wrappers}:
        raise ConfigError(
            f"only one of the state and this pruner selects {listing(sorted(differing))}; "
            "use the model and the config_list that the state was saved with"
        )
    for name, mask in state["masks"].items():
        check_mask(name, mask, tensors)
        if mask.dtype != torch.bool:
            raise ConfigError(f"the stored mask of {name!r} is {mask.dtype}, not torch.bool")


def check_mask(name: str, mask: Any, tensors: Mapping[str, TensorRef]) -> None:
    """Raise unless the model has a tensor of this name, shaped like the mask."""
    if name not in tensors:
        raise ConfigError(f"there is a mask for {name!r}, which this model doesn't have")
    shape = tensors[name].tensor.shape
    if not isinstance(mask, Tensor) or mask.shape != shape:
        found = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ConfigError(
            f"the mask of {name!r} is {found}, but in this model the tensor is {list(shape)}"
        )
