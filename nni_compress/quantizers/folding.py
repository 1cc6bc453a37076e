"""Taking the norms that have running statistics into the layers before them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from nni_compress.calibration.flow import Flow
from nni_compress.execution.batches import device_of
from nni_compress.execution.closeness import difference, tolerance
from nni_compress.execution.modes import evaluating
from nni_compress.execution.tensors import join
from nni_compress.execution.torch_private import has_hooks, parameter_slots
from nni_compress.layers.per_channel import running_affine, without_norm
from nni_compress.layers.weight import LayerWeight
from nni_compress.quantizers.targets import Target
from nni_compress.surgery import check
from nni_compress.surgery.edits import Edit, FoldNorm, ResizeTensor, Surgery
from nni_compress.surgery.probes import Probe

_Model = TypeVar("_Model", bound=nn.Module)


def fold_norms(
    model: _Model, targets: Sequence[Target], probes: Sequence[Probe]
) -> tuple[_Model, dict[str, Tensor]]:
    """Return the model with its norms folded, and the gain that each weight took in, by its name.

    A norm is folded only if it is the one reader of a layer's output. If the result fails on one
    of the probes, as when the model's code reads a norm's attributes, the model itself is returned.
    """
    names = {module: name for name, module in model.named_modules()}
    gains, edits = {}, list[Edit]()
    for layer, norm in foldable(model, targets, probes[0]):
        affine = running_affine(norm)
        assert affine is not None
        (gain, shift), weight = affine, layer.weight
        bias = shift if layer.bias_ref is None else shift + gain * layer.bias_ref.tensor.detach()
        scaled = (weight * gain.view(-1, *[1] * (weight.ndim - 1))).to(weight.dtype)
        if scaled.isfinite().all():
            gains[layer.tensor_fqn] = gain.float()
            edits.append(ResizeTensor(layer.tensor_fqn, layer.as_stored(scaled).contiguous()))
            edits.append(ResizeTensor(join(layer.name, "bias"), bias.to(weight.dtype)))
            edits.append(FoldNorm(names[norm]))
    folded = Surgery(edits).on_copy(model) if edits else model
    if edits and all(check.agrees(folded, model, probe) for probe in probes):
        return folded, gains
    return model, {}


def foldable(
    model: nn.Module, targets: Sequence[Target], probe: Probe
) -> list[tuple[LayerWeight, nn.Module]]:
    """Return each layer that can take in the norm after it, with that norm."""
    if not any(map(running_affine, model.modules())):
        return []
    flow = Flow(model, probe)
    layers = (target.layer for target in targets if "output" not in (target.types or ()))
    pairs = ((layer, _norm_after(layer, flow)) for layer in layers)
    return [(layer, norm) for layer, norm in pairs if norm is not None]


def _norm_after(layer: LayerWeight, flow: Flow) -> nn.Module | None:
    """Return the norm that can be folded into a layer, if there is one."""
    product = flow.only_product(layer.ref.tensor)
    norms = {reader.norm for reader in product.readers} if product else set()
    if not product or not product.call or len(norms) != 1 or (norm := norms.pop()) is None:
        return None
    received, slots = product.call.input, parameter_slots(layer.module)
    is_own = not layer.ref.is_tied and not (layer.bias_ref and layer.bias_ref.is_tied)
    is_plain = "bias" in slots and product.call.bias is slots["bias"] and is_own
    is_by_channel = received.tensor.ndim + received.channel_dim == 1
    if not (is_plain and is_by_channel) or flow.calls[norm] > 1 or has_hooks(norm):
        return None
    return norm if _is_affine(norm, layer, received.tensor.ndim) else None


@torch.no_grad()
def _is_affine(norm: nn.Module, layer: LayerWeight, ndim: int) -> bool:
    """Try whether a norm really is its gain and shift, followed by its children."""
    affine = running_affine(norm)
    assert affine is not None
    gain, shift = (each.view(-1, *[1] * (ndim - 2)) for each in affine)
    noise = torch.randn(4, len(gain), *[2] * (ndim - 2), generator=torch.Generator().manual_seed(0))
    x = (4 * noise).to(device_of(layer.module), layer.ref.tensor.dtype)
    with evaluating(norm):
        expected, actual = norm(x.clone()), without_norm(norm)((x * gain + shift).to(x))
    return difference(actual, expected) <= tolerance(expected)
