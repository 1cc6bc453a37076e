"""How a quantised weight stands in a saved model. See `docs/formats.md`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

import torch
from schema import And, Optional, Or
from torch import Tensor

from nni_compress.formats import coding
from nni_compress.kernels.integer import skipping
from nni_compress.layers.layout import Axis, StackedAxis
from nni_compress.number_formats.base import FORMATS
from nni_compress.quantized.matrix import TENSORS
from nni_compress.quantized.mode import Mode, with_present_names
from nni_compress.quantized.operations import FUSED
from nni_compress.quantized.weight import QuantizedWeight

CODING = "quantized"
_DTYPES = ("float32", "float16", "bfloat16", "float64")


def schema_of_entry(plain_entry: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the keys that an entry has in place of a plain tensor's `coding`."""
    flags = {field.name: bool for field in fields(Mode) if field.type == "bool"}
    return {
        "coding": CODING,
        "dtype": Or(*_DTYPES),
        "format": Or(None, str),
        "group_size": Or(None, And(int, lambda size: size > 0)),
        "outputs": {"dim": Or(0, 1, 2), "groups": And(int, lambda n: n > 0), "stacked": bool},
        "mode": {"activations": Or(None, "static", "dynamic"), "fused": Or(*FUSED), **flags},
        "tensors": {
            name if name in ("codes", "scales") else Optional(name): plain_entry for name in TENSORS
        },
    }


def from_version_2(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Version 2 had only two formats, which its tensors' types and shapes told apart."""
    codes, (rows, groups) = entry["tensors"]["codes"], entry["tensors"]["scales"]["shape"]
    inputs = math.prod(entry["shape"]) // rows
    return {
        **entry,
        "format": None if inputs == 1 else "int8" if codes["shape"][1] == inputs else "int4",
        "group_size": None if groups == 1 else inputs // groups,
        "mode": with_present_names(entry["mode"]),
    }


def suffixes_of(entry: Mapping[str, Any]) -> list[str]:
    """Return the suffixes of the names under which any entry's parts are stored."""
    if entry["coding"] != CODING:
        return list(coding.PARTS[entry["coding"]])
    return [
        f".{n}{suffix}" for n, inner in entry["tensors"].items() for suffix in suffixes_of(inner)
    ]


def encode(weight: QuantizedWeight) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Like `coding.encode_entry`. Each of the weight's tensors has its own smallest coding."""
    encoded = {name: coding.encode_entry(tensor) for name, tensor in weight.state_dict().items()}
    entry = {
        "shape": list(weight.shape),
        "coding": CODING,
        "dtype": str(weight.dtype).removeprefix("torch."),
        "format": weight.format.name,
        "group_size": weight.group_size,
        "outputs": asdict(weight.outputs) | {"stacked": isinstance(weight.outputs, StackedAxis)},
        "mode": asdict(weight.mode),
        "tensors": {name: inner for name, (inner, _) in encoded.items()},
    }
    parts = {f".{n}{suffix}": t for n, (_, own) in encoded.items() for suffix, t in own.items()}
    return entry, parts


def decode(entry: Mapping[str, Any], parts: Mapping[str, Tensor]) -> QuantizedWeight:
    """Undo `encode`. It raises `ValueError` if the parts don't fit each other or the shape."""
    shape, given, mode = torch.Size(entry["shape"]), entry["outputs"], Mode(**entry["mode"])
    outputs = (StackedAxis if given["stacked"] else Axis)(given["dim"], given["groups"])
    if outputs.dim >= len(shape) or not shape.numel() or shape[0] % outputs.groups:
        raise ValueError("its outputs don't fit its shape")
    rows = outputs.size(shape)
    inputs, tensors = shape.numel() // rows, {}
    for name, inner in entry["tensors"].items():
        if math.prod(inner["shape"]) > 2 * shape.numel():
            raise ValueError(f"its {name} are larger than the weight")
        own = {suffix: parts[f".{name}{suffix}"] for suffix in suffixes_of(inner)}
        tensors[name] = coding.decode_entry(inner, own)

    # Rows of one input have the same shape in both formats of version 2.
    name = entry["format"] or ("int8" if tensors["codes"].dtype == torch.int8 else "int4")
    if name not in FORMATS:
        raise ValueError(f"its format {name!r:.20} is unknown, or from a newer release")
    if inputs % (entry["group_size"] or 1):
        raise ValueError("its groups don't divide its rows")
    format, row = FORMATS[name](entry["group_size"]), torch.ones(1, inputs)
    samples = {"codes": format.pack(row), "scales": format.pack_parameters(format.fit(row))}
    for name, tensor in tensors.items():
        sample = samples.get(name, row)
        expected = {"factors": (inputs,)}.get(
            name, (rows, *sample.shape[1:]) if name in samples else (2,)
        )
        is_alike = (
            tensor.is_floating_point()
            if sample.is_floating_point()
            else tensor.dtype == sample.dtype
        )
        if tensor.shape != expected or not is_alike:
            raise ValueError(f"its {name} have the wrong shape or type")
    needs = {
        "input_range": mode.activations == "static",
        "output_range": mode.rounds_output or (mode.outputs_uint8 and "next_range" not in tensors),
    }
    is_complete = all(name in tensors for name, is_needed in needs.items() if is_needed)
    if not is_complete or ("factors" in tensors and len(shape) > 2):
        raise ValueError("its ranges or factors don't fit it")
    weight = QuantizedWeight(
        shape, outputs, getattr(torch, entry["dtype"]), format, mode, **tensors
    )
    if mode.is_sparse and (mode.outputs_uint8 or skipping.obstacle(weight)):
        raise ValueError("it is marked for the sparse kernel, which can't apply it")
    return weight


def placeholder(weight: QuantizedWeight) -> Tensor:
    """Return zeros that have the weight's shape and type, and take no memory."""
    return torch.zeros((), dtype=weight.dtype, device=weight.device).expand(weight.shape)
