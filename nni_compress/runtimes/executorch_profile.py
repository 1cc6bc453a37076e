"""The time of each of a model's layers in ExecuTorch, from its event tracer.

XNNPACK names its kernels only by their kind. But they run in the order of the graph, whose nodes
know the modules that made them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from nni_compress.formats.executorch.export import Event, Program, profile_program
from nni_compress.formats.spec import Tensors
from nni_compress.layers.blocks import is_inside
from nni_compress.profiling.by_layer import LayerCosts, LayerRun

_PRODUCT = re.compile(r"aten\.(convolution|linear|addmm|mm)$")
_ITS_KERNEL = re.compile(
    r"Convolution|Deconvolution|Fully Connected|native_call_(convolution|linear|addmm|mm)\."
)
_SPANS = "OPERATOR_CALL", "DELEGATE_CALL", "Method::execute"  # these surround the kernels
_PORTABLE = "native_call_"
_HALF_A_STEP = 500  # nanoseconds; XNNPACK rounds its times down to whole microseconds


def profiled_layers(
    program: Program, inputs: Tensors, layers: Sequence[LayerRun], seconds: float
) -> LayerCosts | None:
    """Return the median times, or None if this build of ExecuTorch doesn't trace every product."""
    owners = list(_owners(program, layers))
    runs = profile_program(program.contents, inputs, seconds)
    if not runs or sum(bool(_ITS_KERNEL.match(name)) for name, _ in runs[0]) != len(owners):
        return None
    return LayerCosts.median_of(_by_layer(events, owners) for events in runs)


def _owners(program: Program, layers: Sequence[LayerRun]) -> Iterator[str | None]:
    """Yield each product's layer. One that isn't called is known by its turn inside its module."""
    called = {each.name for each in layers if each.is_called}
    waiting = [each.name for each in layers if not each.is_called]
    for modules in (each.modules for each in program.operations if _PRODUCT.match(each.name)):
        owner = next((name for name in reversed(modules) if name in called), None)
        if owner is None and waiting and is_inside(waiting[0], modules[-1:]):
            owner = waiting.pop(0)
        yield owner


def _by_layer(events: Sequence[Event], owners: Sequence[str | None]) -> LayerCosts:
    costs, waiting = LayerCosts(), iter(owners)
    for name, time in events:
        if name not in _SPANS:
            lost = 0 if name.startswith(_PORTABLE) else _HALF_A_STEP
            costs.add(time + lost, next(waiting) if _ITS_KERNEL.match(name) else None)
    return costs
