"""What vLLM asks of a folder in the layout of `compressed-tensors`. It goes by layers' names."""

from __future__ import annotations

import re
from typing import Any

from torch import nn

from nni_compress.formats.compressed.experts import has_plain_experts
from nni_compress.layers.pretrained import is_pretrained

GROUP_SIZES = (128, 64, 32)  # those of its Marlin kernels

# It multiplies these in one product, with the scheme of the first.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FIRST = {name: names[0] for names in _FUSED for name in names}
_IN_BLOCK = re.compile(r"(^|\.)\d+\.")
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate|indexer\.wk|indexer\.weights_proj)\.")
_NOT_TEXT = re.compile(r"vision|visual|audio|projector")


def is_decoder(model: Any) -> bool:
    """Tell whether a model is a causal language model of transformers."""
    return is_pretrained(model) and model.can_generate() and not model.config.is_encoder_decoder


def fused_name(name: str) -> str:
    """Return what a weight's name has in common with those that must share its scheme."""
    module, _, attribute = name.rpartition(".")
    if attribute != "weight":  # both tensors of a layer's experts
        return module
    parent, _, own = module.rpartition(".")
    return f"{parent}.{_FIRST.get(own, own)}"


def is_read_as_float(name: str) -> bool:
    """Tell whether it builds a weight without asking for a scheme, at least in some models.

    Those are the embedding, the head, what routes to experts or to keys, and
    the towers for images and sound.
    """
    return not _IN_BLOCK.search(name) or bool(_ROUTER.search(name) or _NOT_TEXT.search(name))


def has_layout(module: nn.Module) -> bool:
    """Tell whether it has kernels for a module's weights, given their kind and their widths."""
    if has_plain_experts(module):
        widths = module.down_proj.shape[1:]  # type: ignore[index]
    elif isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward:
        widths = module.weight.shape[1:]
    else:
        return False
    return all(width % min(GROUP_SIZES) == 0 for width in widths)
