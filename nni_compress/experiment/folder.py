"""Choose a run's output folder, mark it as that run's, and lock other runs out of it."""

from __future__ import annotations

import itertools
import re
from pathlib import Path

from filelock import FileLock

from nni_compress.errors import ConfigError
from nni_compress.experiment.checkpoint import Checkpoints
from nni_compress.experiment.data.fingerprint import changed_splits
from nni_compress.experiment.data.loading import SPLITS
from nni_compress.experiment.exports import EXPORT_KEYS, FORMATS
from nni_compress.experiment.job import Job
from nni_compress.experiment.reading import yaml_file
from nni_compress.experiment.reading.secrets import without_secrets
from nni_compress.experiment.reading.sections import Spec
from nni_compress.experiment.sweeps import space
from nni_compress.support.files import exclusive, write_text

_OWN_FILES = ("experiment.yaml", "result.json", "model.safetensors", "model.onnx", "report.html")
_OWN_FOLDERS = ("checkpoint", "trials", "front", "tensorboard")


def recorded(spec: Spec) -> str:
    """Return the experiment as YAML for output files, without its secrets."""
    return yaml_file.dump(without_secrets(spec))


def _holds(folder: Path, spec: Spec, job: Job) -> bool:
    """Return whether the run in `folder` is a run of the experiment `spec`.

    Its `export` and its secrets may differ. If that run is unfinished, its data may have moved. If
    it also has a checkpoint, the stages that it hasn't begun may differ.
    """
    if not (file := folder / "experiment.yaml").is_file():
        return False
    documents = yaml_file.read(file), yaml_file.parse(recorded(spec), str(file))
    old, new = (without_secrets(each) | dict.fromkeys(EXPORT_KEYS) for each in documents)
    if old == new or (folder / "result.json").exists():
        return bool(old == new)
    if (checkpoints := Checkpoints(folder / "checkpoint")).exist():
        begun = checkpoints.stages_begun()
        old, new = (each | {"stages": each["stages"][:begun]} for each in (old, new))
    if "search" in old and "search" in new:  # the study itself checks the data, when it is opened
        may_move = space.fingerprint(old) == space.fingerprint(new)
    else:
        before = checkpoints.data_fingerprint()
        may_move = before is not None and not changed_splits(before, job.data_fingerprint)
    return bool(_without_data_paths(old) == _without_data_paths(new) if may_move else old == new)


def _without_data_paths(spec: Spec) -> Spec:
    paths = [key for key in (*SPLITS, "root") if isinstance(spec["data"].get(key), str)]
    return spec | {"data": spec["data"] | dict.fromkeys(paths)}


def choose(name: str, spec: Spec, job: Job, *, resume: bool) -> Path:
    """Create and return the first unused folder of `runs/name`, `runs/name-2`, and so on.

    With `resume`, return instead the most recently modified of those folders that holds a run of
    this experiment, if there is one.
    """
    folders = (Path("runs", name if n == 1 else f"{name}-{n}") for n in itertools.count(1))
    if resume:
        taken = sorted(Path("runs").glob("*"), key=lambda folder: folder.stat().st_mtime)
        pattern = re.compile(re.escape(name) + r"(-\d+)?")
        if same := [f for f in taken if pattern.fullmatch(f.name) and _holds(f, spec, job)]:
            return same[-1]
    while True:
        try:
            (folder := next(folders)).mkdir(parents=True)
        except FileExistsError:
            continue
        return folder


def claim(folder: Path, spec: Spec, job: Job, *, resume: bool) -> None:
    """Mark `folder` as this run's by writing `experiment.yaml` into it.

    A folder that already has a run's files raises a `ConfigError`, unless `resume` is set and that
    run is of the same experiment.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise ConfigError(f"can't make the folder {str(folder)!r}: {error.strerror}") from None
    # Users keep their own models in folders called `pretrained`, so that name is the run's only if
    # the run is going to write there.
    own = (*_OWN_FILES, *_OWN_FOLDERS, *(FORMATS[name] for name in spec["export"]))
    with FileLock(folder / ".claim.lock"):
        if not any((folder / name).exists() for name in own):
            write_text(folder / "experiment.yaml", recorded(spec))
        elif not resume:
            raise ConfigError(
                f"{str(folder)!r} holds the results of another run; choose another --out, or add "
                "--resume to go on with that one"
            )
        elif not _holds(folder, spec, job):
            raise ConfigError(
                f"{str(folder)!r} holds the run of another experiment; choose another --out, or "
                "to resume that one, run its experiment.yaml"
            )
        elif (folder / "checkpoint").exists():
            # Record the experiment again, since the stages that haven't begun may have changed.
            with exclusive(folder):
                write_text(folder / "experiment.yaml", recorded(spec))
