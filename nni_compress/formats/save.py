"""Saving a pruned or shrunk model in one compact file."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError, listing
from nni_compress.execution.models import unwrap
from nni_compress.execution.sharding import refuse_sharded
from nni_compress.execution.tensors import TensorRef, index_tensors, join
from nni_compress.execution.torch_private import (
    is_persistent,
)
from nni_compress.formats import coding
from nni_compress.formats.model_file import ModelFile
from nni_compress.kernels.sparse.layers import as_dense, sparse_names
from nni_compress.layers.adapter import (
    standard_type,
)
from nni_compress.support.files import PathLike
from nni_compress.surgery.edits import DENSE
from nni_compress.surgery.pretrained_config import CONFIG


def save(model: nn.Module, path: PathLike) -> None:
    """Write the model's tensors and sizes to one safetensors file, losslessly and atomically.

    Zeros take next to no room. `load` reads the file into a freshly built dense model.
    """
    to_file(model).write(path)


def to_file(model: nn.Module) -> ModelFile:
    sparse, model = sparse_names(unwrap(model)), as_dense(unwrap(model))
    refuse_sharded(model, "this file is written from whole weights; use pruner.export_model")
    index = index_tensors(model)
    if others := model.state_dict().keys() - index.keys():
        raise ConfigError(
            f"can't save {listing(sorted(others))}: only parameters and buffers are stored, and no "
            "packed or extra state; use torch.save(model.state_dict(), path)"
        )

    entries, parts, storages = {}, {}, set()
    for ref in dict.fromkeys(index.values()):
        name, encoded = coding.encode(_plain(ref))
        entries[ref.name] = _describe(ref) | {"coding": name}
        for suffix, part in encoded.items():
            storage = part.untyped_storage().data_ptr()  # safetensors refuses views of one buffer
            parts[ref.name + suffix] = part.clone() if storage in storages else part
            storages.add(storage)

    modules = dict(model.named_modules())
    sizes = {
        join(name, attribute): {"dense": dense, "shrunk": getattr(module, attribute)}
        for name, module in modules.items()
        for attribute, dense in vars(module).get(DENSE, {}).items()
        if attribute in vars(module)  # and so is no tensor
    }
    manifest = {
        "tensors": entries,
        "layers": {name: kind for name, m in modules.items() if (kind := standard_type(m))},
        "sizes": sizes,
        "config": vars(model).get(CONFIG, {}),
    }
    return ModelFile(manifest | ({"sparse": sparse} if sparse else {}), parts)


def _plain(ref: TensorRef) -> Tensor:
    tensor = ref.tensor
    is_lazy = isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer)
    if is_lazy or tensor.is_meta:
        raise ConfigError(f"can't save {ref.name!r}: it has no values yet")
    if type(tensor.detach()) is not Tensor or tensor.layout != torch.strided or tensor.is_quantized:
        raise ConfigError(f"can't save {ref.name!r}: it isn't a plain, dense tensor")
    return tensor


def _describe(ref: TensorRef) -> dict[str, Any]:
    first, *others = ref.places
    entry: dict[str, Any] = {"shape": list(ref.tensor.shape)}
    if first.attribute in (dense := vars(first.module).get(DENSE, {})):
        entry["dense_shape"] = dense[first.attribute]
    if others:
        entry["tied"] = [place.name for place in others]
    if not is_persistent(first.module, first.attribute):
        entry["persistent"] = False
    return entry
