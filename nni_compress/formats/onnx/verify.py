"""Running an exported file in onnxruntime, beside torch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nni_compress.execution.closeness import difference, relative_error, scale_of, tolerance
from nni_compress.formats.onnx.spec import Tensors
from nni_compress.support.extras import require

_SELECTIONS = {"NonMaxSuppression", "TopK"}
# Rounding typically adds a few percent to a deep network's output, and a wrong graph about 100.
_ROUNDING = 0.2
_ROUNDED_ROWS = 100  # how much further apart two selected rows may then be
_MATCHED = 0.9  # the share of selected rows that must be the same; rounding decides close calls


def require_onnx() -> Any:
    """Make sure that the exporter is installed, and return onnxruntime."""
    require("onnxscript", extra="onnx", purpose="export to ONNX")
    return require("onnxruntime", extra="onnx", purpose="export to ONNX")


class Session:
    """An ONNX file, loaded in onnxruntime with as many threads as torch has.

    Args:
        is_rounded: Whether activations are rounded to bytes. The two runtimes do that at different
            places, so their outputs agree only on the whole.
    """

    def __init__(self, file: Path, operations: set[str], *, is_rounded: bool = False) -> None:
        self._is_rounded = is_rounded
        self._scales: dict[str, float] = {}  # the largest of each output, as `note_scales` has seen
        runtime = require_onnx()
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # its errors reach us as exceptions
        options.intra_op_num_threads = torch.get_num_threads()
        # Or its idle threads would go on spinning, and slow down whatever is timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = runtime.InferenceSession(file, options, ["CPUExecutionProvider"])
        self.selects = not _SELECTIONS.isdisjoint(operations)

    def run(self, inputs: Tensors) -> Tensors:
        feed = {spec.name: inputs[spec.name].numpy() for spec in self._session.get_inputs()}
        pairs = zip(self._session.get_outputs(), self._session.run(None, feed), strict=True)
        return {spec.name: torch.from_numpy(array) for spec, array in pairs}

    def note_scales(self, outputs: Tensors) -> None:
        """Learn how large outputs can be. Some near zero are disturbed no less by rounding."""
        for name, tensor in outputs.items():
            self._scales[name] = max(self._scales.get(name, 0), scale_of(tensor))

    def fault(self, inputs: Tensors, expected: Tensors) -> str | None:
        """Say how onnxruntime's outputs differ from torch's, or return None if they agree."""
        try:
            actual = self.run(inputs)
        except Exception as error:  # onnxruntime's errors have no common base
            return f"onnxruntime fails ({' '.join(str(error).rpartition(' : ')[2].split()):.120})"
        if actual.keys() != expected.keys():
            return "the model has another number of outputs"
        for name, tensor in expected.items():
            distance, allowed = difference(actual[name], tensor), tolerance(tensor)
            if self._is_rounded:
                scale, allowed = self._scales.get(name, 0), _ROUNDING
                distance = relative_error(actual[name], tensor, scale)
            if distance > allowed and not (
                self.selects and self._same_rows(name, actual, expected)
            ):
                return f"onnxruntime's {name!r} differs from torch's by {distance:.2g} of its scale"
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
            units = [unit * (_ROUNDED_ROWS if self._is_rounded else 1) for unit in units]
            parts = [outputs[n].double()[..., None].flatten(1) for n in names]
            return torch.cat(
                [part / (unit or 0.5) for part, unit in zip(parts, units, strict=True)], 1
            )

        is_near = torch.cdist(rows(actual), rows(expected), p=torch.inf) <= 1
        return bool(
            min(is_near.any(0).sum(), is_near.any(1).sum()) >= _MATCHED * max(is_near.shape)
        )
