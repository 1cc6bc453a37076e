"""One weight of one layer, as calibration and the compression methods see it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from nni_compress.execution.sharding import full_tensor
from nni_compress.execution.tensors import Place, TensorRef, join
from nni_compress.layers.adapter import LayerAdapter, adapter_for, weights_of
from nni_compress.layers.layout import Kind, WeightLayout

_Index = Mapping[str, TensorRef]


@dataclass(eq=False, repr=False)
class LayerWeight:
    """A handle on one weight. It lives outside the module tree, so the model stays as it was.

    The tensors that it returns are never shards: under FSDP2 each read gathers from all ranks.

    Attributes:
        config: The `config_list` entry that selected it, with defaults filled in.
        statistics: The statistics that were last collected for it, by name.
    """

    place: Place
    layout: WeightLayout
    ref: TensorRef
    bias_ref: TensorRef | None
    config: dict[str, Any]
    statistics: dict[str, Any] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, place: Place, layout: WeightLayout, tensors: _Index, *fields: Any) -> Self:
        bias = tensors[join(place.module_name, layout.bias)] if layout.bias else None
        return cls(place, layout, tensors[place.name], bias, *fields)

    @classmethod
    def at(cls, place: Place, tensors: _Index, *fields: Any) -> Self | None:
        """Return the weight in this place, or None if its module has no layout for it."""
        own = (layout for layout in weights_of(place.module) if layout.attribute == place.attribute)
        return next((cls.of(place, layout, tensors, *fields) for layout in own), None)

    @property
    def module(self) -> nn.Module:
        return self.place.module

    @property
    def name(self) -> str:
        """The module's name, such as `fc1`."""
        return self.place.module_name

    @property
    def tensor_fqn(self) -> str:
        """The tensor's name, such as `fc1.weight`."""
        return self.place.name

    @property
    def label(self) -> str:
        """What reports and messages call it: the module's name, unless that would be ambiguous."""
        return self.name if self.name and self.place.attribute == "weight" else self.tensor_fqn

    @property
    def type(self) -> str:
        """The module's class name."""
        return self.module.__class__.__name__

    @property
    def unit(self) -> str | None:
        """What its entry asks to cut in place of filters: "experts" or "hidden"."""
        return self.config.get("unit")

    @property
    def weight(self) -> Tensor:
        """The tensor, detached, and with the outputs first whatever the layer's own layout."""
        return self.outputs_first(self.stored)

    @property
    def stored(self) -> Tensor:
        """The tensor, detached, in the layer's own layout."""
        return full_tensor(self.ref.tensor.detach())

    @property
    def shape(self) -> torch.Size:
        """The shape of `weight`."""
        return self.outputs_first(torch.empty(self.ref.tensor.shape, device="meta")).shape

    @property
    def groups(self) -> int:
        """The number of independent matrices in the weight, which is a convolution's `groups`."""
        return max(self.layout.inputs.groups, self.layout.outputs.groups)

    @property
    def is_matrix(self) -> bool:
        """Whether it is the weight of a linear layer or a convolution, and so can be refitted."""
        return self.layout.kind is Kind.FILTERS and adapter_for(self.module).is_matrix

    def outputs_first(self, stored: Tensor) -> Tensor:
        """Rearrange a tensor from the layer's own layout to that of `weight`."""
        return self.layout.outputs.first(torch.atleast_1d(stored))

    def as_stored(self, outputs_first: Tensor) -> Tensor:
        """Rearrange a tensor from the layout of `weight` to the layer's own."""
        return self.layout.outputs.restore(outputs_first).reshape(self.ref.tensor.shape)

    def as_matrices(self, outputs_first: Tensor) -> Tensor:
        """Reshape a tensor from the layout of `weight` to `[groups, outputs, inputs]`."""
        return outputs_first.reshape(self.groups, len(outputs_first) // self.groups, -1)

    def as_parameter(self, matrices: Tensor) -> Tensor:
        """Turn a solver's result into a new value for the parameter, in its layout and dtype."""
        dtype = self.ref.tensor.dtype
        value = self.as_stored(matrices.reshape(self.shape)).to(dtype)
        if not value.isfinite().all():
            raise ValueError(
                f"the refitted weights of {self.label!r} would contain NaN or overflow {dtype}; "
                "look for NaN in its weights, or use a wider dtype"
            )
        return value

    def __repr__(self) -> str:
        return f"{self.__class__.__name__}({self.tensor_fqn!r}, {self.type}, {self.config})"


def unknown_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the matrices that belong to no known type of layer, and hold 1% of all parameters."""
    known = {
        id(parameter)
        for module in model.modules()
        if type(adapter_for(module)) is not LayerAdapter
        for owner in (module, *getattr(module, "parametrizations", {}).values())
        for parameter in owner.parameters(recurse=False)
    }
    unknown = {n: p for n, p in model.named_parameters() if id(p) not in known and p.ndim > 1}
    # The layers of a deep model are each small, so equally named tensors are counted together.
    sizes: Counter[str] = Counter()
    for name, parameter in unknown.items():
        sizes[re.sub(r"\d+", "", name)] += parameter.numel()
    least = sum(parameter.numel() for parameter in model.parameters()) / 100
    return {name: p for name, p in unknown.items() if sizes[re.sub(r"\d+", "", name)] >= least}
