"""Quantised weights in the layout of `compressed-tensors`, which transformers reads."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nni_compress.errors import ConfigError
from nni_compress.execution.tensors import TensorRef, index_tensors, join
from nni_compress.number_formats.integer import SymmetricInteger
from nni_compress.quantized.weight import QuantizedWeight

_PACKED, _BYTES = "pack-quantized", "int-quantized"
_DYNAMIC = {"num_bits": 8, "type": "int", "symmetric": False, "strategy": "token", "dynamic": True}


@dataclass
class Layout:
    """What a folder holds for a quantised model.

    Attributes:
        config: The `quantization_config`, or None if no weight could be written as integers.
        floats: The weights that had to be written as floats, since only `nn.Linear` and
            `nn.Embedding` have a layout.
        rounded_again: Those that had factors, which have no place in it.
    """

    tensors: dict[str, Tensor]
    config: dict[str, Any] | None = None
    floats: list[str] = field(default_factory=list)
    rounded_again: list[str] = field(default_factory=list)


def lay_out(model: nn.Module, weights: Mapping[str, QuantizedWeight], *, may_pack: bool) -> Layout:
    """Return the tensors and the config to write.

    Args:
        model: A float model. The values that it has for `weights` aren't read.
    """
    layout, index = Layout(dict(model.state_dict())), index_tensors(model)
    groups: dict[str, list[str]] = {}
    for name, weight in weights.items():
        ref = index[name]
        if not all(
            _has_layout(place.module) and place.attribute == "weight" for place in ref.places
        ):
            layout.floats.append(name)
            layout.tensors |= dict.fromkeys((p.name for p in ref.places), weight.dequantized())
            continue
        if weight.factors is not None:
            layout.rounded_again.append(name)
        scheme, tensors = _encode(weight, ref, may_pack=may_pack)
        for place in ref.places:
            del layout.tensors[place.name]
            layout.tensors |= {join(place.module_name, key): t for key, t in tensors.items()}
            groups.setdefault(json.dumps(scheme), []).append(place.module_name)
            # The loader ties the integers, but not their scales.
            tensors = tensors | {"weight_scale": tensors["weight_scale"].clone()}

    schemes = [json.loads(scheme) | {"targets": names} for scheme, names in groups.items()]
    if formats := {scheme["format"] for scheme in schemes}:
        layout.config = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{i}": scheme for i, scheme in enumerate(schemes)},
            "ignore": [
                name
                for name, module in model.named_modules()
                if isinstance(module, nn.Linear)
                and not any(name in names for names in groups.values())
            ],
        }
    return layout


def _encode(
    weight: QuantizedWeight, ref: TensorRef, *, may_pack: bool
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return a weight's scheme, and its tensors by their names in the layer."""
    format, integers, scales = weight.format, weight.unpacked().cpu(), weight.scales.cpu()
    if not isinstance(format, SymmetricInteger):
        raise ConfigError(f"the folder has no layout for the format {format.name}; use save")
    if weight.factors is not None:
        matrix = weight.dequantized().float().cpu()
        integers = format.encode(matrix, scales := format.fit(matrix)).to(torch.int8)
    # transformers can't load a table or a tied weight that is packed.
    is_table = ref.is_tied or isinstance(ref.places[0].module, nn.Embedding)
    rounds_input = weight.mode.activations is not None and weight.factors is None and not is_table
    is_packed = may_pack and not is_table and not (weight.bits == 8 and rounds_input)
    scheme = {
        "format": _PACKED if is_packed else _BYTES,
        "weights": {
            "num_bits": weight.bits,
            "type": "int",
            "symmetric": True,
            "strategy": "group" if weight.group_size else "channel",
            "group_size": weight.group_size,
        },
        "input_activations": _DYNAMIC if rounds_input else None,
    }
    if not is_packed:
        return scheme, {"weight": integers, "weight_scale": scales}
    packed, shape = _packed(integers, format), torch.tensor(integers.shape)
    return scheme, {"weight_packed": packed, "weight_scale": scales, "weight_shape": shape}


def _packed(integers: Tensor, format: SymmetricInteger) -> Tensor:
    """Return int32 that hold each integer plus half the range, the first in the lowest bits."""
    padded = F.pad(integers, (0, -integers.shape[1] % (32 // format.bits)))
    signs = 0x88 if format.bits == 4 else 0x80
    return (format.pack(padded).view(torch.uint8) ^ signs).contiguous().view(torch.int32)


def _has_layout(module: nn.Module) -> bool:
    """The loader calls a layer with its first argument alone, which some subclasses can't bear."""
    is_unary = len(inspect.signature(module.forward).parameters) == 1
    return isinstance(module, nn.Linear | nn.Embedding) and is_unary
