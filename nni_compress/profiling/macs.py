"""Counting multiply-accumulates (MACs)."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from nni_compress.execution.batches import fresh_example, run_example
from nni_compress.execution.modes import backend_disabled, evaluating, unfused_attention
from nni_compress.execution.watching import hooked
from nni_compress.layers.adapter import LayerAdapter, adapter_for
from nni_compress.layers.calls import ModuleCall


def count_macs(model: nn.Module, dummy_input: Any) -> Counter[str]:
    """Return the MACs of each module's own `forward`, without its submodules', by module name."""
    scopes, counted = [""], 0
    macs: Counter[str] = Counter()

    def credit() -> None:
        """Give the MACs since the previous hook to the innermost module that was running."""
        nonlocal counted
        macs[scopes[-1]] += total() - counted
        counted = total()

    def enter(name: str, *_: Any) -> None:
        credit()
        scopes.append(name)

    def leave(*_: Any) -> None:
        credit()
        scopes.pop()

    modules = dict(model.named_modules())
    with evaluating(model), counting_macs(model) as total, hooked(modules, enter, leave):
        run_example(model, fresh_example(model, dummy_input))
        credit()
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

    def leave(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        nonlocal correction
        seen = total() - starts.pop()
        has_layers = any(next(child.parameters(), None) is not None for child in module.children())
        correction += adapter_for(module).macs(ModuleCall(args, kwargs, output)) or 0
        correction -= 0 if has_layers else seen

    modules = (module for model in models for module in model.modules())
    counting = [each for each in modules if type(adapter_for(each)).macs is not LayerAdapter.macs]
    with (
        hooked(counting, lambda *_: starts.append(total()), leave),
        backend_disabled(torch.backends.mkldnn),
        backend_disabled(torch.backends.cudnn),
        unfused_attention(),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        yield total
