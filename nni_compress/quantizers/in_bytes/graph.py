"""A network as its runtime sees it: steps, and the activations that pass between them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from nni_compress.calibration.flow import Flow, Operation, Value
from nni_compress.quantized import operations
from nni_compress.quantized.operations import FLAT_BEYOND, UNLIMITED, Limits
from nni_compress.quantizers.targets import Target

Site = tuple[nn.Module, str]  # a module, and "input" or "output"


@dataclass(eq=False)
class Activation:
    """A tensor, through the operations that only move or clamp its values. It has one range.

    Attributes:
        clamp: The limits of a ReLU that is applied before anything else reads it.
        module: One that returns it before anything reads it, and so can round it for all readers.
    """

    size: int
    maker: Step | None = None
    readers: list[Step] = field(default_factory=list)
    clamp: Limits = UNLIMITED
    module: nn.Module | None = None

    @property
    def steps(self) -> list[Step]:
        return self.readers if self.maker is None else [self.maker, *self.readers]

    @property
    def limits(self) -> Limits:
        """The values beyond which its readers see no difference."""
        lows, highs = zip(*(FLAT_BEYOND.get(r.kind, UNLIMITED) for r in self.readers), strict=True)
        return max(self.clamp[0], min(lows)), min(self.clamp[1], max(highs))

    @property
    def sites(self) -> list[Site]:
        """Where it would be rounded. Without a `module`, each convolution does that for itself."""
        if self.module is not None:
            return [(self.module, "output")]
        return [(each.target.layer.module, "input") for each in self.readers if each.target]


@dataclass(eq=False)
class Step:
    """An operation that computes something.

    Attributes:
        kind: Its key in a runtime's `Costs`, or else the name of its function.
        target: Its layer, if it is one of the convolutions that we may round.
    """

    kind: str
    inputs: list[Activation]
    outputs: list[Activation]
    target: Target | None = None
    macs: int = 0

    @property
    def activations(self) -> list[Activation]:
        return [*self.inputs, *self.outputs]


def is_plain_convolution(target: Target, flow: Flow) -> bool:
    """Tell whether a layer runs once, and returns a 1-D or 2-D convolution as it is."""
    product = flow.only_product(target.layer.ref.tensor)
    if product is None or product.name not in ("conv1d", "conv2d") or target.layer.ref.is_tied:
        return False
    return target.layer.module in product.results[0].returned_by


class Graph:
    """The steps of one run, in their order, and the activations that some step reads."""

    def __init__(self, flow: Flow, convolutions: Sequence[Target]) -> None:
        self.steps: list[Step] = []
        self._flow = flow
        self._of: dict[Value, Activation] = {}
        self._unshared: set[Value] = set()  # all that reads the activation comes after these
        layers = {flow.only_product(each.layer.ref.tensor): each for each in convolutions}
        for operation in flow.operations:
            if not self._passes_on(operation):
                self._add_step(operation, layers)
        self.activations = [each for each in dict.fromkeys(self._of.values()) if each.readers]

    def _activation(self, value: Value) -> Activation:
        return self._of.setdefault(value, Activation(value.shape.numel()))

    def _passes_on(self, operation: Operation) -> bool:
        """Let a result be the same activation as its operand, if it can be."""
        if len(operation.operands) != 1 or len(operation.results) != 1:
            return False
        (operand,), (result,) = operation.operands, operation.results
        call = operation.name, operation.args, operation.kwargs
        is_unshared = operand in self._unshared and len(operand.readers) == 1
        clamp = operations.clamp_of(*call) if is_unshared else None
        if clamp is None and not operations.only_moves(*call):
            return False
        self._of[result] = activation = self._activation(operand)
        if clamp is not None:
            low, high = activation.clamp
            activation.clamp = max(low, clamp[0]), min(high, clamp[1])
        if is_unshared:
            self._note_unshared(result)
        return True

    def _add_step(self, operation: Operation, layers: Mapping[Operation | None, Target]) -> None:
        inputs = [self._activation(each) for each in operation.operands]
        outputs = [self._activation(each) for each in operation.results]
        step = Step(_kind_of(operation), inputs, outputs, layers.get(operation))
        if step.target is not None:
            shape = step.target.layer.shape
            step.kind = "depthwise" if shape[1] == 1 < step.target.layer.groups else "convolution"
            step.macs = shape[1:].numel() * outputs[0].size
        self.steps.append(step)
        for activation in dict.fromkeys(inputs):
            activation.readers.append(step)
        for activation, result in zip(outputs, operation.results, strict=True):
            activation.maker = step
            self._note_unshared(result)

    def _note_unshared(self, value: Value) -> None:
        self._unshared.add(value)
        activation = self._of[value]
        if activation.module is None and value.shape.numel() == activation.size:
            once = (module for module in value.returned_by if self._flow.calls[module] == 1)
            activation.module = next(once, None)


def _kind_of(operation: Operation) -> str:
    name = operations.plain_name(operation.name)
    if operations.is_global_pool(name, operation.args, operation.kwargs):
        return "pool"
    is_float = all(each.dtype.is_floating_point for each in operation.operands)
    is_binary = len(operation.operands) == 2 and not operation.kwargs
    return name if is_float and (is_binary or name not in ("add", "mul")) else "other"
