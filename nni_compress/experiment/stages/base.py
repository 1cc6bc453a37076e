"""The interface between the experiment runner and a stage."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from nni_compress.experiment.job import Job
from nni_compress.experiment.reading.sections import Spec
from nni_compress.experiment.stages.log import RunLog
from nni_compress.profiling.fidelity import Fidelity


class Stage(ABC):
    """One step of an experiment, such as training or pruning.

    The constructor checks the settings against the model, and changes nothing.

    Attributes:
        figures: The stage's results, for `result.json`. Its `notes` entry maps a layer's name to a
            remark, such as why the layer wasn't cut.
    """

    def __init__(self, job: Job, settings: Spec) -> None:
        self.job, self.settings = job, settings
        self.figures: Spec = {}

    @abstractmethod
    def run(self, log: RunLog) -> Iterator[None]:
        """Run the rest of the stage, yielding at each point from which it could be resumed."""

    def record_fidelity(self, fidelity: Fidelity | None) -> None:
        """Add a fidelity to the figures, from which the summary and the report show it."""
        if fidelity is not None:
            judged = {"is_damaged": fidelity.is_damaged, "text": str(fidelity)}
            self.figures["fidelity"] = asdict(fidelity) | judged

    def state_dict(self) -> dict[str, Any]:
        return {"figures": self.figures}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.figures = dict(state["figures"])
