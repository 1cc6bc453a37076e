"""Counting multiply-accumulates (MACs)."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from nni_compress.execution.batches import fresh_example, run_example
from nni_compress.execution.modes import backend_disabled, evaluating, unfused_attention
from nni_compress.layers.adapter import LayerAdapter, adapter_for
from nni_compress.layers.calls import ModuleCall


def count_macs(model: nn.Module, dummy_input: Any) -> Counter[str]:
    """Return the MACs of each module's own `forward`, without its submodules', by module name."""
    scopes, counted = [""], 0
    macs: Counter[str] = Counter()

    # Whenever a module is entered or left, the MACs since the previous hook are credited to the
    # innermost module that was running.
    def make_hook(update_scopes: Callable[[], object]) -> Callable[..., None]:
        def hook(*_: Any) -> None:
            nonlocal counted
            macs[scopes[-1]] += total() - counted
            counted = total()
            update_scopes()

        return hook

    with ExitStack() as stack, evaluating(model), counting_macs(model) as total:
        for name, module in model.named_modules():
            enter = make_hook(lambda name=name: scopes.append(name))  # type: ignore[misc]
            stack.enter_context(module.register_forward_pre_hook(enter))
            stack.enter_context(module.register_forward_hook(make_hook(scopes.pop)))
        run_example(model, fresh_example(model, dummy_input))
    return macs


@contextmanager
def counting_macs(*models: nn.Module) -> Iterator[Callable[[], int]]:
    """Count the models' MACs inside the block, and yield a function that returns the total so far.

    Fused kernels are turned off, so that attention and recurrent layers run as the matrix products
    that torch's `FlopCounterMode` can count. Where a layer's adapter gives a number, that takes the
    place of what the counter saw of the layer itself.
    """
    from torch.utils.flop_counter import FlopCounterMode

    correction = 0
    starts: list[int] = []

    def total() -> int:
        return int(counter.get_total_flops()) // 2 + correction

    def enter(*_: Any) -> None:
        starts.append(total())

    def leave(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        nonlocal correction
        seen = total() - starts.pop()
        has_layers = any(next(child.parameters(), None) is not None for child in module.children())
        correction += adapter_for(module).macs(ModuleCall(args, kwargs, output)) or 0
        correction -= 0 if has_layers else seen

    with (
        ExitStack() as stack,
        backend_disabled(torch.backends.mkldnn),
        backend_disabled(torch.backends.cudnn),
        unfused_attention(),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        for module in {module for model in models for module in model.modules()}:
            counts_itself = type(adapter_for(module)).macs is not LayerAdapter.macs
            if counts_itself and not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(enter))
                stack.enter_context(module.register_forward_hook(leave, with_kwargs=True))
        yield total
