"""The interface between the experiment runner and a stage."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from nni_compress.experiment.job import Job
from nni_compress.experiment.reading.sections import Spec
from nni_compress.experiment.stages.log import RunLog


class Stage(ABC):
    """One step of an experiment, such as training or pruning.

    The constructor checks the settings against the model, and changes nothing.

    Attributes:
        figures: The stage's results, for `result.json`. Its `notes` entry maps a layer's name to a
            remark, such as why the layer wasn't cut.
        parts: The objects whose states go into a checkpoint, by name. Any of them may be None.
    """

    def __init__(self, job: Job, settings: Spec) -> None:
        self.job, self.settings = job, settings
        self.figures: Spec = {}
        self.parts: dict[str, Any] = {}

    @abstractmethod
    def run(self, log: RunLog) -> Iterator[None]:
        """Run the rest of the stage, yielding at each point from which it could be resumed."""

    def record(self, report: Any, log: RunLog, notes: Mapping[str, str] | None = None) -> None:
        """Print a report. Its fidelity, and by default its rows' notes, go into the figures."""
        log.say(f"\n{report}\n")
        own = {row.name: row.note for row in report if row.note} if notes is None else dict(notes)
        self.figures["notes"] = own
        if (fidelity := getattr(report, "fidelity", None)) is not None:
            judged = {"is_damaged": fidelity.is_damaged, "text": str(fidelity)}
            self.figures["fidelity"] = asdict(fidelity) | judged

    def state_dict(self) -> dict[str, Any]:
        states = {name: part.state_dict() for name, part in self.parts.items() if part is not None}
        return {"figures": self.figures} | states

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.figures = dict(state["figures"])
        for name, part in self.parts.items():
            if part is not None:
                part.load_state_dict(state[name])
