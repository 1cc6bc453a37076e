"""vLLM's own model, built and loaded from a folder by its own code, on the CPU.

Its wheel has kernels only for GPUs. So it chooses schemes, creates parameters and fills them as it
always does, and plain torch then stands in for the products, the attention and the experts.
"""

import importlib
import os
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

os.environ["VLLM_TARGET_DEVICE"] = "cpu"

import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from torch.nn import functional as F
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.kernels.linear.mixed_precision.marlin import MarlinLinearKernel
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.model_executor.model_loader import get_model_loader
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype

_PACKAGE = "vllm.model_executor.layers.quantization.compressed_tensors"
_FOR_THE_CACHE = (".q_scale", ".k_scale", ".v_scale", "_zero_point")
_DENSE, _EXPERTS = "schemes.compressed_tensors_", "compressed_tensors_moe.compressed_tensors_moe_"


def _marlin(config):
    """Ask its usual kernel for weights alone whether it would take a layer on a GPU."""
    as_gpu = {"is_cuda": lambda: True, "is_cpu": lambda: False}
    with mock.patch.multiple(current_platform, **as_gpu):
        is_taken, reason = MarlinLinearKernel.can_implement(config)
    assert is_taken, reason
    return mock.Mock(__name__="Marlin")


def _marlin_for_experts(config, quant_config, **_):
    assert marlin_utils.check_moe_marlin_supports_config(config, quant_config.group_size, True)
    return mock.MagicMock(), mock.MagicMock()


_CHOOSERS = {
    (_DENSE + "wNa16", "choose_mp_linear_kernel"): _marlin,
    (_DENSE + "w8a8_int8", "init_int8_linear_kernel"): lambda **_: None,
    (_DENSE + "w8a8_fp8", "init_fp8_linear_kernel"): lambda **_: None,
    (_DENSE + "w8a8_fp8", "expose_input_quant_key"): lambda *_: None,
    (_EXPERTS + "wna16", "select_wna16_moe_backend"): _marlin_for_experts,
    (_EXPERTS + "w8a8_int8", "select_int8_moe_backend"): lambda **_: [mock.MagicMock()] * 2,
    (_EXPERTS + "w8a8_fp8", "select_fp8_moe_backend"): lambda **_: [mock.MagicMock()] * 2,
}


@contextmanager
def loaded(folder):
    """Yield the model. Every parameter of it has come from the folder."""
    options = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 64}
    options |= {"compilation_config": {"custom_ops": ["none"]}}
    with mock.patch.object(current_platform, "check_and_update_config"):  # it wants CPU kernels
        config = EngineArgs(str(folder), dtype="float32", **options).create_engine_config()
    with ExitStack() as stack:
        stack.enter_context(set_current_vllm_config(config))
        hopper = {"return_value": DeviceCapability(9, 0)}
        stack.enter_context(mock.patch.object(current_platform, "get_device_capability", **hopper))
        for (module, name), chooser in _CHOOSERS.items():
            owner = importlib.import_module(f"{_PACKAGE}.{module}")
            stack.enter_context(mock.patch.object(owner, name, chooser))
        if not torch.distributed.is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{folder}/ranks", 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
        stack.callback(distributed.destroy_model_parallel)
        loader = get_model_loader(config.load_config)
        with set_default_torch_dtype(torch.float32):
            model = loader.create_model(vllm_config=config, model_config=config.model_config)
        filled = model.load_weights(loader.get_all_weights(config.model_config, model))
        parameters = dict(model.named_parameters(remove_duplicate=False))
        done = {id(parameters[name]) for name in filled if name in parameters}
        empty = (name for name, each in parameters.items() if id(each) not in done)
        missing = {name for name in empty if not name.endswith(_FOR_THE_CACHE)}
        assert not missing, missing
        yield model.eval()


def scheme_of(layer):
    """Return the name of the class that vLLM chose for a linear layer or for some experts."""
    chosen = getattr(layer, "scheme", None) or layer.quant_method
    return type(chosen).__name__.removeprefix("CompressedTensors")


def layers_of(model):
    for name, module in model.named_modules():
        if isinstance(module, LinearBase):
            yield name, module
        elif isinstance(module, MoERunner):
            yield name, module.routed_experts


def _product(layer, prefix, x, index=slice(None)):
    """Multiply as the layer's scheme says, by the parameters that vLLM has filled."""
    own = {name: each.data[index] for name, each in layer.named_parameters(recurse=False)}
    if (packed := own.get(f"{prefix}weight_packed")) is not None:
        bits = 32 * packed.shape[1] // x.shape[-1]
        weight = unpack_from_int32(packed, bits, torch.Size([len(packed), x.shape[-1]]))
    else:
        weight = own[f"{prefix}weight"]
    if "W8A8Fp8" in scheme_of(layer):
        step = x.abs().amax(-1, keepdim=True) / 448
        x = (x / step).to(torch.float8_e4m3fn).float() * step
    elif "W8A8Int8" in scheme_of(layer):
        step = x.abs().amax(-1, keepdim=True) / 127.5  # the layout's; the kernel's is 0.4% larger
        x = (x / step).round().clamp(max=127) * step
    scales = own.get(f"{prefix}weight_scale", torch.ones(1, 1)).float()
    return F.linear(x, weight.float() * scales.repeat_interleave(x.shape[-1] // scales.shape[1], 1))


def _linear(layer, x, bias=None):
    return _product(layer, "", x) + (0 if bias is None else bias)


def _attention(layer, q, k, v):
    q, k, v = (each.reshape(len(q), -1, layer.head_size).transpose(0, 1) for each in (q, k, v))
    y = F.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=layer.impl.scale, enable_gqa=True
    )
    return y.transpose(0, 1).flatten(1)


def _mixture(runner, hidden_states, router_logits):
    x, experts = hidden_states, runner.routed_experts
    logits = router_logits if runner.gate is None else F.linear(x, runner.gate.weight)
    gates, chosen = logits.softmax(1).topk(experts.top_k)
    gates = gates / gates.sum(1, keepdim=True) if experts.renormalize else gates
    shared = runner.shared_experts
    total = 0 if shared is None else shared._layer(x)  # noqa: SLF001
    for index in range(logits.shape[1]):
        gate, up = _product(experts, "w13_", x, index).chunk(2, 1)
        share = (gates * (chosen == index)).sum(1, keepdim=True)
        total = total + share * _product(experts, "w2_", F.silu(gate) * up, index)
    return total


@torch.no_grad()
def logits_of(model, ids):
    """Run vLLM's forward pass on one text."""
    for module in model.modules():
        if isinstance(module, Attention):
            module.forward = partial(_attention, module)
        elif isinstance(module, MoERunner):
            module.forward = partial(_mixture, module)
        elif hasattr(getattr(module, "quant_method", None), "apply"):
            module.quant_method.apply = _linear
    return model.compute_logits(model(ids, torch.arange(len(ids))))
