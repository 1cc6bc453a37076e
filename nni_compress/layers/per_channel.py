"""Adapters for layers that don't mix channels: embeddings, norms and PReLU."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor, nn

from nni_compress.execution.torch_private import buffer_slots, parameter_slots
from nni_compress.layers.adapter import LayerAdapter
from nni_compress.layers.layout import Kind


class EmbeddingAdapter(LayerAdapter):
    """Maskers see each token's row as a filter, so the embedding's width counts as its inputs."""

    type_names = ("Embedding", "EmbeddingBag")
    kind = Kind.TABLE
    input_sizes = ("embedding_dim",)


class NormAdapter(LayerAdapter):
    """A layer that has one value for each channel in each of its tensors, or has no tensors."""

    type_names: ClassVar[Sequence[str]] = ("_NormBase", "GroupNorm")

    def fits(self) -> bool:
        return True

    def sizes(self) -> dict[str, int]:
        tensors = (*self.module.parameters(recurse=False), *self.module.buffers(recurse=False))
        vectors = [tensor for tensor in tensors if tensor.ndim == 1]
        names = ("num_features", "num_channels", "num_parameters")
        return dict.fromkeys(names, len(vectors[0])) if vectors else {}


class BatchNormAdapter(NormAdapter):
    type_names = ("_BatchNorm",)
    kind = Kind.SCALE

    def channels_last(self, activation: Tensor) -> Tensor:
        return activation.movedim(1, -1)


class PReLUAdapter(NormAdapter):
    type_names = ("PReLU",)
    kind = Kind.TABLE


def running_affine(module: nn.Module) -> tuple[Tensor, Tensor] | None:
    """Return the gain and the shift of a norm that has running statistics, and else None.

    Frozen norms have classes of their own in several libraries, so we go by the tensors' names.
    """
    tensors = parameter_slots(module) | buffer_slots(module)
    mean, variance = tensors.get("running_mean"), tensors.get("running_var")
    if mean is None or variance is None:
        return None
    weight, bias = tensors.get("weight"), tensors.get("bias")
    gain = (variance.double() + getattr(module, "eps", 1e-5)).rsqrt()
    gain = gain if weight is None else gain * weight.detach()
    return gain, (0 if bias is None else bias.detach()) - gain * mean


def without_norm(norm: nn.Module) -> nn.Module:
    """Return what a norm does besides normalising. timm's have the activation as a child."""
    children = OrderedDict(norm.named_children())
    return (nn.Sequential(children) if children else nn.Identity()).train(norm.training)
