"""The handle through which maskers and users see one pruned tensor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.execution.sharding import full_tensor
from nni_compress.execution.tensors import Place, TensorRef
from nni_compress.layers.layout import WeightLayout


@dataclass(eq=False, repr=False)
class Wrapper:
    """One pruned tensor. It lives outside the module tree, so the model stays as it was.

    Its weights and masks are whole: under FSDP2, each reading gathers them from all ranks.

    Attributes:
        config: The `config_list` entry that selected it, with defaults filled in.
        statistics: What the masker declared, as collected for the latest mask update.
    """

    place: Place
    layout: WeightLayout
    ref: TensorRef
    bias_ref: TensorRef | None
    config: dict[str, Any]
    mask_of: Callable[[TensorRef], Tensor | None]
    statistics: dict[str, Any] = field(default_factory=dict)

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
        """What reports and messages call it: the shortest name that is unambiguous."""
        return self.name if self.name and self.place.attribute == "weight" else self.tensor_fqn

    @property
    def type(self) -> str:
        """The module's class name."""
        return self.module.__class__.__name__

    @property
    def weight(self) -> Tensor:
        """The tensor, detached, and with outputs first whatever the layer's own layout."""
        return self.outputs_first(self.stored)

    @property
    def stored(self) -> Tensor:
        """The tensor, detached, in the layer's own layout."""
        return full_tensor(self.ref.tensor.detach())

    @property
    def shape(self) -> torch.Size:
        """That of `weight`."""
        return self.outputs_first(torch.empty(self.ref.tensor.shape, device="meta")).shape

    @property
    def weight_mask(self) -> Tensor:
        """True where a weight is kept, shaped as the tensor is stored."""
        return self._mask(self.ref)

    @property
    def bias_mask(self) -> Tensor | None:
        """True where a bias is kept. None if the layer has no bias."""
        return None if self.bias_ref is None else self._mask(self.bias_ref)

    @property
    def kept(self) -> Tensor | None:
        """`weight_mask` laid out like `weight`. None while the tensor has no mask."""
        mask = self.mask_of(self.ref)
        return None if mask is None else self.outputs_first(full_tensor(mask))

    def outputs_first(self, stored: Tensor) -> Tensor:
        """Lay out a tensor that is shaped like the parameter as `weight` is."""
        return self.layout.outputs.first(torch.atleast_1d(stored))

    def as_stored(self, outputs_first: Tensor) -> Tensor:
        """The inverse of `outputs_first`."""
        return self.layout.outputs.restore(outputs_first).reshape(self.ref.tensor.shape)

    def _mask(self, ref: TensorRef) -> Tensor:
        if (mask := self.mask_of(ref)) is None:
            return torch.ones(ref.tensor.shape, dtype=torch.bool, device=ref.tensor.device)
        return full_tensor(mask)

    def __repr__(self) -> str:
        return f"Wrapper({self.tensor_fqn!r}, {self.type}, {self.config})"
