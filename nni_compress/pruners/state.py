"""The stored form of a pruner's state, and its checks. `docs/formats.md` describes it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from nni_compress.errors import ConfigError, listing
from nni_compress.execution.sharding import full_tensor, is_sharded
from nni_compress.execution.tensors import TensorRef
from nni_compress.maskers.plan import Outcome
from nni_compress.pruners.updater import MaskUpdater, Progress, Update
from nni_compress.support.states import check_format

FORMAT = "nni_compress.pruner"
VERSION = 1


def dump_state(updater: MaskUpdater) -> dict[str, Any]:
    guards = {ref.name: g for ref, g in updater.masks.guards.items() if g.mask is not None}
    return {
        "format": FORMAT,
        "version": VERSION,
        "masker": type(updater.binding.masker).__name__,
        "started": updater.is_started,
        "epoch": updater.schedule.epoch,
        "step": updater.schedule.step,
        "masks": {name: _unsharded(guard.mask) for name, guard in guards.items()},
        "regrowing": [name for name, guard in guards.items() if not guard.enforced],
        "has_seen_data": updater.watcher.has_seen_data,
        "layers": {
            wrapper.tensor_fqn: {
                "update": tuple(progress.update),
                "outcome": progress.outcome and asdict(progress.outcome),
                "batches": updater.watcher.batches(wrapper),
                "statistics": {name: s.state_dict() for name, s in wrapper.statistics.items()},
            }
            for wrapper, progress in updater.progress.items()
        },
    }


def _unsharded(mask: Any) -> Any:
    """Gather a sharded mask, so that the state loads under any sharding, or none."""
    return full_tensor(mask).cpu() if is_sharded(mask) else mask


def restore_state(updater: MaskUpdater, state: Mapping[str, Any]) -> None:
    """Load a state that has passed `check_state`."""
    layers = {wrapper: state["layers"][wrapper.tensor_fqn] for wrapper in updater.progress}
    updater.progress = {
        wrapper: Progress(
            Update(*layer["update"]), layer["outcome"] and Outcome(**layer["outcome"])
        )
        for wrapper, layer in layers.items()
    }
    updater.schedule.epoch, updater.schedule.step = state["epoch"], state["step"]
    if state["started"]:
        updater.start()
    tensors = updater.binding.tensors
    updater.masks.restore(
        {tensors[name]: mask for name, mask in state["masks"].items()},
        {tensors[name] for name in state["regrowing"]},
    )
    updater.watcher.restore(layers, state["has_seen_data"])


def check_state(state: Any, own: Mapping[str, Any], tensors: Mapping[str, TensorRef]) -> None:
    """Raise unless `state` comes from a pruner like the one whose state is `own`."""
    check_format(state, FORMAT, VERSION, "pruner")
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
    if differing := state["layers"].keys() ^ own["layers"].keys():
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
