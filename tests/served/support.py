"""Small language models in each of vLLM's schemes."""

import json

import torch

import nni_compress as nc
from tests.gguf_files.support import language_model, token_batches

SCHEMES = {"int4": {"bits": 4}, "int8": {"activations": "dynamic"}, "fp8": {"format": "fp8"}}


@torch.no_grad()
def with_outliers(name, **changes):
    """A few channels of each block's inputs are far larger than the rest, as in real models."""
    model = language_model(name, 128, **changes)
    for key, weight in model.named_parameters():
        if key.endswith(("input_layernorm.weight", "post_attention_layernorm.weight")):
            weight[:2] *= 8
        elif key.endswith("up_proj.weight"):
            weight[-2:] *= 16
        elif key.endswith(("q_proj.weight", "k_proj.weight", "qkv_proj.weight")):
            weight[:, :2] /= 8
        elif key.endswith("down_proj.weight"):
            weight[:, -2:] /= 16
    return model


def served(model, **options):
    batches = token_batches()
    return nc.quantize(model, batches[0], batches, runtime="vllm", **options)


def groups_in(folder):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    return list(config["config_groups"].values())


def error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())
