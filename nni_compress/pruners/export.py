"""Writing plain checkpoints, and writing and reading NNI's mask files."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError, listing, suggest
from nni_compress.execution.models import unwrap
from nni_compress.execution.ranks import Ranks
from nni_compress.execution.sharding import (
    fsdp_modules,
    full_tensor,
    is_sharded,
    refuse_sharded,
    sharded_like,
)
from nni_compress.execution.tensors import TensorRef, index_tensors, join
from nni_compress.formats.onnx.export import export_onnx
from nni_compress.maskers.plan import Plan
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.pruners.binding import Binding
from nni_compress.pruners.guard import zero_cut
from nni_compress.pruners.state import check_mask
from nni_compress.support.files import PathLike, atomic_write, read_tensors, write_tensors
from nni_compress.surgery.edits import ResizeTensor, Surgery


def write_files(
    model: nn.Module,
    masks: Mapping[str, Tensor],
    paths: tuple[PathLike, PathLike | None, PathLike | None],
    dummy_input: Any,
    ranks: Ranks,
) -> None:
    """On rank 0, write the weights, the masks and the ONNX file. If one fails, none is kept."""
    model_path, mask_path, onnx_path = paths
    targets = [Path(path).resolve() for path in paths if path is not None]
    if len(set(targets)) < len(targets):
        raise ConfigError(f"two of {listing(map(str, targets))} are one file; give each its own")
    if onnx_path is not None and dummy_input is None:
        raise ConfigError("export to ONNX needs an example: pass dummy_input or input_shape")
    if onnx_path is not None:
        refuse_sharded(model, "ONNX needs whole weights; load model_path into a plain model first")
    if fsdp_modules(model):
        state, masks = _gathered(model, masks, is_wanted=ranks.rank == 0)
    elif ranks.rank == 0:
        model = with_zeros(model, masks)  # under `regrow`, cut weights may have grown back
        state = model.state_dict()
    if ranks.rank != 0:
        return
    with ExitStack() as stack:
        write_tensors(stack.enter_context(atomic_write(model_path)), state)
        if mask_path is not None:
            write_tensors(stack.enter_context(atomic_write(mask_path)), _to_nni(masks))
        if onnx_path is not None:
            export_onnx(model, dummy_input, onnx_path)


def _gathered(
    model: nn.Module, masks: Mapping[str, Tensor], *, is_wanted: bool
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Gather a sharded model's state and masks onto the CPU, one tensor at a time."""
    state, tensors, whole_masks = model.state_dict(), index_tensors(model), {}
    mask_names = {tensors[name]: name for name in masks}
    for ref in dict.fromkeys(tensors[name] for name in state if name in tensors):
        value = full_tensor(ref.tensor.detach())
        mask = full_tensor(masks[mask_names[ref]]) if ref in mask_names else None
        if is_wanted:
            if mask is not None:
                whole_masks[mask_names[ref]], value = mask.cpu(), value.masked_fill(~mask, 0)
            names = [place.name for place in ref.places if place.name in state]
            state.update(dict.fromkeys(names, value.cpu()))
    return state, whole_masks


def with_zeros(model: nn.Module, masks: Mapping[str, Tensor]) -> nn.Module:
    """Return the model if it is zero wherever the masks say, or else a copy that is."""
    tensors = index_tensors(model)
    masked = [
        ResizeTensor(name, tensors[name].tensor.detach().masked_fill(~mask, 0))
        for name, mask in masks.items()
        if tensors[name].tensor.detach().masked_fill(mask, 0).any()
    ]
    return Surgery(masked).on_copy(model) if masked else model


def _to_nni(masks: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor | None]]:
    by_module: dict[str, dict[str, Tensor | None]] = {}
    for name, mask in masks.items():
        module, _, attribute = name.rpartition(".")
        by_module.setdefault(module, {"weight": None, "bias": None})[attribute] = mask.cpu().float()
    return by_module


def read_masks(model: nn.Module, masks_file: Any, map_location: Any = None) -> Plan:
    """Read a mask file, or its contents, and return it as a plan that fits the model."""
    is_loaded = isinstance(masks_file, Mapping)
    stored = masks_file if is_loaded else read_tensors(masks_file, map_location or "cpu")
    if not isinstance(stored, Mapping) or not all(isinstance(m, Mapping) for m in stored.values()):
        raise ConfigError(
            "a mask file holds {module: {'weight': mask, 'bias': mask or None}}, and this one "
            "doesn't; pass the mask_path of export_model, not its model_path"
        )
    tensors, plan = index_tensors(model), Plan()
    for module, masks in stored.items():
        for attribute, mask in masks.items():
            if mask is not None:
                name = join(module, attribute)
                check_mask(name, mask, tensors)
                if not ((mask == 0) | (mask == 1)).all():
                    raise ConfigError(f"the mask of {name!r} has values other than 0 and 1")
                plan.cut(tensors[name], mask.bool())
    return plan


def zero_once(masks: Mapping[TensorRef, Tensor]) -> None:
    """Zero the cut weights, without keeping them at zero."""
    for ref, mask in masks.items():
        mask = sharded_like(mask, ref.tensor) if is_sharded(ref.tensor) else full_tensor(mask)
        zero_cut(ref.tensor, mask.to(ref.tensor.device))
    torch.clear_autocast_cache()


def zero_in_copy(model: nn.Module, masks: Mapping[str, Tensor]) -> None:
    """Zero the cut weights in a copy of the pruned model, such as a moving average."""
    is_averaged = isinstance(model, torch.optim.swa_utils.AveragedModel)
    tensors = index_tensors(unwrap(model.get_submodule("module") if is_averaged else model))
    for name, mask in masks.items():
        check_mask(name, mask, tensors)
    zero_once({tensors[name]: mask for name, mask in masks.items()})


def config_values(
    binding: Binding, everywhere: Collection[str], by_layer: Mapping[str, Collection[str]]
) -> dict[Wrapper, dict[str, Any]]:
    """Return the config values that `finalize` was asked to leave on each layer."""
    wishes = [(wrapper, everywhere or ()) for wrapper in binding.wrappers]
    for name, keys in by_layer.items():
        named = [w for w in binding.wrappers if w.name == name] or [binding.find_wrapper(name)]
        wishes += [(wrapper, keys) for wrapper in named]
    kept: dict[Wrapper, dict[str, Any]] = {}
    for wrapper, keys in wishes:
        for key in [keys] if isinstance(keys, str) else keys:
            if key not in wrapper.config:
                raise ConfigError(
                    f"can't keep {key!r}: the config of {wrapper.label!r} has no such key; "
                    f"{suggest(key, wrapper.config)}"
                )
            kept.setdefault(wrapper, {})[key] = wrapper.config[key]
    return kept


def apply_compression_results(
    model: nn.Module, masks_file: PathLike, map_location: Any = None
) -> nn.Module:
    """Zero the weights that a mask file cuts, and return the model.

    The file is one from `export_model`, or from NNI. Nothing keeps the zeros if the model is
    trained afterwards.

    Examples:
        >>> model = nn.Linear(8, 4)
        >>> pruner = nc.LevelPruner(model, [{"op_types": ["Linear"], "sparsity": 0.5}])
        >>> _ = pruner.compress()
        >>> pruner.export_model("model.pt", "masks.pt")
        >>> int(nc.apply_compression_results(nn.Linear(8, 4), "masks.pt").weight.count_nonzero())
        16
    """
    zero_once(read_masks(unwrap(model), masks_file, map_location).masks)
    return model
