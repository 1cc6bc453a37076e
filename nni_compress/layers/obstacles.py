"""Recognising weights that can't be changed in place, and saying what to do about them."""

from __future__ import annotations

from torch import Tensor, nn

from nni_compress.errors import ConfigError
from nni_compress.execution.offloading import is_offloaded
from nni_compress.execution.sharding import local_shard
from nni_compress.execution.torch_private import parameter_slots


def obstacle(module: nn.Module, attribute: str) -> str | None:
    """Return why zeros can't be kept in this tensor, with the remedy, or None if they can.

    The text continues a sentence that begins with the tensor's name.
    """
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
    if tensor.is_inference():
        return "was created in torch.inference_mode, so it can't be changed; use a deepcopy"
    if tensor.is_meta:
        if is_offloaded(module):
            return "is offloaded; use prune_by_block, or load the model into memory"
        return "is on the meta device; load the real weights first"
    if type(local_shard(tensor)) is not Tensor:
        return f"is a {type(tensor).__name__}, perhaps quantised; prune the plain float model first"
    return None


def has_unmerged_lora(module: nn.Module) -> bool:
    """Tell whether this is a LoRA layer whose update is still added on top of its weight."""
    return hasattr(module, "lora_A") and not getattr(module, "merged", False)


def is_quantized(model: nn.Module) -> bool:
    return any(type(module).__name__ == "QuantizedWeight" for module in model.modules())


def refuse_quantized(model: nn.Module, work: str) -> None:
    """Raise if the model holds integers. `work` is what needs floats, such as "pruning"."""
    if is_quantized(model):
        raise ConfigError(
            f"the model is quantised, and {work} needs float weights; use the model from before "
            "quantize, or call dequantize first"
        )
