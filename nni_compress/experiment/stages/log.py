"""A run's progress log: printed lines, TensorBoard curves, and the data for the report's plots."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from nni_compress.experiment.reading.sections import Spec
from nni_compress.profiling.profile import count_nonzeros, each_parameter
from nni_compress.pruners.report import PruningReport


class RunLog:
    """The progress log of one run. Its epoch count continues from one stage to the next.

    Args:
        folder: Where to write TensorBoard's files. If it is None, nothing is written or printed,
            but points are still recorded.
        points: The measurements of the run so far, one for its start and one for each finished
            epoch and stage. New ones are appended to this list.
    """

    def __init__(self, folder: Path | None, points: list[Spec]) -> None:
        self._points, self._writer = points, None
        self._epochs = points[-1]["epoch"] if points else 0
        if folder is not None:
            from torch.utils.tensorboard import SummaryWriter

            # A killed run may have logged an epoch after its last checkpoint. The resumed run
            # repeats that epoch, so TensorBoard is told to discard the earlier values.
            self._writer = SummaryWriter(
                str(folder), purge_step=self._epochs + 1 if points else None
            )

    def say(self, text: object = "") -> None:
        """Print a line, unless the log is silent."""
        if self._writer is not None:
            print(text, flush=True)

    def point(self, title: str, figures: Mapping[str, Any], model: nn.Module) -> None:
        """Append `figures` to the points, with the epoch and the number of non-zero parameters."""
        nonzeros = sum(count_nonzeros(value) for _, value in each_parameter(model))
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
        """Count one more finished epoch, and record, plot and print its figures."""
        self._epochs += 1
        self.point(title, figures, model)
        self._draw(figures)
        line = "  ".join(f"{name} {value:.4f}" for name, value in figures.items())
        if report is not None:
            self.sparsity(report)
            line += f"  sparsity {report.sparsity:.1%}"
        self.say(f"{title}  {line}")

    def sparsity(self, report: PruningReport) -> None:
        """Plot each layer's target sparsity and the sparsity that it reached in TensorBoard."""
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
