"""The module that takes the place of a quantised layer's weight."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.errors import warn
from nni_compress.execution.torch_private import buffer_slots
from nni_compress.kernels.integer import operators, packing
from nni_compress.kernels.integer.deferred import Deferred, kept_input
from nni_compress.kernels.integer.matrix import (
    TENSORS,
    IntegerMatrix,
    Mode,
    has_integer_kernel,
    pairs_of,
)
from nni_compress.kernels.integer.proxy import Run
from nni_compress.kernels.integer.shortcut import Repeat, Shortcut, is_plain, state_of
from nni_compress.kernels.read_only import EDIT_WOULD_BE_LOST
from nni_compress.layers.adapter import parse_call
from nni_compress.layers.calls import LayerCall
from nni_compress.layers.layout import Axis

# The functions whose calls can be repeated, with the positions of their input, weight and bias.
_REPEATED = {
    "linear": itemgetter(0, 1, 2),
    "conv2d": itemgetter(0, 1, 2),
    "addmm": itemgetter(1, 2, 0),
}


class QuantizedWeight(IntegerMatrix, nn.Module):
    """What a quantised layer has as its `weight`.

    It is a module, so its tensors are in the `state_dict`, and follow `.to()`. Tied layers share
    one. Users' pickles name this class, so it must stay importable from here.
    """

    is_read_only = True  # running it changes no buffer, so `evaluating` needn't copy them

    def __init__(
        self, shape: torch.Size, outputs: Axis, dtype: torch.dtype, mode: Mode, **tensors: Any
    ) -> None:
        super().__init__()
        self.shape, self.outputs, self.mode, self.training = shape, outputs, mode, False
        self.inputs = math.prod(shape) // outputs.size(shape)
        for name in TENSORS:
            self.register_buffer(name, tensors.get(name))
        self.register_buffer("like", self.codes.new_empty(0, dtype=dtype), persistent=False)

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
        if not torch.compiler.is_compiling() and name in _REPEATED and len(args) > 2 and not kwargs:
            x, weight, bias = _REPEATED[name](args)
            if type(weight) is cls and (y := cls._again(weight, name, x, bias, args)) is not None:
                return y
        return super().__torch_function__(func, types, args, kwargs)

    def _again(self, name: str, x: Any, bias: Any, args: tuple[Any, ...]) -> Tensor | None:
        """Return a layer's output by the short way, or None if there is none for this call."""
        if self.training or isinstance(bias, IntegerMatrix) or not is_plain(x, bias):
            return None
        form = (_stored(x).shape, x.step) if type(x) is Deferred else x.shape
        state = state_of((*buffer_slots(self).values(), bias))
        key = name, form, args[3:], self.mode, state, operators.INSTRUCTIONS
        shortcut = self.__dict__.get("_shortcut")
        if type(shortcut) is not Shortcut or shortcut.key != key:
            shortcut = self.__dict__["_shortcut"] = Shortcut(key, self._prepare(name, args))
        return None if shortcut.repeat is None else shortcut.repeat(x)

    def _prepare(self, name: str, args: tuple[Any, ...]) -> Repeat | None:
        call, mode = parse_call(name, args, {}), self.mode
        if call is None or call.outputs.dim != self.outputs.dim or not self.may_use_kernel(call):
            return None
        x, window, bias = call.input.tensor, call.input.window, call.bias
        if mode.rounds_output or not mode.channels_last or not x.numel():
            return None
        if window is None and isinstance(x, Deferred):
            return None
        if mode.in_torch is None or not has_integer_kernel(call, self.group_size):
            is_few = x.numel() <= operators.FEW_TOKENS * self.inputs and window is None
            fits = not (self.group_size or self.inputs) % operators.GROUP_MULTIPLE
            if not (is_few and fits) or mode.in_torch is not None or self.factors is not None:
                return None
            return operators.expansion_launch(
                x.shape[:-1], self.inputs, self.codes, self.scales, bias
            )
        input_range = self.input_range if mode.in_torch == "static" else None
        others = self.scales, bias, self.factors, input_range, mode.is_sparse
        if window is None:
            return operators.integer_launch(x, self.codes, [], None, *others)
        if (given := x.bytes_in(self.range_of_bytes) if isinstance(x, Deferred) else x) is None:
            return None
        output_range = self.output_range if mode.hands_on_bytes else None
        codes, pairs = self.codes, pairs_of(window)
        launch = operators.integer_launch(
            given.permute(0, 2, 3, 1), codes, pairs, output_range, *others
        )
        step = None if output_range is None else float(output_range[0])

        def in_floats(pixels: Tensor) -> Tensor:
            return operators.integer_product(pixels, codes, pairs, None, *others).permute(
                0, 3, 1, 2
            )

        def repeat(x: Any) -> Tensor | None:
            if isinstance(x, Deferred) and not x.is_rectified:
                return None
            pixels = _stored(x).permute(0, 2, 3, 1)
            pixels = pixels if step is None else kept_input(pixels)
            if (y := launch(pixels)) is None:
                return None
            y = y.permute(0, 3, 1, 2)
            return y if step is None else Deferred.of(y, step, partial(in_floats, pixels))

        return repeat

    def product(self, call: LayerCall, run: Run) -> Tensor:
        if self.training and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            warn(
                "the weights of a quantised model are integers, which no optimizer can change; to "
                "train them, call dequantize first, or use QATQuantizer on the float model"
            )
        return super().product(call, run)

    def extra_repr(self) -> str:
        return f"{list(self.shape)}, bits={self.bits}, activations={self.mode.in_torch}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Follow the model to another device, but keep the scales exact if it changes its dtype."""
        self.like = fn(self.like)
        vars(self).pop("_shortcut", None)
        for name in TENSORS:
            if (old := self._buffers[name]) is not None:
                new = fn(old)
                self._buffers[name] = new if new.dtype == old.dtype else old.to(new.device)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        vars(self).pop("_shortcut", None)
        for source in (self.codes, self.scales):
            packing.forget_derived(source)
        super()._load_from_state_dict(*args, **kwargs)


def _stored(x: Any) -> Any:
    """Return the tensor that holds a plain input's values, as floats or as bytes."""
    return x.rounded if type(x) is Deferred else x
