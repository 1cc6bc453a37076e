"""One piece of a model, in a form that any method can treat as a whole model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from nni_compress.calibration.data import Calibration
from nni_compress.config.entries import SELECTORS, Entry
from nni_compress.execution.torch_private import child_slots

# Runs an excerpt on one batch. If it is given a tensor, that takes the place of the block's input.
Call = Callable[[nn.Module, Tensor | None], Any]


class Excerpt(nn.Module):
    """Holds some of a model's modules under their full names.

    Its inputs are a mapping. `call` knows how to run them on one batch, and the batch's padding
    masks come along so that calibration finds them.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        for name, module in modules.items():
            *path, last = name.split(".")
            parent: Any = self
            for key in path:
                parent = child_slots(parent).setdefault(key, nn.Module())
            parent.add_module(last, module)
        self.eval()

    def forward(self, call: Call, hidden: Tensor | None = None, **masks: Tensor) -> Any:
        return call(self, hidden)


@dataclass(frozen=True)
class Piece:
    """A block, or the layers before or after all blocks.

    Attributes:
        example: The `dummy_input` of the excerpt.
        tensors: The names of the tensors that are to be compressed now.
        is_block: Whether the excerpt may be replaced by a copy. Otherwise its layers must be
            changed in place, but not the values of their tensors.
    """

    model: Excerpt
    example: Any
    calibration: Calibration
    tensors: Collection[str]
    is_block: bool

    def entries(self, selected: Mapping[str, Entry]) -> list[Entry]:
        """Return a `config_list` for the piece, given each tensor's entry in the whole model."""
        return [
            {k: v for k, v in entry.items() if k not in SELECTORS} | {"tensor_fqn": [name]}
            for name, entry in selected.items()
            if name in self.tensors
        ]


# Compresses a piece. It returns the excerpt or its copy, and plain data for the report.
Compress = Callable[[Piece], tuple[nn.Module, Sequence[Mapping[str, Any]]]]
