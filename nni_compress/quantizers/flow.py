"""Recording, from one run, which operations read each tensor."""

from __future__ import annotations

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from nni_compress.calibration.lockstep import LayerMode
from nni_compress.execution.batches import fresh_example, run_example, tensors_in
from nni_compress.execution.modes import evaluating, unfused_attention
from nni_compress.execution.outputs import output_tensors
from nni_compress.layers.adapter import parse_call
from nni_compress.layers.calls import LayerCall
from nni_compress.layers.per_channel import running_affine
from nni_compress.quantized.proxy import PRODUCTS


@dataclass(eq=False)
class Operation:
    """A call of a torch function, or of a norm that has running statistics.

    Attributes:
        readers: The operations that read its result. The model's output counts as one.
        call: Its arguments, if it is a linear layer or a convolution.
        macs: The multiply-adds of such a call.
        positions: For a convolution, how many each image of its output has.
    """

    name: str
    readers: list[Operation] = field(default_factory=list)
    norm: nn.Module | None = None
    call: LayerCall | None = None
    macs: int = 0
    positions: int = 1

    @property
    def only_reader(self) -> Operation | None:
        return self.readers[0] if len(self.readers) == 1 else None


class Flow(LayerMode):
    """The operations of one run in eval mode.

    Attributes:
        uses: The operations that read each of the model's own tensors or norms, by its `id`.
    """

    def __init__(self, model: nn.Module, example: Any) -> None:
        super().__init__()
        self.uses: defaultdict[int, list[Operation]] = defaultdict(list)
        self._own = set(map(id, model.parameters()))
        self._made_by = WeakIdKeyDictionary()
        self._open_norm: Operation | None = None
        with evaluating(model), unfused_attention(), ExitStack() as stack:
            for norm in filter(running_affine, model.modules()):
                stack.enter_context(norm.register_forward_pre_hook(self._enter_norm))
                stack.enter_context(norm.register_forward_hook(self._leave_norm))
            inputs = fresh_example(model, example)
            with self:
                outputs = run_example(model, inputs)
        self._read(Operation("output"), output_tensors(outputs))

    def products_of(self, weight: Tensor) -> list[Operation]:
        return [each for each in self.uses[id(weight)] if each.call and each.call.weight is weight]

    def only_product(self, weight: Tensor) -> Operation | None:
        """Return the call that applies a weight, if there is one and nothing else reads it."""
        products = self.products_of(weight)
        return products[0] if len(products) == len(self.uses[id(weight)]) == 1 else None

    def _read(self, operation: Operation, inputs: Any) -> None:
        for tensor in tensors_in(inputs):
            if tensor in self._made_by:
                self._made_by[tensor].readers.append(operation)
            if id(tensor) in self._own:
                self.uses[id(tensor)].append(operation)

    def _enter_norm(self, norm: nn.Module, args: tuple[Any, ...]) -> None:
        self._open_norm = Operation("norm", norm=norm)
        self.uses[id(norm)].append(self._open_norm)
        self._read(self._open_norm, args)

    def _leave_norm(self, norm: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self._made_by.update(dict.fromkeys(tensors_in(output), self._open_norm))
        self._open_norm = None

    def on_fused(self, call: LayerCall) -> None:
        self.uses[id(call.weight)].append(Operation("attention", call=call))

    def on_call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if self._open_norm is not None or (name != "__setitem__" and not [*tensors_in(result)]):
            return result
        operation = Operation(name)
        if name in PRODUCTS and (call := parse_call(name, args, kwargs)) is not None:
            operation.call = call
            outputs = max(1, call.outputs.size(call.weight.shape))
            operation.macs = result.numel() * call.weight.numel() // outputs
            operation.positions = result.shape[call.input.channel_dim :][1:].numel()
        self._read(operation, (args, kwargs))
        self._made_by.update(dict.fromkeys(tensors_in(result), operation))
        return result
