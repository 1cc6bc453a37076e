"""The module that takes the place of a quantised layer's weight."""

from __future__ import annotations

import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.errors import warn
from nni_compress.execution.graphs import is_capturing
from nni_compress.execution.modes import is_differentiated, is_tracing
from nni_compress.execution.torch_private import buffer_slots, is_any_autocast_enabled
from nni_compress.layers.adapter import parse_call
from nni_compress.layers.calls import LayerCall
from nni_compress.layers.layout import Axis
from nni_compress.number_formats.base import FORMATS, Format
from nni_compress.quantized.deferred import Deferred
from nni_compress.quantized.derived import forget_derived, state_of
from nni_compress.quantized.matrix import TENSORS, Function, QuantizedMatrix
from nni_compress.quantized.mode import Mode
from nni_compress.quantized.proxy import Run, WeightProxy, runner
from nni_compress.quantized.read_only import EDIT_WOULD_BE_LOST

# The functions whose calls are cached, with the positions of their input, weight and bias.
_CACHED = {
    "linear": itemgetter(0, 1, 2),
    "conv2d": itemgetter(0, 1, 2),
    "addmm": itemgetter(1, 2, 0),
}


class QuantizedWeight(QuantizedMatrix, nn.Module):
    """What a quantised layer has as its `weight`.

    It is a module, so its tensors are in the `state_dict`, and follow `.to()`. Tied layers share
    one. Users' pickles name this class.
    """

    is_read_only = True  # running it changes no buffer, so `evaluating` needn't copy them
    _latest: tuple[Any, Function] | None = None

    def __init__(
        self,
        shape: torch.Size,
        outputs: Axis,
        dtype: torch.dtype,
        format: Format,
        mode: Mode,
        **tensors: Any,
    ) -> None:
        super().__init__()
        self.shape = shape
        self.outputs = outputs
        self.inputs = math.prod(shape) // outputs.size(shape)
        self.format = format
        self.mode = mode
        for name in TENSORS:
            self.register_buffer(name, tensors.get(name))
        self.register_buffer("like", self.codes.new_empty(0, dtype=dtype), persistent=False)
        self.eval()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None}  # that holds addresses

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        buffer_slots(self).setdefault("next_range", None)
        if "format" not in state:  # the second release had only two, and told them by their tensors
            name, groups = (
                "int8" if self.codes.dtype == torch.int8 else "int4",
                self.scales.shape[1],
            )
            self.format = FORMATS[name](None if groups == 1 else self.inputs // groups)

    def __getattr__(self, name: str) -> Any:
        buffers = self.__dict__.get("_buffers", ())
        return buffers[name] if name in buffers else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("data", "real"):
            raise RuntimeError(EDIT_WOULD_BE_LOST)
        super().__setattr__(name, value)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise RuntimeError(EDIT_WOULD_BE_LOST)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if not torch.compiler.is_compiling() and name in _CACHED and len(args) > 2 and not kwargs:
            x, weight, bias = _CACHED[name](args)
            if type(weight) is cls and (function := cls._cached(weight, func, x, bias, args)):
                return function(x)
        return super().__torch_function__(func, types, args, kwargs)

    def _cached(self, func: Any, x: Any, bias: Any, args: tuple[Any, ...]) -> Function | None:
        """Return what `prepare` gave for the latest call, unless anything has changed since.

        Preparing takes longer than the product of one token does.
        """
        tensors = buffer_slots(self)
        if type(x) is Deferred:
            form: Any = x.form()
        elif type(x) is Tensor and x.dtype == tensors["like"].dtype and not x.is_nested:  # type: ignore[union-attr]
            form = x.shape, x.device
        else:
            return None
        if self.training or isinstance(bias, WeightProxy) or is_tracing():
            return None
        if is_differentiated(x, bias):
            return None
        is_autocast = is_any_autocast_enabled()
        key = func, form, args[3:], self.mode, is_autocast, state_of((*tensors.values(), bias))
        if self._latest is None or self._latest[0] != key:
            call = parse_call(func.__name__, args, {})
            if call is None or call.outputs.dim != self.outputs.dim or is_capturing(self.device):
                return None
            vars(self)["_latest"] = key, self.prepare(call, runner(func, args, {}))
        return self._latest[1]  # type: ignore[index]

    def product(self, call: LayerCall, run: Run) -> Tensor:
        if self.training and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            warn(
                "the weights of a quantised model are integers, which no optimizer can change; to "
                "train them, call dequantize first, or use QATQuantizer on the float model"
            )
        return super().product(call, run)

    def extra_repr(self) -> str:
        return f"{list(self.shape)}, {self.format.name}, activations={self.mode.activations}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Follow the model to another device, but keep the scales exact if it changes its dtype."""
        self.like = fn(self.like)
        vars(self).pop("_latest", None)
        for name in TENSORS:
            if (old := self._buffers[name]) is not None:
                new = fn(old)
                self._buffers[name] = new if new.dtype == old.dtype else old.to(new.device)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        vars(self).pop("_latest", None)
        for source in (self.codes, self.scales):
            forget_derived(source)
        super()._load_from_state_dict(*args, **kwargs)
