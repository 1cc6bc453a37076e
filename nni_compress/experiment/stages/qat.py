"""Training with simulated rounding, and converting the result to integers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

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
        self.parts = {"training": self._training, "quantizer": self._quantizer}

    def run(self, log: RunLog) -> Iterator[None]:
        self.job.keep_dense()
        self._quantizer.compress()
        yield from self._training.train_until(self._training.epochs, log, "qat")
        self._quantizer.finalize()
        result = self._quantizer.convert()
        self.record(replace(result.report, fidelity=None), log)  # that is only for the example
        self.job.model = result.model
