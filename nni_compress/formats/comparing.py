"""Telling whether another program computes from a file what torch does from the model."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from nni_compress.execution.closeness import difference, relative_error, scale_of, tolerance
from nni_compress.formats.spec import Tensors

# Rounding typically adds a few percent to a deep network's output, and a wrong graph about 100.
_ROUNDING = 0.2
_ROUNDED_ROWS = 100  # how much further apart two selected rows may then be
_MATCHED = 0.9  # the share of selected rows that must be the same; rounding decides close calls


@dataclass
class Comparison:
    """How closely one file's outputs must agree.

    Attributes:
        is_rounded: Whether activations are rounded to bytes. One byte that is rounded the other way
            changes many later ones, so the outputs agree only on the whole.
        selects: Whether the model picks its highest scores, as a detector does.
        scales: The largest of each output, as `note_scales` has seen.
    """

    program: str
    is_rounded: bool
    selects: bool = False
    scales: dict[str, float] = field(default_factory=dict)

    def note_scales(self, outputs: Tensors) -> None:
        """Learn how large outputs can be. Some near zero are disturbed no less by rounding."""
        for name, tensor in outputs.items():
            self.scales[name] = max(self.scales.get(name, 0), scale_of(tensor))

    def fault(self, actual: Tensors, expected: Tensors) -> str | None:
        """Say how the program's outputs differ from torch's, or return None if they agree."""
        if actual.keys() != expected.keys():
            return "the model has another number of outputs"
        for name, tensor in expected.items():
            distance, allowed = difference(actual[name], tensor), tolerance(tensor)
            if self.is_rounded:
                scale, allowed = self.scales.get(name, 0), _ROUNDING
                distance = relative_error(actual[name], tensor, scale)
            if distance > allowed and not (
                self.selects and self._same_rows(name, actual, expected)
            ):
                output = f"{self.program}'s {name!r}"
                return f"{output} differs from torch's by {distance:.2g} of its scale"
        return None

    def _same_rows(self, name: str, actual: Tensors, expected: Tensors) -> bool:
        """Tell whether an output, such as boxes, has nearly the same rows in any order.

        A row includes the outputs beside it, such as `0.scores` and `0.labels` for `0.boxes`.
        """
        parent, count = name.rpartition(".")[0], expected[name].shape[:1]
        names = [n for n, t in expected.items() if n.rpartition(".")[0] == parent]
        names = [n for n in names if expected[n].shape[:1] == count and expected[n].numel()]
        layouts = {
            (actual[n].shape[:1], actual[n].shape[1:] == expected[n].shape[1:]) for n in names
        }
        if not count or name not in names or layouts != {(actual[name].shape[:1], True)}:
            return False

        def rows(outputs: Tensors) -> Tensor:
            """Return the rows, scaled so that rounding changes them by less than 1."""
            units = [tolerance(expected[n]) * float(expected[n].abs().max()) for n in names]
            units = [unit * (_ROUNDED_ROWS if self.is_rounded else 1) for unit in units]
            parts = [outputs[n].double()[..., None].flatten(1) for n in names]
            return torch.cat(
                [part / (unit or 0.5) for part, unit in zip(parts, units, strict=True)], 1
            )

        is_near = torch.cdist(rows(actual), rows(expected), p=torch.inf) <= 1
        return bool(
            min(is_near.any(0).sum(), is_near.any(1).sum()) >= _MATCHED * max(is_near.shape)
        )
