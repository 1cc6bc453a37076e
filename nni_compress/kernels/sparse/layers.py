"""Layers that hold only their non-zeros, and swapping them for dense ones and back."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from nni_compress.errors import warn
from nni_compress.execution.models import clean_copy
from nni_compress.execution.modes import disable_fused_paths, is_differentiated
from nni_compress.execution.sharding import is_sharded
from nni_compress.execution.torch_private import has_hooks
from nni_compress.kernels.sparse import operators, packing
from nni_compress.layers import obstacles
from nni_compress.layers.adapter import weights_of
from nni_compress.quantized.read_only import read_only
from nni_compress.surgery.edits import ReplaceModule, Surgery

_Model = TypeVar("_Model", bound=nn.Module)
_CSR = ("values", "columns", "starts")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def is_candidate(module: nn.Module) -> bool:
    """Tell whether the module is a linear layer, a `Conv1D` or a 1x1 convolution."""
    if isinstance(module, _CONVOLUTIONS):
        is_unpadded = isinstance(module.padding, str) or not any(module.padding)
        return set(module.kernel_size) == {1} and module.groups == 1 and is_unpadded
    return _standard_class(module) is not None


def _standard_class(module: nn.Module) -> Any:
    """Go by the class alone, since no adapter fits a layer whose weight is quantised."""
    for each in type(module).__mro__:
        is_transposed = each.__name__ == "Conv1D" and hasattr(module, "nf")
        if is_transposed or each in (nn.Linear, *_CONVOLUTIONS):
            return each
    return None


def own_behaviour(module: nn.Module) -> str | None:
    """Return what a candidate does besides its product, or None if there is nothing."""
    base = _standard_class(module)
    methods = [name for name in ("forward", "_conv_forward") if hasattr(base, name)]
    if any(getattr(type(module), n) is not getattr(base, n) or n in vars(module) for n in methods):
        return "it has a forward of its own"
    return "it has hooks" if has_hooks(module) else None


def obstacle(module: nn.Module) -> str | None:
    """Return the reason why a candidate can't be replaced, or None if it can."""
    if reason := own_behaviour(module):
        return reason
    if obstacles.obstacle(module, "weight") or not module.state_dict().keys() <= {"weight", "bias"}:
        return "it holds more than a plain weight and a bias"
    weight = module.get_parameter("weight")
    if weight.dtype != torch.float32 or not weight.is_cpu or is_sharded(weight):
        return f"the kernel is for float32 on the CPU, not {weight.dtype} on {weight.device}"
    return None if weight.numel() else "it is empty"


class SparseLayer(nn.Module):
    """A layer that stores only its non-zero weights, and multiplies with the sparse kernel.

    It has the same `state_dict` and plain attributes as the layer that it replaces. For other
    dtypes and devices, under autocast and for gradients, it rebuilds the dense weight. That is
    right, but slow.

    Attributes:
        dense_reads: How often the dense weight had to be rebuilt.
    """

    def __init__(self, dense: nn.Module) -> None:
        super().__init__()
        weight, bias = dense.get_parameter("weight"), dense._parameters.get("bias")
        (self._layout,), self._shape = weights_of(dense), weight.shape
        self._outputs = self._layout.outputs.size(weight.shape)
        self._stride = dense.stride if isinstance(dense, _CONVOLUTIONS) else None
        self._is_packed = operators.KERNEL is not None
        self.dense_reads, self.training = 0, dense.training
        # The layer without its tensors, in a list so that it isn't a submodule.
        self._shell = [clean_copy(dense, {id(p): nn.Parameter() for p in dense.parameters()})]
        vars(self).update(
            {k: v for k, v in vars(dense).items() if k[0] != "_" and k not in vars(self)}
        )
        self.register_parameter(
            "bias", None if bias is None else nn.Parameter(bias.detach(), False)
        )
        self._store(weight)

    def _store(self, weight: Tensor) -> None:
        matrix = self._layout.outputs.first(weight.detach()).reshape(self._outputs, -1)
        if self._is_packed:
            parts = packing.pack(matrix)._asdict()
        else:
            with warnings.catch_warnings(action="ignore"):  # that the layout is in beta
                csr = matrix.to_sparse_csr()
            tensors = csr.values(), csr.col_indices().int(), csr.crow_indices().int()
            parts = dict(zip(_CSR, (tensor.clone() for tensor in tensors), strict=True))
        for name, tensor in parts.items():
            self.register_buffer(name, tensor, persistent=False)

    def _parts(self) -> list[Any]:
        return [
            self._buffers[name] for name in (packing.Packed._fields if self._is_packed else _CSR)
        ]

    @property
    def weight(self) -> Tensor:
        """A dense, read-only copy of the weight, in the shape that the original layer had."""
        return read_only(self._unpacked())

    def _unpacked(self) -> Tensor:
        self.dense_reads += 1
        inputs = self._shape.numel() // self._outputs
        if self._is_packed:
            matrix = packing.unpack(packing.Packed(*self._parts()), self._outputs, inputs)
        else:
            values, columns, starts = self._parts()
            matrix = values.new_zeros(self._outputs, inputs)
            matrix[torch.repeat_interleave(starts.diff()), columns] = values
        return self._layout.outputs.restore(matrix).reshape(self._shape).contiguous()

    def dense(self) -> nn.Module:
        """Return an ordinary layer with the same weights."""
        layer = clean_copy(self._shell[0]).train(self.training)
        layer._parameters.update(self._parameters, weight=nn.Parameter(self._unpacked(), False))
        return layer

    def forward(self, input: Tensor) -> Tensor:
        x, parts, bias = input, self._parts(), self._parameters["bias"]
        channels = x.ndim - 1 - len(self._stride or ())
        if not (
            x.dtype == parts[0].dtype == torch.float32
            and x.is_cpu
            and parts[0].is_cpu
            and not is_differentiated(x, bias)
            and not torch.is_autocast_enabled("cpu")
            and not x.is_nested
            and channels >= 0
            and x.shape[channels] * self._outputs == self._shape.numel()
            and (self._stride is None or channels <= 1)
            and (not self._is_packed or operators.KERNEL is not None)
        ):
            y = self.dense()(x)  # for a wrong input, this gives torch's own error
            warn(
                "a sparse layer takes the slow, dense path: its kernel is for float32 on the CPU, "
                "without gradients or autocast"
            )
            return y  # type: ignore[no-any-return]

        multiply = operators.packed_linear if self._is_packed else operators.csr_linear
        if self._stride is None:
            return multiply(x, *parts, bias, self._outputs, False)  # type: ignore[no-any-return]
        steps: Any = (..., *(slice(None, None, step) for step in self._stride))
        x = x[steps]
        if x.stride(channels) == 1:  # channels last
            y = multiply(x.movedim(channels, -1), *parts, bias, self._outputs, False)
            return y.movedim(-1, channels)  # type: ignore[no-any-return]
        y = multiply((x if channels else x[None]).flatten(2), *parts, bias, self._outputs, True)
        return y.view(*x.shape[:channels], self._outputs, *x.shape[channels + 1 :])  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        return f"{type(self._shell[0]).__name__}, weight={list(self._shape)}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self._unpacked()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *details: Any) -> None:
        layer = self.dense()
        layer._load_from_state_dict(state_dict, prefix, *details)
        self.bias = layer._parameters["bias"]
        self._store(layer.get_parameter("weight"))


def sparse_names(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, SparseLayer)]


def make_sparse(model: _Model, replacements: Mapping[nn.Module, nn.Module]) -> _Model:
    """Put sparse layers in the place of dense ones, and prepare the model for inference."""
    disable_fused_paths(model, replacements)
    modules = model.named_modules()
    edits = [ReplaceModule(name, replacements[m]) for name, m in modules if m in replacements]
    return Surgery(edits).apply(model).requires_grad_(False).eval()


def as_dense(model: _Model) -> _Model:
    """Return the model itself, or if it has sparse layers, a copy with ordinary ones."""
    found = [module for module in model.modules() if isinstance(module, SparseLayer)]
    return clean_copy(model, {id(layer): layer.dense() for layer in found}) if found else model
