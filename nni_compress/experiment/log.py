"""What a run tells as it goes: plain lines, and TensorBoard's curves."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from nni_compress.pruners.report import PruningReport


class RunLog:
    """Curves run over the epochs of all stages, one after the other."""

    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder))
        self._epochs = 0

    def say(self, text: object = "") -> None:
        print(text, flush=True)

    def epoch(self, title: str, figures: Mapping[str, float], report: PruningReport | None) -> None:
        self._epochs += 1
        for name, value in figures.items():
            self._writer.add_scalar(name, value, self._epochs)
        line = "  ".join(f"{name} {value:.4f}" for name, value in figures.items())
        if report is not None:
            self.sparsity(report)
            line += f"  sparsity {report.sparsity:.1%}"
        self.say(f"{title}  {line}")

    def sparsity(self, report: PruningReport) -> None:
        for layer in report:
            self._writer.add_scalar(f"sparsity/{layer.name}/target", layer.asked, self._epochs)
            self._writer.add_scalar(f"sparsity/{layer.name}/reached", layer.reached, self._epochs)

    def close(self) -> None:
        self._writer.close()
