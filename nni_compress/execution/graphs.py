"""Replaying many small GPU kernels with one launch, from a CUDA graph."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_log = logging.getLogger(__name__)

# It may change its arguments, and must never wait for the GPU.
Function = Callable[..., Sequence[Tensor]]


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def record(run: Callable[[], Sequence[Tensor]], device: torch.device) -> Function:
    """Return a function that repeats the kernels of `run`, on the same memory."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()
        # Other threads, such as a data loader's, may go on using the GPU.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            results = run()

    def replay() -> Sequence[Tensor]:
        graph.replay()
        return results

    return replay


class Captured:
    """Calls a function, on a GPU through a graph. Its results are valid until the next call.

    The graph is recorded for the shapes of the first call, and is used only if it gives exactly
    what the function does. Calls of other shapes go to the function itself.
    """

    def __init__(self, function: Function) -> None:
        self._function = function
        self._inputs: list[Tensor] = []
        self._replay: Function | None = None

    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        if not self._inputs and can_capture(arguments[0].device):
            self._record(arguments)
        shapes = ([each.shape for each in tensors] for tensors in (arguments, self._inputs))
        if self._replay is None or next(shapes) != next(shapes):
            return self._function(*arguments)
        return self._replayed(self._replay, arguments)

    def _replayed(self, replay: Function, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        for own, given in zip(self._inputs, arguments, strict=True):
            own.copy_(given)
        return replay()

    def _record(self, arguments: Sequence[Tensor]) -> None:
        self._inputs = [each.clone(memory_format=torch.contiguous_format) for each in arguments]
        expected = [each.clone() for each in self._function(*self._inputs)]
        try:
            replay = record(lambda: self._function(*self._inputs), arguments[0].device)
        except RuntimeError as error:
            _log.warning("no CUDA graph is used, since recording it fails with %r", error)
            return
        if all(map(torch.equal, self._replayed(replay, arguments), expected)):
            self._replay = replay
        else:
            _log.warning("no CUDA graph is used, since it gives other results")
