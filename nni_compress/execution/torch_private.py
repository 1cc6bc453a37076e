"""Every use of a private name of torch, outside `kernels/`.

Torch has no public way to do these things. They are kept together, so that a release of torch that
changes one of them breaks this file and no other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import sympy
import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from nni_compress.support.patching import patched

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The common base of BatchNorm and InstanceNorm, for any number of dimensions.
NormBase = nn.modules.batchnorm._NormBase


def parameter_slots(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Return the module's own table of parameters. An absent bias is in it, as None."""
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's own table of buffers."""
    return module._buffers


def child_slots(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the module's own table of children. A shared child is in it under each name."""
    return module._modules


def is_persistent(module: nn.Module, attribute: str) -> bool:
    """Tell whether one of the module's tensors is part of its `state_dict`."""
    return attribute not in module._non_persistent_buffers_set


def remove_hooks(module: nn.Module, condition: Callable[[Any], bool]) -> None:
    """Remove the hooks around `forward` and after `load_state_dict` that meet a condition."""
    tables = module._forward_pre_hooks, module._forward_hooks, module._load_state_dict_post_hooks
    for hooks in tables:
        for key in [key for key, hook in hooks.items() if condition(hook)]:
            del hooks[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)
            module._forward_hooks_with_kwargs.pop(key, None)
            module._forward_hooks_always_called.pop(key, None)


def remove_load_hooks(module: nn.Module, name: str) -> None:
    """Remove the hooks before `load_state_dict` whose function has `name` in its own."""
    hooks = module._load_state_dict_pre_hooks
    for key in [key for key, hook in hooks.items() if name in repr(getattr(hook, "hook", hook))]:
        del hooks[key]


def version_of(tensor: Tensor) -> int:
    """Return a counter that rises whenever the tensor is changed in place."""
    return tensor._version


def base_of(tensor: Any) -> Any:
    """Return the tensor that a view was taken of, or else the tensor itself."""
    return tensor if getattr(tensor, "_base", None) is None else tensor._base


def stored_values(tensor: Tensor) -> Tensor:
    """Return a dense tensor itself, or the values of a sparse one, which needn't be coalesced."""
    return tensor._values() if tensor.is_sparse else tensor


def is_in_forward_mode() -> bool:
    """Tell whether tensors may carry tangents, as they do inside `torch.func.jvp`."""
    return torch.autograd.forward_ad._current_level >= 0


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_any_autocast_enabled() -> bool:
    return torch._C._is_any_autocast_enabled()


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Do what `torch.compiler.disable` does, but import the compiler only at the first call."""
    return torch._compile._disable_dynamo(function)


def recurrent_tensor_names(module: nn.RNNBase) -> list[str]:
    """Return the names of the weights and biases of all layers and directions, in their order."""
    return list(module._flat_weights_names)


def refresh_recurrent_weights(module: nn.RNNBase) -> None:
    """Make a recurrent layer notice that its parameters were replaced."""
    module._init_flat_weights()


def explicit_padding(convolution: Any) -> list[int]:
    """Return a convolution's padding in the form that `F.pad` takes."""
    return list(convolution._reversed_padding_repeated_twice)


def disable_fused_attention(attention: nn.MultiheadAttention) -> None:
    """Keep `nn.TransformerEncoderLayer` from running this layer inside its fused kernel."""
    attention._qkv_same_embed_dim = False


def pruning_container(method: prune.BasePruningMethod, attribute: str) -> prune.PruningContainer:
    """Wrap a method so that it chooses only among the weights that an earlier mask has left."""
    container = prune.PruningContainer()
    container._tensor_name = method._tensor_name = attribute
    container.add_pruning_method(method)
    return container


def without_onnx_log() -> AbstractContextManager[Any]:
    """Keep the tracing exporter from printing its whole graph, from C++, when it fails."""
    torch._C._jit_set_onnx_log_enabled(False)
    return patched(torch._C, "_jit_set_onnx_log_enabled", lambda *_: None)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def guards_hold(program: Any, shapes: Sequence[Sequence[int]]) -> bool:
    """Tell whether inputs of these shapes meet all that `torch.export` assumed of their sizes."""
    nodes = {node.name: node for node in program.graph.nodes}
    traced = (nodes[name].meta["val"].shape for name in program.graph_signature.user_inputs)
    pairs = [pair for two in zip(traced, shapes, strict=True) for pair in zip(*two, strict=True)]
    free: list[Any] = [(old.node, new) for old, new in pairs if isinstance(old, torch.SymInt)]
    if not free or any(isinstance(old, int) and old != new for old, new in pairs):
        return False
    values, known = {old._expr: new for old, new in free}, free[0][0].shape_env
    asserted = (each for some in known.deferred_runtime_asserts.values() for each in some)
    # What can't be worked out stays an expression, which equals neither a number nor True.
    return (
        all(old.expr.xreplace(values) == new for old, new in free)
        and all(new in known.var_to_range[old._expr] for old, new in free)
        and all(each.expr.xreplace(values) == sympy.true for each in (*known.guards, *asserted))
    )


def without_modes() -> Any:
    """Return a context in which no `TorchFunctionMode` sees what is done."""
    return torch._C.DisableTorchFunction()


def constant_when_compiled(function: _Function) -> _Function:
    """Do as `torch.compiler.assume_constant_result`, which would take a second to import dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
