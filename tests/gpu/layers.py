"""One quantised layer for each of the GPU's kernels. Their twins on the CPU get the same ones."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

import nni_compress as nc


class Case(NamedTuple):
    options: dict
    kernel: str | None
    dtype: torch.dtype = torch.bfloat16


CASES = {
    "int4": Case({"bits": 4, "group_size": 32}, "_weight_int4pack_mm"),
    "int4, float16": Case({"bits": 4}, None, torch.float16),
    "int8": Case({"activations": "dynamic"}, "_int_mm"),
    "int8, static": Case({"activations": "static"}, "_int_mm", torch.float32),
    "int8, for vLLM": Case({"activations": "dynamic"}, "_int_mm"),
    "int8, float inputs": Case({"activations": None}, None),
    "fp8": Case({"format": "fp8"}, "_scaled_mm"),
    "fp8, float inputs": Case({"format": "fp8", "activations": None}, None),
}


def layer_and_input(name, tokens, inputs=256):
    """The inputs have an outlier, so that layers at eight bits are smoothed."""
    case, batches = CASES[name], torch.randn(4, 1, 128, inputs) + 0.3
    batches[..., 5] *= 40
    model, batches = nn.Sequential(nn.Linear(inputs, 64)).to(case.dtype), batches.to(case.dtype)
    model[0].weight.data[:, 5] /= 40
    small = nc.quantize(model, batches[0], list(batches), algorithm="refit", **case.options).model
    if "vLLM" in name:
        small[0].weight.mode = replace(small[0].weight.mode, shares_format=True)
    return small, batches[0, :, :tokens].clone()


def reference_of(model, x):
    weight, bias = model[0].weight, model[0].bias
    return F.linear(weight.rounded_input(x.float(), 1), weight.decoded(), bias.float())
