"""The handle through which maskers and users see one pruned tensor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nni_compress.execution.sharding import full_tensor
from nni_compress.execution.tensors import TensorRef
from nni_compress.layers.weight import LayerWeight

# Returns a tensor's present mask, or None if it has none.
MaskLookup = Callable[[TensorRef], Tensor | None]


@dataclass(eq=False, repr=False)
class Wrapper(LayerWeight):
    """A weight together with its masks."""

    mask_of: MaskLookup

    @property
    def weight_mask(self) -> Tensor:
        """A mask that is True where a weight is kept, in the shape of the module's parameter."""
        return self._mask(self.ref)

    @property
    def bias_mask(self) -> Tensor | None:
        """A mask that is True where a bias is kept, or None if the layer has no bias."""
        return None if self.bias_ref is None else self._mask(self.bias_ref)

    @property
    def kept(self) -> Tensor | None:
        """`weight_mask` in the layout of `weight`, or None while the tensor has no mask."""
        mask = self.mask_of(self.ref)
        return None if mask is None else self.outputs_first(full_tensor(mask))

    def _mask(self, ref: TensorRef) -> Tensor:
        if (mask := self.mask_of(ref)) is None:
            return torch.ones(ref.tensor.shape, dtype=torch.bool, device=ref.tensor.device)
        return full_tensor(mask)
