"""Forward passes that can be paused at a layer, and resumed with other weights.

Python can't pause a function from outside, so each pass has a thread. Only one ever runs at a time.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from nni_compress.execution.batches import map_tensors
from nni_compress.execution.torch_private import (
    is_any_autocast_enabled,
)
from nni_compress.layers import shrunk_attention as attention
from nni_compress.layers.adapter import parse_call
from nni_compress.layers.attention import packed_input
from nni_compress.layers.calls import LayerCall, LayerInput

_LARGE = 1 << 14  # elements from which torch may spread an operation over several threads
_local = threading.local()


class LayerMode(TorchFunctionMode):
    """Sees every operation, with attention layers opened up into their projections."""

    def on_call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def on_fused(self, operation: LayerCall) -> None:
        """Told of a product that is about to happen inside a larger operation."""
        raise NotImplementedError

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is attention.shrunk_attention:
            layer = kwargs["layer"]
            if layer.in_proj_weight is not None:
                self._announce_projections(args, [layer.in_proj_weight])
            with self:
                return attention.attend(*args, **kwargs)
        if func is not F.multi_head_attention_forward:
            return self.on_call(func, args, kwargs)

        given = inspect.signature(func).bind(*args, **kwargs).arguments
        separate = [given.get(f"{part}_proj_weight") for part in "qkv"]
        fused = given["in_proj_weight"]
        self._announce_projections(args[:3], separate if fused is None else [fused])
        weight, bias = given["out_proj_weight"], given["out_proj_bias"]
        identity = {"out_proj_weight": torch.eye(len(weight)).to(weight), "out_proj_bias": None}
        heads, weights = self.on_call(func, (), given | identity)
        return self.on_call(F.linear, (heads, weight, bias), {}), weights

    def _announce_projections(self, inputs: tuple[Tensor, ...], weights: list[Any]) -> None:
        received = [packed_input(inputs)] if len(weights) == 1 else map(LayerInput, inputs)
        for x, weight in zip(received, weights, strict=True):
            self.on_fused(LayerCall(x, weight))


@dataclass(frozen=True)
class Pause:
    """A pass waits at a layer.

    Attributes:
        run: Computes the layer's output with the model's own weights. None inside attention.
    """

    operation: LayerCall
    run: Callable[[], Tensor] | None


class _AbandonedError(BaseException):
    """Unwinds a pass that won't be resumed."""


class Pass(LayerMode):
    """One forward pass, without gradients.

    Args:
        stops: The ids of the weights to pause before. It may change between pauses.
        substitutes: What to use in place of some tensors, by their id. It may change too.

    Attributes:
        pause: Where it waits. None before it starts, and once it has ended.
        notes: For hooks, which reach it through `current_pass`.
    """

    def __init__(
        self, run: Callable[[], Any], stops: Container[int], substitutes: Mapping[int, Tensor]
    ) -> None:
        super().__init__()
        self.pause: Pause | None = None
        self.notes: dict[Any, Any] = {}
        self._run, self._stops, self._substitutes = run, stops, substitutes
        self._to_thread: SimpleQueue[Any] = SimpleQueue()
        self._from_thread: SimpleQueue[Any] = SimpleQueue()
        self._thread = threading.Thread(target=self._main, daemon=True)
        self._is_abandoned = False
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def advance(self) -> None:
        """Run to the next pause, or to the end. The pass's errors are raised here."""
        self.pause = None
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._to_thread.put(None)
        # Large operations are run here, so that all passes share one pool of threads and memory.
        while callable(message := self._from_thread.get()):
            self._to_thread.put(message())
        if isinstance(message, BaseException):
            raise message
        self.pause = message

    def abandon(self) -> None:
        self._is_abandoned, self.pause = True, None
        self._to_thread.put(None)
        if self._thread.ident is not None:
            self._thread.join()
        self.notes.clear()

    def _main(self) -> None:
        _local.current = self
        try:
            if self._stream is not None:  # a new thread starts on the first GPU's default stream
                torch.cuda.set_stream(self._stream)
            with torch.no_grad(), self:
                self._run()
        except _AbandonedError:
            pass  # its traceback would keep the pass's activations alive
        except BaseException as error:
            self._from_thread.put(error)
        else:
            self._from_thread.put(None)

    def _ask(self, message: Pause | Callable[[], Any]) -> Any:
        if not self._is_abandoned:
            self._from_thread.put(message)
            answer = self._to_thread.get()
        if self._is_abandoned:
            raise _AbandonedError
        return answer

    def on_fused(self, operation: LayerCall) -> None:
        if id(operation.weight) in self._stops:
            self._ask(Pause(operation, None))

    def on_call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        operation = parse_call(name, args, kwargs)
        if operation is not None and id(operation.weight) in self._stops:
            run = _Once(partial(func, *args, **kwargs))
            self._ask(Pause(operation, run))
            if run.result is not None and id(operation.weight) not in self._substitutes:
                return run.result

        sizes = [0]

        def substitute(tensor: Tensor) -> Tensor:
            sizes.append(tensor.numel())
            return self._substitutes.get(id(tensor), tensor)

        args, kwargs = map_tensors(substitute, (args, kwargs))
        is_query = name in ("__get__", "size", "dim", "view", "transpose")
        if is_query or max(sizes) < _LARGE or is_any_autocast_enabled():
            return func(*args, **kwargs)
        return self._ask(partial(func, *args, **kwargs))


class _Once:
    def __init__(self, function: Callable[[], Tensor]) -> None:
        self._function = function
        self.result: Tensor | None = None

    def __call__(self) -> Tensor:
        if self.result is None:
            self.result = self._function()
        return self.result


def current_pass() -> Pass | None:
    """The pass whose thread this is."""
    return getattr(_local, "current", None)
