"""What a run tells as it goes: plain lines, TensorBoard's curves, and the points for its report."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from nni_compress.experiment.sections import Spec
from nni_compress.kernels.sparse.layers import as_dense
from nni_compress.pruners.report import PruningReport


class RunLog:
    """Curves run over the epochs of all stages, one after the other.

    Args:
        folder: For TensorBoard. None keeps the log silent.
        points: Those of the run so far, to which it adds.
    """

    def __init__(self, folder: Path | None, points: list[Spec]) -> None:
        self._points, self._writer = points, None
        self._epochs = points[-1]["epoch"] if points else 0
        if folder is not None:
            from torch.utils.tensorboard import SummaryWriter

            # A run that was killed may have drawn an epoch that it will now do again.
            self._writer = SummaryWriter(
                str(folder), purge_step=self._epochs + 1 if points else None
            )

    def say(self, text: object = "") -> None:
        if self._writer is not None:
            print(text, flush=True)

    def point(self, title: str, figures: Mapping[str, Any], model: nn.Module) -> None:
        nonzeros = sum(int(tensor.count_nonzero()) for tensor in as_dense(model).parameters())
        self._points.append(
            {"epoch": self._epochs, "title": title, **figures, "nonzeros": nonzeros}
        )

    def epoch(
        self,
        title: str,
        figures: Mapping[str, float],
        model: nn.Module,
        report: PruningReport | None,
    ) -> None:
        self._epochs += 1
        self.point(title, figures, model)
        self._draw(figures)
        line = "  ".join(f"{name} {value:.4f}" for name, value in figures.items())
        if report is not None:
            self.sparsity(report)
            line += f"  sparsity {report.sparsity:.1%}"
        self.say(f"{title}  {line}")

    def sparsity(self, report: PruningReport) -> None:
        for layer in report:
            curve = f"sparsity/{layer.name}"
            self._draw({f"{curve}/target": layer.asked, f"{curve}/reached": layer.reached})

    def _draw(self, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            if self._writer is not None:
                self._writer.add_scalar(name, value, self._epochs)

    def flush(self) -> None:
        if self._writer is not None:
            self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
