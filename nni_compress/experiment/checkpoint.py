"""Saving and restoring all that an unfinished run needs. `docs/formats.md` describes the files."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from nni_compress.calibration.own_text import write_windows
from nni_compress.errors import ConfigError, listing
from nni_compress.execution.modes import generators_of
from nni_compress.execution.ranks import portable
from nni_compress.execution.tensors import index_tensors
from nni_compress.experiment.data.fingerprint import changed_splits
from nni_compress.experiment.job import Job
from nni_compress.experiment.reading.sections import Spec
from nni_compress.formats.load import load_file
from nni_compress.formats.manifest import read_manifest
from nni_compress.formats.model_file import ModelFile
from nni_compress.formats.save import to_file
from nni_compress.pruners.mask_set import held_masks, hold
from nni_compress.support.files import read_tensors, write_tensors

FORMAT = "nni_compress.checkpoint"
VERSION = 3
_MANIFEST_VERSIONS = {1: 1, 2: 2, 3: 3}  # that of a model's manifest, by that of the checkpoint


@dataclass
class History:
    """What has happened so far.

    Attributes:
        stages: The figures of each finished stage.
        points: The metric and the non-zeros after each epoch and each stage.
    """

    stages: list[Spec] = field(default_factory=list)
    points: list[Spec] = field(default_factory=list)


class Checkpoints:
    """A folder with the latest state, and with the dense model, which is written only once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._has_dense = False

    def exist(self) -> bool:
        return (self.folder / "state.pt").exists()

    def stages_begun(self) -> int:
        """Return how many stages had begun. Their settings can't change without a restart."""
        state = _checked(self.folder / "state.pt")
        return len(state["history"]["stages"]) + (state["stage"] is not None)

    def data_fingerprint(self) -> Mapping[str, str] | None:
        """Return the hashes of the data that the run began with. Version 1 has none."""
        return _checked(self.folder / "state.pt").get("data") if self.exist() else None

    def check_data(self, job: Job) -> None:
        """Raise a `ConfigError` if there is a checkpoint, and it was made with other data."""
        if changed := changed_splits(self.data_fingerprint() or {}, job.data_fingerprint):
            raise ConfigError(
                f"the data has changed since the run in {str(self.folder.parent)!r} began, in "
                f"{listing(changed)}; put it back as it was, or start anew with another --out"
            )

    def fill_own_text(self, job: Job) -> None:
        """Have the dense model write the job's text, unless it did before the run stopped."""
        text, file = job.data.own_text, self.folder / "text.pt"
        assert text is not None
        with job.ranks.together():
            if job.ranks.rank == 0 and not file.exists():
                written = write_windows(
                    job.model, job.processor, len(text), text.shape[1], job.seed
                )
                self._write(file.name, {"ids": written})
        text.copy_(self._read(file.name, job)["ids"])

    def save(self, job: Job, history: History, stage: Mapping[str, Any] | None) -> None:
        if job.ranks.rank != 0:
            return
        if job.dense is not None and not self._has_dense:
            self._write("dense.pt", {"model": _dump_model(job.dense)})
            self._has_dense = True
        state = {"model": _dump_model(job.model), "masks": held_masks(job.model), "stage": stage}
        state |= {"history": asdict(history), "random": _random_state(job)}
        self._write(
            "state.pt", state | {"has_dense": self._has_dense, "data": job.data_fingerprint}
        )

    def restore(self, job: Job) -> tuple[History, Mapping[str, Any] | None, Any]:
        """Put the models in the job. Return the history, the stage's state and the RNG state."""
        state = self._read("state.pt", job)
        job.model = self._load_model(state, job)
        hold(job.model, state["masks"])
        self._has_dense = state["has_dense"]
        if self._has_dense:
            job.dense = self._load_model(self._read("dense.pt", job), job)
        return History(**state["history"]), state["stage"], state["random"]

    def _write(self, name: str, contents: Mapping[str, Any]) -> None:
        write_tensors(self.folder / name, {"format": FORMAT, "version": VERSION, **contents})

    def _read(self, name: str, job: Job) -> Any:
        with job.ranks.together():
            stored = _checked(self.folder / name) if job.ranks.rank == 0 else None
        return job.ranks.first(stored)

    def _load_model(self, contents: Mapping[str, Any], job: Job) -> nn.Module:
        stored, model = contents["model"], job.blank_model()
        manifest = read_manifest(stored["manifest"], _MANIFEST_VERSIONS[contents["version"]])
        load_file(model, ModelFile(manifest, stored["parts"]), self.folder)
        for name, ref in index_tensors(model).items():
            tensor, strides = ref.tensor, tuple(stored["strides"].get(name, ref.tensor.stride()))
            if tensor.stride() != strides and 0 not in strides:  # the layout affects rounding
                tensor.data = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor.detach())
        return model


def _checked(path: Path) -> Any:
    stored = read_tensors(path)
    found = (stored.get("format"), stored.get("version")) if isinstance(stored, dict) else None
    if found not in [(FORMAT, version) for version in _MANIFEST_VERSIONS]:
        raise ConfigError(
            f"{str(path)!r} is no checkpoint of version {VERSION} or older; if a newer release "
            "wrote it, upgrade nni_compress"
        )
    return stored


def _dump_model(model: nn.Module) -> dict[str, Any]:
    file, tensors = to_file(model), index_tensors(model)
    strides = {name: list(ref.tensor.stride()) for name, ref in tensors.items()}
    return {"manifest": file.manifest, "parts": portable(file.parts), "strides": strides}


def _generators(job: Job) -> list[torch.Generator]:
    """Return torch's own random generators, and those of a user's `DataLoader`."""
    holders = (job.data.train, getattr(job.data.train, "sampler", None))
    own = [g for holder in holders if (g := getattr(holder, "generator", None)) is not None]
    return [*generators_of(job.model.parameters()), *own]


def _random_state(job: Job) -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()  # noqa: NPY002
    return {
        "torch": [generator.get_state() for generator in _generators(job)],
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "python": random.getstate(),
    }


def set_random_state(job: Job, state: Mapping[str, Any]) -> None:
    for generator, stored in zip(_generators(job), state["torch"], strict=False):
        generator.set_state(stored)
    np.random.set_state(state["numpy"])  # noqa: NPY002
    random.setstate(state["python"])
