"""Running a user's model without leaving a trace on it."""

from __future__ import annotations

import copy
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError
from nni_compress.execution.eager import eager_token

GUARDS = "_pruning_guards"  # the attribute through which a module owns its masks

_Model = TypeVar("_Model", bound=nn.Module)


def unwrap(model: nn.Module, name: str = "model") -> nn.Module:
    """The user's own model, from inside `torch.compile` and data-parallel wrappers."""
    if not isinstance(model, nn.Module):
        is_holder = isinstance(getattr(model, "model", None), nn.Module)
        raise ConfigError(
            f"{name} is a {type(model).__name__}, but must be an nn.Module"
            + "; pass its .model" * is_holder
        )
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif (compiled := model._modules.get("_orig_mod")) is not None:
            model = compiled
        else:
            return model


def _gpus_of(tensors: Iterable[Tensor]) -> list[int]:
    return sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})


def generators_of(tensors: Iterable[Tensor]) -> list[torch.Generator]:
    """Torch's own generators: the CPU's, and those of the GPUs that hold the tensors."""
    return [torch.default_generator, *(torch.cuda.default_generators[i] for i in _gpus_of(tensors))]


def keeping_random_state(tensors: Iterable[Tensor] = ()) -> AbstractContextManager[None]:
    """Put those generators back afterwards."""
    return torch.random.fork_rng(devices=_gpus_of(tensors))


@contextmanager
def evaluating(model: nn.Module, *, eagerly: bool = True) -> Iterator[None]:
    """Put the model in eval mode; afterwards restore its modes, buffers and the random state.

    Args:
        eagerly: Bypass `torch.compile`, so that hooks and modes see every operation.
    """
    token = eager_token() if eagerly else None
    modes = [(module, module.training) for module in model.modules()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        with keeping_random_state(model.parameters()):
            model.eval()
            yield
    finally:
        del token
        for module, training in modes:
            module.training = training
        for module, name, buffer, saved in buffers:
            module._buffers[name] = buffer
            if buffer.shape == saved.shape and not torch.equal(buffer, saved):
                buffer.detach().copy_(saved)


def training_branches(model: nn.Module) -> None:
    """Take the paths that only training takes, with norms and dropout still in eval mode."""
    for module in model.modules():
        module.training = next(module.children(), None) is not None and not hasattr(
            module, "running_mean"
        )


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
    """Turn off one of `torch.backends`, such as `cudnn`."""
    was_enabled, backend.enabled = backend.enabled, False
    try:
        yield
    finally:
        backend.enabled = was_enabled


def gradients_in_eval_mode(model: nn.Module) -> AbstractContextManager[None]:
    """Keep recurrent layers off cuDNN, which differentiates them only in training mode."""
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    return backend_disabled(torch.backends.cudnn) if is_recurrent else nullcontext()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until a short block has ended, lest it leave a model half changed."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received: list[Any] = []
    signal.signal(signal.SIGINT, lambda *details: received.append(details))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if received:
        handler(*received[0])


class LocalHook:
    """A module hook that does nothing in copies and pickles of the module."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        # `None.__init__` takes any arguments and returns None: a no-op that unpickles even where
        # this package isn't installed.
        return getattr, (None, "__init__")


def clean_copy(model: _Model, replacements: Mapping[int, Any] | None = None) -> _Model:
    """A deep copy without the inert remains of a pruner's hooks.

    Args:
        replacements: What to put in the copy in place of some objects, by their `id`.
    """
    # Autograd's own results can't be copied, and a model may have kept some from its last run.
    kept = (v for m in model.modules() for v in vars(m).values() if isinstance(v, Tensor))
    memo = {id(tensor): tensor.detach().clone() for tensor in kept if not tensor.is_leaf}
    twin = copy.deepcopy(model, memo | dict(replacements or {}))
    for module in twin.modules():
        vars(module).pop(GUARDS, None)
        if isinstance(module, nn.RNNBase) and not replacements:
            module.flatten_parameters()  # for cuDNN; a copy's weights lie apart
        for hooks in (module._forward_hooks, module._load_state_dict_post_hooks):
            for key in [key for key, hook in hooks.items() if hook == None.__init__]:  # type: ignore[misc]
                del hooks[key]
                module._forward_hooks_with_kwargs.pop(key, None)
    return twin
