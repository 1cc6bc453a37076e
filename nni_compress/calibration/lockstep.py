"""Forward passes that can be paused before a layer, and resumed with other weights.

Python can't pause a function from outside, so each pass has its own thread. Only one of them runs
at any time.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from nni_compress.execution.batches import map_tensors
from nni_compress.execution.torch_private import is_any_autocast_enabled
from nni_compress.layers import shrunk_attention as attention
from nni_compress.layers.adapter import parse_call
from nni_compress.layers.attention import packed_input
from nni_compress.layers.calls import LayerCall, LayerInput

_LARGE = 1 << 14  # from this many elements, torch may spread an operation over several threads
_local = threading.local()


class Substitutes(Protocol):
    """New values for some of the model's tensors, by the `id` of the tensor. A dict will do."""

    def __contains__(self, key: int, /) -> bool: ...

    def get(self, key: int, default: Tensor, /) -> Tensor: ...


class LayerMode(TorchFunctionMode):
    """A mode that sees every torch function, and also the projections inside attention layers."""

    def on_call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def on_fused(self, call: LayerCall) -> None:
        """Called before a weight is applied inside a larger operation, which can't be split."""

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
    """The call of a layer before which a pass is waiting.

    Attributes:
        run: Computes the layer's output with the model's own weights. It is None for the input
            projections of `nn.MultiheadAttention`.
    """

    call: LayerCall
    run: Callable[[], Tensor] | None


class _AbandonedError(BaseException):
    """Unwinds the thread of a pass that won't be resumed."""


class Pass(LayerMode):
    """One forward pass, without gradients.

    Args:
        stops: The ids of the weights to pause before. The caller may change it between pauses.
        substitutes: What to use in place of some tensors. The caller may change this too. With
            None it is a *dense* pass, which gives the targets for another.

    Attributes:
        pause: Where the pass is waiting. It is None before the pass starts and after it ends.
        notes: A place for hooks to store things, which they reach through `current_pass`.
        computed: Outputs that it needn't compute again, by the ids of the input, weight and bias.
    """

    def __init__(
        self, run: Callable[[], Any], stops: Container[int], substitutes: Substitutes | None
    ) -> None:
        super().__init__()
        self.pause: Pause | None = None
        self.notes: dict[Any, Any] = {}
        self.computed: dict[tuple[int, int, int], Tensor] = {}
        self.is_dense = substitutes is None
        self._run, self._stops = run, stops
        self._substitutes: Substitutes = {} if substitutes is None else substitutes
        self._to_thread: SimpleQueue[Any] = SimpleQueue()
        self._from_thread: SimpleQueue[Any] = SimpleQueue()
        self._thread = threading.Thread(target=self._main, daemon=True)
        self._is_abandoned = False
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    @property
    def paused_at(self) -> int | None:
        """The id of the weight before which the pass is waiting."""
        return None if self.pause is None else id(self.pause.call.weight)

    def advance(self) -> None:
        """Run to the next pause, or to the end. An error in the pass is raised here."""
        self.pause = None
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._to_thread.put(None)
        # The pass hands its large operations to us. Run on its own thread, each pass would have
        # its own pool of worker threads and of memory.
        while callable(message := self._from_thread.get()):
            self._to_thread.put(message())
        if isinstance(message, BaseException):
            raise message
        self.pause = message

    def abandon(self) -> None:
        """End the pass wherever it is, and free its activations."""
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
        """Hand a pause or a function to the main thread, and wait for its answer."""
        if not self._is_abandoned:
            self._from_thread.put(message)
            answer = self._to_thread.get()
        if self._is_abandoned:
            raise _AbandonedError
        return answer

    def on_fused(self, call: LayerCall) -> None:
        if id(call.weight) in self._stops:
            self._ask(Pause(call, None))

    def on_call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        call = parse_call(name, args, kwargs)
        if call is not None and id(call.weight) in self._stops:
            self.computed.clear()
            run = _Once(partial(func, *args, **kwargs))
            self._ask(Pause(call, run))
            if run.result is not None and id(call.weight) not in self._substitutes:
                return run.result
        elif call is not None:
            key = id(call.input.tensor), id(call.weight), id(call.bias)
            if key in self.computed:
                return self.computed.pop(key)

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
    """Calls a function at most once, so that an output computed at a pause is reused."""

    def __init__(self, function: Callable[[], Tensor]) -> None:
        self._function = function
        self.result: Tensor | None = None

    def __call__(self) -> Tensor:
        if self.result is None:
            self.result = self._function()
        return self.result


def current_pass() -> Pass | None:
    """Return the pass that runs on this thread, if any."""
    return getattr(_local, "current", None)


def in_dense_pass() -> bool:
    """Tell whether this thread is computing the dense model's targets.

    Code that changes the model in another way than by substitutes must then hold back.
    """
    return (each := current_pass()) is not None and each.is_dense
