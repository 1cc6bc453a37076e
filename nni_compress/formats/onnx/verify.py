"""Running an exported file in onnxruntime, beside torch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from nni_compress.formats.comparing import Comparison
from nni_compress.formats.spec import Tensors
from nni_compress.support.extras import require

_SELECTIONS = {"NonMaxSuppression", "TopK"}


def require_onnx() -> Any:
    """Make sure that the exporter is installed, and return onnxruntime."""
    require("onnxscript", extra="onnx", purpose="export to ONNX")
    return require("onnxruntime", extra="onnx", purpose="export to ONNX")


class Session:
    """An ONNX file, loaded in onnxruntime with as many threads as torch has."""

    def __init__(self, file: Path, operations: set[str], *, is_rounded: bool = False) -> None:
        selects = not _SELECTIONS.isdisjoint(operations)
        self.comparison = Comparison("onnxruntime", is_rounded, selects)
        runtime = require_onnx()
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # its errors reach us as exceptions
        options.intra_op_num_threads = torch.get_num_threads()
        # Or its idle threads would go on spinning, and slow down whatever is timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = runtime.InferenceSession(file, options, ["CPUExecutionProvider"])

    def run(self, inputs: Tensors) -> Tensors:
        feed = {spec.name: inputs[spec.name].numpy() for spec in self._session.get_inputs()}
        pairs = zip(self._session.get_outputs(), self._session.run(None, feed), strict=True)
        return {spec.name: torch.from_numpy(array) for spec, array in pairs}

    def fault(self, inputs: Tensors, expected: Tensors) -> str | None:
        """Say how onnxruntime's outputs differ from torch's, or return None if they agree."""
        try:
            actual = self.run(inputs)
        except Exception as error:  # onnxruntime's errors have no common base
            return f"onnxruntime fails ({' '.join(str(error).rpartition(' : ')[2].split()):.120})"
        return self.comparison.fault(actual, expected)
