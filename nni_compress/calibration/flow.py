"""Recording, from one run, which operations read each tensor. No activation is kept."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from nni_compress.calibration.lockstep import LayerMode
from nni_compress.execution.batches import first_tensor, map_tensors, tensors_in
from nni_compress.execution.modes import evaluating, unfused_attention
from nni_compress.execution.outputs import output_tensors, predictions
from nni_compress.execution.self_edits import written_by
from nni_compress.execution.watching import hooked
from nni_compress.layers.adapter import parse_call
from nni_compress.layers.calls import LayerCall, LayerInput
from nni_compress.layers.per_channel import running_affine


class Visit(NamedTuple):
    """The start of a module's call. A *time* is the number of layer calls so far."""

    module: nn.Module
    time: int


@dataclass(eq=False)
class Value:
    """A tensor, up to any change in place.

    Attributes:
        readers: The operations that read it. The model's output counts as one.
        received: The first call that had it as its input.
        returned: The outermost call that made it from one tensor, and that tensor's `received`.
        returned_by: The modules that returned it before anything read it, the innermost first.
    """

    shape: torch.Size
    dtype: torch.dtype
    readers: list[Operation] = field(default_factory=list)
    received: Visit | None = None
    returned: tuple[Visit, Visit] | None = None
    returned_by: list[nn.Module] = field(default_factory=list)


@dataclass(eq=False)
class Operation:
    """A call of a torch function.

    Attributes:
        args, kwargs: With a `Value` in place of each tensor that isn't the model's own.
        operands: Those values.
        norm: The module with running statistics that made the call, if one did.
        call: If it applies a layer's weight, its arguments, with an input on the meta device.
    """

    name: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    operands: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    norm: nn.Module | None = None
    call: LayerCall | None = None
    time: int = 0

    @property
    def operand(self) -> Any:
        """The first argument, however it was passed."""
        return self.args[0] if self.args else self.kwargs.get("input")

    @property
    def readers(self) -> list[Operation]:
        return [reader for result in self.results for reader in result.readers]

    @property
    def only_reader(self) -> Operation | None:
        return self.readers[0] if len(self.readers) == 1 else None


class Flow(LayerMode):
    """The operations of one run in eval mode.

    Attributes:
        uses: The operations that read each of the model's own tensors, by its `id`.
        calls: How often each module ran.
        predictions: The outputs by which the model is judged.
    """

    def __init__(self, model: nn.Module, run: Callable[[nn.Module], Any]) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.uses: defaultdict[int, list[Operation]] = defaultdict(list)
        self.calls = Counter[nn.Module]()
        self._own = set(map(id, (*model.parameters(), *model.buffers())))
        self._norms = set(filter(running_affine, model.modules()))
        self._values = WeakIdKeyDictionary()
        self._open: dict[nn.Module, Visit] = {}
        self._time = 0
        hooks = hooked(model.modules(), self._enter, self._leave)
        with evaluating(model), unfused_attention(), torch.no_grad(), hooks, self:
            outputs = run(model)
        self._record(Operation("output"), (output_tensors(outputs),), {})
        self.predictions = list(map(self._value, predictions(outputs).values()))

    def products_of(self, weight: Tensor) -> list[Operation]:
        return [use for use in self.uses[id(weight)] if use.call and use.call.weight is weight]

    def only_product(self, weight: Tensor) -> Operation | None:
        """Return the call that applies a weight, if there is one and nothing else reads it."""
        products = self.products_of(weight)
        return products[0] if len(products) == len(self.uses[id(weight)]) == 1 else None

    def _value(self, tensor: Tensor) -> Value:
        value: Value = self._values.setdefault(tensor, Value(tensor.shape, tensor.dtype))
        return value

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.calls[module] += 1
        self._open[module] = Visit(module, self._time)
        if (x := first_tensor(args, kwargs)) is not None:
            self._value(x).received = self._value(x).received or self._open[module]

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        visit = self._open.pop(module, Visit(module, self._time))
        is_unary = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        if is_unary and isinstance(output, Tensor) and (source := self._value(args[0]).received):
            self._value(output).returned = visit, source
        if isinstance(output, Tensor) and not self._value(output).readers:
            self._value(output).returned_by.append(module)

    def _record(self, operation: Operation, args: Any, kwargs: Any) -> Operation:
        def read(tensor: Tensor) -> Tensor | Value:
            if id(tensor) in self._own:
                self.uses[id(tensor)].append(operation)
                return tensor
            operation.operands.append(value := self._value(tensor))
            value.readers.append(operation)
            return value

        operation.args, operation.kwargs = map_tensors(read, (args, kwargs))
        if (call := operation.call) is not None:
            self._time += 1
            shape_only = torch.empty(call.input.tensor.shape, device="meta")
            operation.call = replace(call, input=LayerInput(shape_only, call.input.window))
        operation.time = self._time
        operation.norm = next((module for module in self._open if module in self._norms), None)
        self.operations.append(operation)
        return operation

    def on_fused(self, call: LayerCall) -> None:
        self._record(Operation("attention", call=call), (call.weight,), {})

    def on_call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if (outputs := list(tensors_in(result))) or name == "__setitem__":
            call = parse_call(name, args, kwargs)
            operation = self._record(Operation(name, call=call), args, kwargs)
            is_changed = name.startswith("__i") or kwargs.get("inplace")
            is_changed = is_changed or written_by(func, args, kwargs)
            for tensor in outputs:
                # Dropout in eval mode, and the like, return the tensor that they were given.
                old = Value(tensor.shape, tensor.dtype) if is_changed else self._value(tensor)
                self._values[tensor] = replace(old, readers=[], returned_by=[])
                operation.results.append(self._values[tensor])
        return result
