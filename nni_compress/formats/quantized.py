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
from nni_compress.kernels.integer.matrix import TENSORS, Mode
from nni_compress.kernels.integer.weight import QuantizedWeight
from nni_compress.layers.layout import Axis, StackedAxis

CODING = "quantized"
_DTYPES = ("float32", "float16", "bfloat16", "float64")


def schema_of_entry(plain_entry: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the keys that an entry has in place of a plain tensor's `coding`."""
    flags = {field.name: bool for field in fields(Mode) if field.name != "activations"}
    return {
        "coding": CODING,
        "dtype": Or(*_DTYPES),
        "outputs": {"dim": Or(0, 1, 2), "groups": And(int, lambda n: n > 0), "stacked": bool},
        "mode": {"activations": Or(None, "static", "dynamic"), **flags},
        "tensors": {
            name if name in ("codes", "scales") else Optional(name): plain_entry for name in TENSORS
        },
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
        if math.prod(inner["shape"]) > max(2, shape.numel()):
            raise ValueError(f"its {name} are larger than the weight")
        own = {suffix: parts[f".{name}{suffix}"] for suffix in suffixes_of(inner)}
        tensors[name] = coding.decode_entry(inner, own)

    codes, scales = tensors["codes"], tensors["scales"]
    width = {torch.int8: inputs, torch.uint8: -(-inputs // 2)}.get(codes.dtype)
    groups = scales.shape[-1] if scales.ndim and scales.numel() else 1
    shapes = {"codes": (rows, width), "scales": (rows, groups), "factors": (inputs,)}
    for name, tensor in tensors.items():
        if tensor.shape != shapes.get(name, (2,)) or tensor.is_floating_point() == (
            name == "codes"
        ):
            raise ValueError(f"its {name} have the wrong shape or type")
    needs = {
        "input_range": mode.activations == "static",
        "output_range": mode.rounds_output or mode.hands_on_bytes,
    }
    is_complete = all(name in tensors for name, is_needed in needs.items() if is_needed)
    if not is_complete or inputs % groups or ("factors" in tensors and len(shape) > 2):
        raise ValueError("its ranges, factors or groups don't fit it")
    weight = QuantizedWeight(shape, outputs, getattr(torch, entry["dtype"]), mode, **tensors)
    if mode.is_sparse and (mode.is_slower or mode.hands_on_bytes or skipping.obstacle(weight)):
        raise ValueError("it is marked for the sparse kernel, which can't apply it")
    return weight


def placeholder(weight: QuantizedWeight) -> Tensor:
    """Return zeros that have the weight's shape and type, and take no memory."""
    return torch.zeros((), dtype=weight.dtype, device=weight.device).expand(weight.shape)
