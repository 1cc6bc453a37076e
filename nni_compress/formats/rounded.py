"""Writing a model's roundings into a graph, as pairs of a quantise and a dequantise operation.

Runtimes compute an operation with integers if each input comes straight from a dequantise, and its
output goes straight to a quantise. The model's code doesn't call them in quite that pattern. So
while it is traced, we remember which tensors are bytes already, and leave out what changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from nni_compress.execution.batches import map_tensors, tensors_in
from nni_compress.execution.torch_private import version_of
from nni_compress.formats.spec import ExportSpec
from nni_compress.layers.experts import ExpertsAdapter
from nni_compress.layers.layout import StackedAxis
from nni_compress.quantized import operations, points
from nni_compress.quantized.activations import LARGEST_BYTE
from nni_compress.quantized.proxy import WeightProxy
from nni_compress.quantized.swapping import places_of_weights
from nni_compress.quantized.weight import QuantizedWeight

_Mode = TypeVar("_Mode", bound="RoundingMode")
_LARGEST_BIAS = 1 << 30  # in units of the input's scale times the weight's


class Range(NamedTuple):
    """A range as plain numbers, which stay known while tensors are traced."""

    scale: float
    zero_point: int

    @staticmethod
    def of(tensor: Tensor | None) -> Range | None:
        return None if tensor is None else Range(float(tensor[0]), int(tensor[1]))

    def is_within(self, low: float, high: float) -> bool:
        first, last = ((byte - self.zero_point) * self.scale for byte in (0, LARGEST_BYTE))
        return low * 1.0001 <= first and last <= high * 1.0001


_GATE = Range(1 / LARGEST_BYTE, 0)


class _Bytes(NamedTuple):
    """What rounding made of a tensor. `are_exact` says that the tensor has these very values."""

    integers: Tensor
    range: Range
    are_exact: bool
    version: int


class RoundingMode(TorchFunctionMode):
    """The mode to trace a model in. A subclass has one program's two operations.

    Attributes:
        ranges: All in which it may be asked to round.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._known = WeakIdKeyDictionary()
        self._silus = WeakIdKeyDictionary()  # the bytes that each is of, and its own version
        self.is_symmetric = any(weight.mode.is_symmetric for weight in places_of_weights(model))
        self._points = {
            (module, side): Range.of(points.range_at(module, side))
            for module in model.modules()
            for side in points.rounded_sides(module)
        }
        own = (each for weight in places_of_weights(model) for each in exported_ranges(weight))
        self.ranges = set(filter(None, [*own, *self._points.values()]))
        self.ranges |= set() if self.is_symmetric else {_GATE}

    def quantize(self, x: Tensor, range_: Range) -> Tensor:
        raise NotImplementedError

    def dequantize(self, integers: Tensor, range_: Range) -> Tensor:
        raise NotImplementedError

    def round(self, x: Tensor, range_: Range) -> Tensor:
        """Return the rounded values, from a dequantise that nothing else reads."""
        known = self._bytes_of(x)
        if known is None or known.range != range_:
            new = _Bytes(self.quantize(self._on_bytes(x), range_), range_, False, version_of(x))
            self._known[x], known = known or new, new
        y = self.dequantize(known.integers, range_)
        self._known[y] = _Bytes(known.integers, range_, True, version_of(y))
        return y

    def _on_bytes(self, x: Tensor) -> Tensor:
        """Compute a SiLU between two roundings as a table and a product, both on bytes.

        That rounds its sigmoid too, which adds far less noise than either of those roundings.
        """
        source, version = self._silus.get(x, (None, None))
        if version != version_of(x) or self.is_symmetric:
            return x
        first, second = (self.dequantize(source.integers, source.range) for _ in range(2))
        return first * self.round(second.sigmoid(), _GATE)

    def _bytes_of(self, x: Tensor) -> _Bytes | None:
        known: _Bytes | None = self._known.get(x)
        return known if known is not None and known.version == version_of(x) else None

    def _afresh(self, x: Tensor) -> Tensor:
        known = self._bytes_of(x)
        return x if known is None else self.round(x, known.range)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is points.rounded_at:
            return self.round(args[2], self._points[args[:2]])  # type: ignore[arg-type]
        known = [self._bytes_of(each) for each in tensors_in(args)]
        if not any(each and each.are_exact for each in known) or not all(known):
            return func(*args, **kwargs)
        first: Any = known[0]
        clamp = operations.clamp_of(name, args, kwargs)
        if clamp and first.range.is_within(*clamp):
            return args[0]
        if operations.only_moves(name, args, kwargs):
            if name in ("contiguous", "dropout"):  # a graph has no layouts, and doesn't train
                return args[0]
            return self.round(func(self._afresh(args[0]), *args[1:], **kwargs), first.range)
        if name == "silu":
            y = func(*args, **kwargs)
            self._silus[y] = first, version_of(y)
            return y
        # A sum takes a shortcut as the convolution beside it has rounded it.
        if operations.plain_name(name) in ("add", "mul", "cat", "mean"):
            is_in_place = name.startswith("__i") or name in ("add_", "mul_")
            args = (*args[:is_in_place], *map_tensors(self._afresh, args[is_in_place:]))
        return func(*args, **kwargs)

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def inside(*args: Any) -> Any:
            self._known.clear()
            with self:
                return function(*args)

        return inside


def exported_ranges(weight: QuantizedWeight) -> tuple[Range | None, Range | None]:
    """Return the ranges in which a file rounds a layer's input and its output.

    A convolution computes with integers only if it has both. Otherwise, a rounding of its input
    that is only for speed is left out.
    """
    taken, given = Range.of(weight.static_range), Range.of(weight.output_range)
    is_convolution = weight.ndim > 2 and not isinstance(weight.outputs, StackedAxis)
    if is_convolution and taken and given and not weight.group_size:
        return taken, given
    is_needless = is_convolution and weight.mode.is_optional
    return None if is_needless else taken, given if weight.mode.rounds_output else None


def fitted_to_bias(
    codes: Tensor, scales: Tensor, taken: Range, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return a static layer's codes and scales. Its bias is int32, so tiny filters get coarser."""
    least = 0 if bias is None else bias.abs() / _LARGEST_BIAS / taken.scale
    coarser = scales.abs().clamp(min=least).clamp(min=1e-30)
    ratios = (scales / coarser).view(-1, *[1] * (codes.ndim - 1))
    return (codes * ratios).round().to(torch.int8), coarser


class StandIn(WeightProxy, nn.Module):
    """What takes the place of a quantised weight while the model is traced."""

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            return super().__getattr__(name)


@contextmanager
def in_forms(
    spec: ExportSpec,
    rounding: _Mode,
    make: Callable[[_Mode, QuantizedWeight, Tensor | None], StandIn],
) -> Iterator[ExportSpec]:
    """Yield a spec to trace inside the block, where `make` replaces each weight, given its bias."""
    traced = replace(spec, function=rounding.around(spec.function)) if spec.is_rounded else spec
    with ExitStack() as stack:
        for experts in map(ExpertsAdapter, spec.model.modules()):
            if experts.has_stacks():
                vars(experts.module)["forward"] = experts.traceable_forward
                stack.callback(vars(experts.module).pop, "forward")
        for weight, places in places_of_weights(spec.model).items():
            bias = getattr(places[0].module, "bias", None) if len(places) == 1 else None
            stand_in = make(rounding, weight, bias.detach() if isinstance(bias, Tensor) else None)
            for place in places:
                setattr(place.module, place.attribute, stand_in)
                stack.callback(setattr, place.module, place.attribute, weight)
        yield traced
