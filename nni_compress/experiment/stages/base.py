"""What the runner asks of a stage."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from nni_compress.experiment.job import Job
from nni_compress.experiment.log import RunLog
from nni_compress.experiment.sections import Spec


class Stage(ABC):
    """Making a stage checks its settings against the model, and changes nothing.

    Attributes:
        figures: What `result.json` should say of it. Under `notes`, a layer's name with what a
            reader should know, such as why it wasn't cut.
    """

    def __init__(self, job: Job, settings: Spec) -> None:
        self.job, self.settings = job, settings
        self.figures: Spec = {}

    @abstractmethod
    def run(self, log: RunLog) -> Iterator[None]:
        """Do what is left of the stage, and pause wherever it could be resumed."""

    def state_dict(self) -> dict[str, Any]:
        return {"figures": self.figures}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.figures = dict(state["figures"])
