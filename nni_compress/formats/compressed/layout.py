"""The tensors and the `quantization_config` of a quantised model's folder."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nni_compress.execution.tensors import TensorRef, index_tensors, join
from nni_compress.formats.compressed import experts
from nni_compress.formats.compressed.schemes import Scheme, Schemes
from nni_compress.number_formats.fp8 import E4M3
from nni_compress.quantized.weight import QuantizedWeight

# At most what a tensor adds to its file's header and to the index of shards, besides its name.
_ENTRY = 140


def config_of(model: nn.Module, schemes: Schemes) -> dict[str, Any] | None:
    """Return the `quantization_config`, or None if every weight is written as floats."""
    index, groups, quantized = index_tensors(model), dict[str, dict[str, None]](), set()
    for name, scheme in schemes.of.items():
        for module in (place.module_name for place in index[name].places):
            # transformers takes the first group with a pattern for that of all the experts.
            is_stacked = module in schemes.experts
            key = json.dumps([scheme.config(), is_stacked])
            groups.setdefault(key, {})[experts.target_of(module) if is_stacked else module] = None
            quantized.add(module)
    configs = [json.loads(key)[0] | {"targets": [*targets]} for key, targets in groups.items()]
    if not (formats := {config["format"] for config in configs}):
        return None
    linear = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": config for i, config in enumerate(configs)},
        "ignore": [name for name in linear if name not in quantized],
    }


def tensors_of(
    model: nn.Module, weights: Mapping[str, QuantizedWeight], schemes: Schemes
) -> dict[str, Tensor]:
    """Return what to write. The values that the float `model` has for `weights` aren't read."""
    tensors, index = dict(model.state_dict()), index_tensors(model)
    for ref, short in _short_tables(model, schemes):
        tensors |= dict.fromkeys((place.name for place in ref.places), short)
    layers = experts.layer_names(model) if schemes.experts else {}
    for name, weight in weights.items():
        places = index[name].places
        if name not in schemes.of:
            tensors |= dict.fromkeys((place.name for place in places), weight.dequantized())
            continue
        encoded = _encode(weight, schemes.of[name])
        for place in places:
            del tensors[place.name]
            parts = {place.module_name: encoded}
            if place.module_name in schemes.experts:
                parts = {}
                for key, whole in encoded.items():
                    for layer, rows in experts.split(whole, len(weight), layers[place.attribute]):
                        parts.setdefault(join(place.module_name, layer), {})[key] = rows.clone()
            for layer, own in parts.items():
                tensors |= {join(layer, key): each for key, each in own.items()}
                if "weight_packed" in own:
                    shape = len(own["weight_packed"]), weight.inputs
                    tensors[join(layer, "weight_shape")] = torch.tensor(shape)
            # The loader ties the integers, but not their scales.
            encoded = encoded | {"weight_scale": encoded["weight_scale"].clone()}
    return tensors


def bytes_of(model: nn.Module, weights: Mapping[str, QuantizedWeight], schemes: Schemes) -> int:
    """Return at least what the tensors of a model for vLLM take, from their shapes alone."""
    index = index_tensors(model)
    total = -sum(short.nbytes for _, short in _short_tables(model, schemes))
    for name in {index[name].name for name in model.state_dict() if name in index}:
        size, entries = index[name].tensor.nbytes, 1
        if (scheme := schemes.of.get(name)) is not None:
            weight, format = weights[name], scheme.format
            scales = weight.numel() // (format.group_size or weight.inputs)
            size = weight.numel() * format.bits // 8 + scales * torch.bfloat16.itemsize
            entries = 3 * (1 if weight.ndim == 2 else len(weight) * (1 + ("gate_up" in name)))
        total += size + entries * (_ENTRY + 2 * len(name))
    return total


def _short_tables(model: Any, schemes: Schemes) -> Iterator[tuple[TensorRef, Tensor]]:
    """Yield a float32 embedding and head in half the bytes, if that holds them exactly."""
    layers = (
        [model.get_input_embeddings(), model.get_output_embeddings()] if schemes.is_served else []
    )
    for ref in dict.fromkeys(index_tensors(model).values()):
        if ref.places[0].module in layers and (ref.tensor.ndim, ref.tensor.itemsize) == (2, 4):
            forms = (ref.tensor.detach().to(dtype) for dtype in (torch.bfloat16, torch.float16))
            if (short := next((t for t in forms if t.float().equal(ref.tensor)), None)) is not None:
                yield ref, short


def _encode(weight: QuantizedWeight, scheme: Scheme) -> dict[str, Tensor]:
    """Return a weight's codes and scales, by their names in a layer."""
    format, codes, scales = weight.format, weight.codes.cpu(), weight.scales.cpu()
    if weight.factors is not None:
        matrix = weight.dequantized().float().cpu()
        codes = format.pack(format.encode(matrix, scales := format.fit(matrix)))
    if weight.mode.is_served:
        scales = scales.bfloat16()  # they were fitted to that
    groups = weight.inputs // (scheme.format.group_size or weight.inputs)
    scales = scales.repeat_interleave(groups // scales.shape[1], 1)
    if scheme.is_float:
        return {"weight": codes.view(E4M3), "weight_scale": scales}
    if not scheme.is_packed:
        return {"weight": format.unpack(codes, weight.inputs).contiguous(), "weight_scale": scales}
    # An int32 holds each integer plus half the range, the first in the lowest bits.
    signs = 0x88 if format.bits == 4 else 0x80
    padded = F.pad(codes.view(torch.uint8), (0, -codes.shape[1] % 4))
    return {"weight_packed": (padded ^ signs).view(torch.int32), "weight_scale": scales}
