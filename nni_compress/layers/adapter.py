"""What each type of layer is: its weights, and where their inputs and outputs lie."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nni_compress.execution.sharding import local_shard
from nni_compress.execution.torch_private import (
    NormBase,
    buffer_slots,
    parameter_slots,
)
from nni_compress.layers.shrunk_attention import input_projections


class Kind(enum.Enum):
    """What a weight is to a masker."""

    FILTERS = enum.auto()  # a filter for each output: linear layers and convolutions
    RECURRENT = enum.auto()  # filters too, but only pruned when asked for
    TABLE = enum.auto()  # embeddings and PReLU's slopes
    SCALE = enum.auto()  # BatchNorm's
    OTHER = enum.auto()


_CONVOLUTIONS = {"Conv1d", "Conv2d", "Conv3d"}
_TRANSPOSED = {"ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"}
# By name, so that transformers needn't be imported, and so that a quantised look-alike is
# selected and refused instead of being left dense in silence.
_KINDS = {
    Kind.FILTERS: {"Linear", "Bilinear", "Conv1D", "MultiheadAttention"}
    | _CONVOLUTIONS
    | _TRANSPOSED,
    Kind.RECURRENT: {"LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"},
    Kind.TABLE: {"Embedding", "EmbeddingBag", "PReLU"},
    Kind.SCALE: {"_BatchNorm"},
}


@dataclass(frozen=True)
class Axis:
    """Where a tensor's channels lie.

    A grouped convolution stores one side's channels in two parts: channel `g * n + i` is index `i`
    of dimension 1, within block `g` of dimension 0. That is `Axis(1, groups)`.
    """

    dim: int
    groups: int = 1

    def size(self, shape: Sequence[int]) -> int:
        """The number of channels."""
        return shape[self.dim] * self.groups

    def first(self, tensor: Tensor) -> Tensor:
        """The tensor with one row for each channel."""
        if self.groups == 1:
            return tensor.movedim(self.dim, 0)
        return torch.unflatten(tensor, 0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)

    def restore(self, rows: Tensor) -> Tensor:
        """The inverse of `first`."""
        return rows.movedim(0, self.dim) if self.groups == 1 else self.first(rows)

    def take(self, tensor: Tensor, keep: Tensor) -> Tensor:
        """The tensor with only the flagged channels. Each group keeps equally many, or none."""
        keep = keep.to(tensor.device)
        if self.groups == 1:
            return tensor.index_select(self.dim, keep.nonzero().flatten())
        pairs = zip(tensor.chunk(self.groups), keep.chunk(self.groups), strict=True)
        return torch.cat([block[:, flags] for block, flags in pairs if flags.any()])

    def spread(self, per_channel: Tensor, shape: Sequence[int]) -> Tensor:
        """A value for each channel, shaped to broadcast over a tensor of `shape`."""
        if self.groups == 1:
            return per_channel.view([-1 if dim == self.dim else 1 for dim in range(len(shape))])
        blocks = per_channel.view(self.groups, -1).repeat_interleave(shape[0] // self.groups, 0)
        return blocks.view(*blocks.shape, *[1] * (len(shape) - 2))


@dataclass(frozen=True)
class Weight:
    """One weight of a layer."""

    attribute: str
    kind: Kind = Kind.OTHER
    bias: str | None = None  # the attribute that holds one bias for each of its outputs
    outputs: Axis = Axis(0)
    inputs: Axis = Axis(1)


def type_names(module: nn.Module) -> list[str]:
    """The names of the module's class and of its bases, nearest first."""
    return [cls.__name__ for cls in type(module).__mro__ if cls not in (nn.Module, object)]


def kind_of(module: nn.Module) -> Kind:
    names = type_names(module)
    return next((kind for kind, known in _KINDS.items() if known.intersection(names)), Kind.OTHER)


def standard_type(module: nn.Module) -> str | None:
    """The known layer type that the module is or derives from, such as `Conv2d`."""
    return next(
        (name for name in type_names(module) if name in _KINDS.get(kind_of(module), ())), None
    )


def is_convolution(module: nn.Module) -> bool:
    return not (_CONVOLUTIONS | _TRANSPOSED).isdisjoint(type_names(module))


def is_matrix_layer(module: nn.Module) -> bool:
    """Whether each of its outputs is a weighted sum of inputs."""
    return kind_of(module) is Kind.FILTERS and standard_type(module) != "Bilinear"


def weights_of(module: nn.Module) -> list[Weight]:
    """The weights that the module holds itself, usable or not: see `obstacle`."""
    kind, names = kind_of(module), type_names(module)
    if isinstance(module, nn.MultiheadAttention):
        if module.in_proj_weight is not None:
            return [Weight("in_proj_weight", kind, _present(module, "in_proj_bias"))]
        return [Weight(f"{part}_proj_weight", kind) for part in "qkv"]
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        stored = getattr(module, "_flat_weights_names", ["weight_ih", "weight_hh"])
        return [
            Weight(name, kind, _present(module, name.replace("weight", "bias")))
            for name in stored
            if name.startswith("weight")
        ]
    if not _holds_weight(module):
        return []
    bias, groups = _present(module, "bias"), getattr(module, "groups", 1)
    if "Conv1D" in names or _TRANSPOSED.intersection(names):
        return [Weight("weight", kind, bias, outputs=Axis(1, groups), inputs=Axis(0))]
    return [Weight("weight", kind, bias, inputs=Axis(1, groups if is_convolution(module) else 1))]


def _present(module: nn.Module, attribute: str) -> str | None:
    return attribute if parameter_slots(module).get(attribute) is not None else None


def _holds_weight(module: nn.Module) -> bool:
    if nn.utils.parametrize.is_parametrized(module, "weight"):
        return True  # without computing it, which can change a spectral norm's state
    if kind_of(module) is Kind.OTHER and "weight" in buffer_slots(module):
        return False  # a loss's class weights, say
    weight = getattr(module, "weight", None)
    if weight is None or isinstance(weight, nn.Module | float | int):
        return False
    # An adapter lends the weight of the layer that it wraps.
    return "weight" in parameter_slots(module) or all(weight is not p for p in module.parameters())


def obstacle(module: nn.Module, attribute: str) -> str | None:
    """Why zeros can't be kept in this tensor, with the remedy. None if they can."""
    if nn.utils.parametrize.is_parametrized(module, attribute):
        return (
            "is computed by a parametrization, such as weight_norm; call "
            f"torch.nn.utils.parametrize.remove_parametrizations(module, {attribute!r}) first"
        )
    if hasattr(module, f"{attribute}_mask") and hasattr(module, f"{attribute}_orig"):
        return f"is masked by torch; call torch.nn.utils.prune.remove(module, {attribute!r}) first"
    if hasattr(module, f"{attribute}_v"):
        return (
            "is computed by weight_norm or spectral_norm; call "
            "torch.nn.utils.remove_weight_norm or remove_spectral_norm on the layer first"
        )
    tensor = getattr(module, attribute)
    if isinstance(tensor, nn.parameter.UninitializedParameter):
        return "isn't initialised yet; run the model once first"
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.itemsize < 2:
        return "is quantised; prune the float model first, and quantise afterwards"
    if parameter_slots(module).get(attribute) is None:
        return "isn't a parameter; make it an nn.Parameter"
    if tensor.is_meta:
        return "is on the meta device; load the real weights first"
    if type(local_shard(tensor)) is not Tensor:
        return f"is a {type(tensor).__name__}, perhaps quantised; prune the plain float model first"
    return None


def has_unmerged_adapter(module: nn.Module) -> bool:
    """Whether this is a LoRA layer whose update is still added on top of its weight."""
    return hasattr(module, "lora_A") and not getattr(module, "merged", False)


def size_attributes(module: nn.Module) -> dict[str, int]:
    """What a standard layer's attributes should say, given its tensors and its `groups`."""
    sizes: dict[str, int] = {}
    if isinstance(module, nn.MultiheadAttention):
        widths = [weight.shape[1] for weight, _ in input_projections(module)]
        sizes = dict(zip(["embed_dim", "kdim", "vdim"], widths, strict=True))
    elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
        first, second = (getattr(module, weight.attribute) for weight in weights_of(module)[:2])
        sizes = {"input_size": first.shape[1]}
        if not getattr(module, "proj_size", 0):
            sizes["hidden_size"] = second.shape[1]
    elif isinstance(module, NormBase | nn.GroupNorm | nn.PReLU):
        vectors = [t for t in (*module.parameters(False), *module.buffers(False)) if t.ndim == 1]
        names = ["num_features", "num_channels", "num_parameters"]
        sizes = dict.fromkeys(names, len(vectors[0])) if vectors else {}
    elif (stored := parameter_slots(module).get("weight")) is not None and stored.ndim > 1:
        if kind_of(module) is Kind.TABLE:
            sizes = {"embedding_dim": stored.shape[1]}
        elif kind_of(module) is Kind.FILTERS:
            (weight,) = weights_of(module)
            inputs = ["in_features", "in1_features", "in_channels", "nx"]
            outputs = ["out_features", "out_channels", "nf"]
            sizes = dict.fromkeys(inputs, weight.inputs.size(stored.shape))
            sizes |= dict.fromkeys(outputs, weight.outputs.size(stored.shape))
            sizes["in2_features"] = stored.shape[-1]
    return {name: size for name, size in sizes.items() if name in vars(module)}


def channels_last(module: nn.Module, activation: Tensor) -> Tensor:
    """A layer's input or output as `[samples, channels]`; each position is a sample."""
    if is_convolution(module):
        activation = activation.movedim(-len(module.kernel_size) - 1, -1)  # type: ignore[arg-type]
    elif kind_of(module) is Kind.SCALE:
        activation = activation.movedim(1, -1)
    return activation.reshape(-1, activation.shape[-1])
