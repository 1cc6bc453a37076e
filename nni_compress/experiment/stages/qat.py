"""Training with simulated rounding, and converting the result to integers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from nni_compress.errors import ConfigError, inside
from nni_compress.experiment.job import Job
from nni_compress.experiment.reading.sections import Spec
from nni_compress.experiment.stages.base import Stage
from nni_compress.experiment.stages.log import RunLog
from nni_compress.experiment.stages.train import TrainStage
from nni_compress.quantizers.qat import QATQuantizer


class QATStage(Stage):
    def __init__(self, job: Job, settings: Spec) -> None:
        super().__init__(job, settings)
        if not settings["train"]["epochs"]:
            raise ConfigError(
                "it needs an epoch or more; or use the stage quantize", path=("train",)
            )
        with inside("train"):
            self._training = TrainStage(job, settings["train"])
        self._quantizer = QATQuantizer(job.model, settings["config_list"], dummy_input=job.inputs)

    def run(self, log: RunLog) -> Iterator[None]:
        self.job.keep_dense()
        self._quantizer.compress()
        yield from self._training.train_until(self._training.epochs, log, "qat")
        self._quantizer.finalize()
        result = self._quantizer.convert()
        self.figures["notes"] = {row.name: row.note for row in result.report if row.note}
        log.say(f"\n{result.report}\n")
        self.job.model = result.model

    def state_dict(self) -> dict[str, Any]:
        parts = {"training": self._training.state_dict(), "quantizer": self._quantizer.state_dict()}
        return super().state_dict() | parts

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._training.load_state_dict(state["training"])
        self._quantizer.load_state_dict(state["quantizer"])
