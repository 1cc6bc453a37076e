"""Switching modes and backends while we run a user's model, and restoring them afterwards."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.execution.eager import eager_mode
from nni_compress.execution.torch_private import buffer_slots, is_in_forward_mode
from nni_compress.support.progress import Progress


def _gpus_of(tensors: Iterable[Tensor]) -> list[int]:
    return sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})


def generators_of(tensors: Iterable[Tensor]) -> list[torch.Generator]:
    """Return torch's default random generators for the CPU and for the tensors' GPUs."""
    return [torch.default_generator, *(torch.cuda.default_generators[i] for i in _gpus_of(tensors))]


def keeping_random_state(tensors: Iterable[Tensor] = ()) -> AbstractContextManager[None]:
    """Restore the random generators of the CPU and of the tensors' GPUs after the block."""
    return torch.random.fork_rng(devices=_gpus_of(tensors))


@contextmanager
def evaluating(model: nn.Module, *, eagerly: bool = True) -> Iterator[None]:
    """Put the model in eval mode; afterwards restore its modes, buffers and the random state.

    Args:
        eagerly: Bypass `torch.compile`, so that hooks and modes see every operation.
    """
    modes = [(module, module.training) for module in model.modules()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not (buffer.is_meta or getattr(module, "is_read_only", False))
    ]
    try:
        with eager_mode() if eagerly else nullcontext(), keeping_random_state(model.parameters()):
            model.eval()
            yield
    finally:
        for module, training in modes:
            module.training = training
        for module, name, buffer, saved in buffers:
            buffer_slots(module)[name] = buffer
            if buffer.shape == saved.shape and not torch.equal(buffer, saved):
                buffer.detach().copy_(saved)


def training_branches(model: nn.Module) -> None:
    """Make the model take the branches that only training takes, such as auxiliary heads.

    Only containers are put in training mode. Norms and dropout stay in eval mode, so the run is
    deterministic and changes no running statistics.
    """
    for module in model.modules():
        has_children = next(module.children(), None) is not None
        module.training = has_children and not hasattr(module, "running_mean")


@contextmanager
def unfused_attention() -> Iterator[None]:
    """Turn off the fused path on which torch's transformer layers bypass their submodules."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


@contextmanager
def backend_disabled(backend: Any) -> Iterator[None]:
    """Turn off one of `torch.backends`, such as `cudnn`, inside the block."""
    was_enabled, backend.enabled = backend.enabled, False
    try:
        yield
    finally:
        backend.enabled = was_enabled


def gradients_in_eval_mode(model: nn.Module) -> AbstractContextManager[None]:
    """Keep recurrent layers off cuDNN, which differentiates them only in training mode."""
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    return backend_disabled(torch.backends.cudnn) if is_recurrent else nullcontext()


def disable_fused_paths(model: nn.Module, modules: Iterable[nn.Module]) -> None:
    """Make torch's transformer layers call these submodules, instead of reading their weights."""
    modules = set(modules)
    for outer in model.modules():
        if isinstance(outer, nn.TransformerEncoderLayer) and modules & set(outer.modules()):
            outer.activation_relu_or_gelu = 0
        elif isinstance(outer, nn.TransformerEncoder) and modules & set(outer.modules()):
            outer.use_nested_tensor = False


@contextmanager
def entry_point(title: str | None = None) -> Iterator[None]:
    """Decorate a public function. It shows its progress under the title, if it has one.

    It also leaves the caller's `torch.inference_mode`. Tensors from that mode have no version
    counter and can't be trained, so neither our masks nor our results may be created in it.
    """
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        if title is not None:
            stack.enter_context(Progress(title))
        yield


def is_tracing() -> bool:
    """Tell whether `torch.jit.trace` is recording, which sees only torch's own operations."""
    jit: Any = torch.jit
    return bool(jit.is_tracing())


def is_recording() -> bool:
    """Tell whether a graph is being made that must run without this package."""
    return torch.compiler.is_exporting() or is_tracing()


def is_differentiated(x: Tensor, bias: Tensor | None) -> bool:
    """Tell whether a layer's output needs derivatives."""
    wants_gradient = x.requires_grad or (bias is not None and bias.requires_grad)
    return (wants_gradient and torch.is_grad_enabled()) or is_in_forward_mode()
