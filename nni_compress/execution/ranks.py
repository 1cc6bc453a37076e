"""Communication between the processes that prune one model. With one process it does nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from nni_compress.errors import ConfigError
from nni_compress.execution.batches import map_tensors

_Value = TypeVar("_Value")


class OtherRankError(RuntimeError):
    """Another rank failed in work that all were doing together."""


@dataclass(frozen=True)
class _Failure:
    message: str


class Ranks:
    """A process group. It is looked up at each use, since it may be set up after the pruner is.

    Args:
        group: A `ProcessGroup`, None for all processes, or False for this process alone.
    """

    def __init__(self, group: Any = None) -> None:
        is_group = dist.is_available() and isinstance(group, dist.ProcessGroup)
        if not (group is None or group is False or is_group):
            raise ConfigError(
                f"process_group is {group!r:.60}, but must be a ProcessGroup that this process is "
                "in, None for all ranks, or False for none"
            )
        self.group = group

    @property
    def size(self) -> int:
        is_shared = self.group is not False and dist.is_available() and dist.is_initialized()
        return dist.get_world_size(self.group) if is_shared else 1

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group) if self.size > 1 else 0

    @property
    def device(self) -> torch.device:
        """The device on which a tensor must be for the backend to send it."""
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None or "gloo" in dist.get_backend(self.group):
            return torch.device("cpu")
        return torch.device(accelerator.type, torch.accelerator.current_device_index())

    def gather(self, value: _Value) -> list[_Value]:
        """Return every rank's value, in rank order. Pass tensors through `portable` first."""
        values = self._exchange(value)
        for rank, other in enumerate(values):
            if isinstance(other, _Failure):
                raise OtherRankError(f"rank {rank} failed with {other.message}")
        return values

    def first(self, value: _Value) -> _Value:
        """Return rank 0's value on every rank."""
        return self.gather(value if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        """Return the tensor of rank `source`. Other ranks pass any tensor of its shape and type."""
        buffer = tensor.to(self.device).contiguous()
        dist.broadcast(buffer.view(-1).view(torch.uint8), group=self.group, group_src=source)
        return buffer

    def mean(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        dist.all_reduce(total := tensor.to(self.device, copy=True), group=self.group)
        return total.to(tensor.device) / self.size

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make a block that fails on one rank fail on all, so that the others don't wait forever.

        The failing rank sends its error in place of its next `gather`. So any other collective
        call in the block must come right after a `gather`, with nothing between that can fail.
        """
        try:
            yield
        except OtherRankError:
            raise
        except Exception as error:
            self._exchange(_Failure(f"{type(error).__name__}: {error}"))
            raise
        self.gather(None)

    def _exchange(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if len(values) > 1:
            dist.all_gather_object(values, value, self.group)
        return values


def portable(value: Any) -> Any:
    """Move nested tensors to the CPU. A rank that unpickled them would open the sender's GPU."""
    return map_tensors(lambda tensor: tensor.cpu(), value)


ALONE = Ranks(False)
