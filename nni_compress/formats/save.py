"""Saving a pruned, shrunk or quantised model in one compact file."""

from __future__ import annotations

import json
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError, listing
from nni_compress.execution.models import unwrap
from nni_compress.execution.offloading import is_offloaded
from nni_compress.execution.self_edits import edit_flags
from nni_compress.execution.sharding import refuse_sharded
from nni_compress.execution.tensors import TensorRef, index_tensors, join
from nni_compress.execution.torch_private import is_persistent
from nni_compress.formats import coding, quantized
from nni_compress.formats.model_file import ModelFile
from nni_compress.kernels.sparse.layers import as_dense, sparse_names
from nni_compress.layers.adapter import standard_type
from nni_compress.layers.dropped import DroppedBranch
from nni_compress.quantized.points import rounded_sides
from nni_compress.quantized.swapping import places_of_weights, with_floats
from nni_compress.support.files import PathLike
from nni_compress.surgery import history


def save(model: nn.Module, path: PathLike) -> None:
    """Write the model's tensors and sizes to one safetensors file, losslessly and atomically.

    Zeros take almost no room. `load` reads the file into a freshly built dense model.

    Examples:
        >>> nc.save(nn.Linear(8, 4), "model.safetensors")
    """
    to_file(model).write(path)


def dense_size(model: nn.Module) -> int:
    """Return the size of which a budget in bytes is a share."""
    if is_offloaded(model):
        return sum(parameter.nbytes for parameter in model.parameters())
    return to_file(model).size()


def to_file(model: nn.Module) -> ModelFile:
    """Return what `save` would write, in memory."""
    sparse, model = sparse_names(unwrap(model)), as_dense(unwrap(model))
    refuse_sharded(model, "this file is written from whole weights; use pruner.export_model")
    integers = {
        p.name: weight for weight, places in places_of_weights(model).items() for p in places
    }
    model = with_floats(model, quantized.placeholder)
    index = index_tensors(model)
    if others := model.state_dict().keys() - index.keys():
        raise ConfigError(
            f"can't save {listing(sorted(others))}: only parameters and buffers are stored, and no "
            "packed or extra state; use torch.save(model.state_dict(), path)"
        )

    entries, parts = {}, dict[str, Tensor]()
    for ref in dict.fromkeys(index.values()):
        weight = integers.get(ref.name)
        entry, encoded = quantized.encode(weight) if weight else coding.encode_entry(_plain(ref))
        entries[ref.name] = entry | _describe(ref)
        parts |= {ref.name + suffix: part for suffix, part in encoded.items()}

    layers = {name: kind for name, m in model.named_modules() if (kind := standard_type(m))}
    edits = _edits_made(model, entries)
    edits += [{"edit": "replace_module", "name": name, "with": "sparse"} for name in sparse]
    return ModelFile({"tensors": entries, "layers": layers, "edits": edits}, parts)


def _edits_made(model: nn.Module, tensor_names: Container[str]) -> list[dict[str, Any]]:
    """Return the edits that lead from the dense model to this one. Drops come first."""
    drops, others = [], []
    for path, module in model.named_modules():
        for child, children in history.DROPS.of(module):
            drops.append({"edit": "drop_module", "name": join(path, child), "children": children})
        if isinstance(module, DroppedBranch):
            others.append({"edit": "drop_branch", "name": path, "outputs": module.outputs})
        if history.FOLDED_WEIGHT.of(module):
            others.append({"edit": "fold_weight", "name": path})
        if history.FOLDED_NORM.of(module):
            others.append({"edit": "fold_norm", "name": path})
        for attribute, dense in sorted(history.DENSE.of(module).items()):
            edit = {"name": join(path, attribute), "dense": dense}
            if attribute in vars(module):
                others.append({"edit": "set_attribute", **edit, "value": vars(module)[attribute]})
            elif edit["name"] in tensor_names:  # a tied tensor is listed under its first name only
                others.append({"edit": "resize_tensor", **edit})
        for side in rounded_sides(module):
            others.append({"edit": "round_activation", "name": path, "side": side})
        for flag, is_set in edit_flags(module).items():
            others.append({"edit": "set_flag", "name": join(path, flag), "value": is_set})
        for key, value in sorted(history.CONFIG.of(module).items()):
            others.append({"edit": "set_config", "name": path, "key": key, "value": value})
        if tokens := history.TOKENS.of(module):
            others.append(
                {"edit": "keep_tokens", "name": path, "kept": tokens[0], "dense": tokens[1]}
            )
        if heads := history.ALIGNMENT_HEADS.of(module):
            others.append({"edit": "set_alignment_heads", "name": path, "value": heads})
    # In JSON, as in the file, a tuple becomes a list.
    return json.loads(json.dumps(drops + others))  # type: ignore[no-any-return]


def _plain(ref: TensorRef) -> Tensor:
    tensor = ref.tensor
    is_lazy = isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer)
    if is_lazy or tensor.is_meta:
        raise ConfigError(f"can't save {ref.name!r}: it has no values yet, or they are offloaded")
    if type(tensor.detach()) is not Tensor or tensor.layout != torch.strided or tensor.is_quantized:
        raise ConfigError(f"can't save {ref.name!r}: it isn't a plain, dense tensor")
    return tensor


def _describe(ref: TensorRef) -> dict[str, Any]:
    first, *others = ref.places
    entry: dict[str, Any] = {}
    if others:
        entry["tied"] = [place.name for place in others]
    if not is_persistent(first.module, first.attribute):
        entry["persistent"] = False
    return entry
