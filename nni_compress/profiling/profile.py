"""Profiling a model: its parameters, multiply-accumulates (MACs), file size and latency."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from nni_compress.execution.batches import fresh_example, run_example
from nni_compress.execution.models import unwrap
from nni_compress.execution.modes import (
    backend_disabled,
    evaluating,
    outside_inference_mode,
    unfused_attention,
)
from nni_compress.formats.save import to_file
from nni_compress.kernels.sparse.layers import as_dense
from nni_compress.layers.adapter import adapter_for, weights_of
from nni_compress.profiling.timing import latencies_ms
from nni_compress.support.tables import Rows, format_table


@dataclass(frozen=True)
class LayerProfile:
    """The parameters and MACs of one module, not counting those of its submodules."""

    name: str
    type: str
    params: int
    nonzeros: int
    macs: int


@dataclass(frozen=True, repr=False)
class Profile(Rows[LayerProfile]):
    """A model's costs on one example input. It prints as a table with a row for each layer.

    MACs and latency are for the whole example; they are not divided by its batch size.

    Attributes:
        macs: Multiply-accumulates in matrix products, convolutions and attention.
            Multiplications by zero weights are counted too.
        bytes: The size of the file that `save` writes.
        latency_ms: The median time of a forward pass on the model's device.
    """

    layers: tuple[LayerProfile, ...]
    params: int
    nonzeros: int
    macs: int
    bytes: int
    latency_ms: float

    def __repr__(self) -> str:
        total = LayerProfile("total", "", self.params, self.nonzeros, self.macs)
        rows = [
            [row.name, row.type, f"{row.params:,}", f"{row.nonzeros:,}", f"{row.macs:,}"]
            for row in (*self.layers, total)
        ]
        table = format_table(["layer", "type", "params", "non-zeros", "MACs"], rows, "<<>>>")
        return f"{table}\n{self.bytes:,} bytes when saved; {self.latency_ms:.3g} ms a call"


@outside_inference_mode
def profile(model: nn.Module, dummy_input: Any) -> Profile:
    """Measure a model's costs in eval mode, without changing it. Tied tensors count once.

    Examples:
        >>> costs = nc.profile(nn.Linear(8, 4), torch.randn(10, 8))
        >>> costs.params, costs.macs
        (36, 320)
    """
    dense = as_dense(unwrap(model))
    macs = count_macs(dense, dummy_input)
    params: Counter[str] = Counter()
    nonzeros: Counter[str] = Counter()
    for name, parameter in dense.named_parameters():
        params[name.rpartition(".")[0]] += parameter.numel()
        nonzeros[name.rpartition(".")[0]] += int(parameter.count_nonzero())
    layers = tuple(
        LayerProfile(name, type(module).__name__, params[name], nonzeros[name], macs[name])
        for name, module in dense.named_modules()
        if params[name] or macs[name]
    )
    size, (latency,) = len(to_file(model).to_bytes()), latencies_ms([model], dummy_input)
    return Profile(layers, params.total(), nonzeros.total(), macs.total(), size, latency)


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
    that torch's `FlopCounterMode` can count. Each layer's adapter adds any MACs it still misses.
    """
    from torch.utils.flop_counter import FlopCounterMode

    uncounted = 0

    def add_uncounted(module: nn.Module, _: Any, output: Any) -> None:
        nonlocal uncounted
        uncounted += adapter_for(module).uncounted_macs(output)

    with (
        ExitStack() as stack,
        backend_disabled(torch.backends.mkldnn),
        backend_disabled(torch.backends.cudnn),
        unfused_attention(),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        for module in {module for model in models for module in model.modules()}:
            if weights_of(module) and not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(add_uncounted))
        yield lambda: counter.get_total_flops() // 2 + uncounted
