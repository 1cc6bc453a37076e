"""Adapters for layers that don't mix channels: embeddings, norms and PReLU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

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
