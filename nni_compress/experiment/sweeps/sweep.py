"""Run the trials of a search, in an Optuna study that any number of workers can share.

A *worker* is one process that runs trials. The *front* is the set of best trials: the Pareto front
of the metric against the search's `cost`, or without a cost, the trials with the best metric.
"""

from __future__ import annotations

import json
import math
import shutil
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nni_compress.errors import ConfigError
from nni_compress.experiment.data.fingerprint import changed_splits, files_fingerprint
from nni_compress.experiment.data.loading import SPLITS
from nni_compress.experiment.job import make_job
from nni_compress.experiment.reading.secrets import hidden
from nni_compress.experiment.reading.sections import Spec
from nni_compress.experiment.runner import run_stages
from nni_compress.experiment.spec import check_spec
from nni_compress.experiment.sweeps import space
from nni_compress.profiling.profile import profile
from nni_compress.support.extras import require

_GRACE = 3  # heartbeats that a trial may miss before it counts as killed
_OPEN_ATTEMPTS = 5  # attempts to open the storage


def require_optuna() -> Any:
    return require("optuna", extra="search", purpose="a search")


class Sweep:
    """One worker of a search.

    Trials are scored on the validation data, never on the test data. A trial's checkpoint is kept
    only as long as the trial is on the front.
    """

    def __init__(self, spec: Spec, out: Path) -> None:
        self._optuna, self._spec, self._search = require_optuna(), spec, spec["search"]
        self._optuna.logging.set_verbosity(self._optuna.logging.ERROR)
        warnings.filterwarnings("ignore", category=self._optuna.exceptions.ExperimentalWarning)
        warnings.filterwarnings("ignore", "Heartbeat of storage")  # `_heartbeat` sends it
        self._out = out
        self._storage, self._study = self._open()
        self._check_inputs()

    def _open(self) -> tuple[Any, Any]:
        """Return the storage and the study, after checking that it belongs to this experiment."""
        from sqlalchemy.exc import SQLAlchemyError

        default = space.sqlite_url(str((self._out / "search.db").resolve()))
        url = _for_optuna(self._search.get("storage", default))
        beat, mark = self._search["heartbeat"], space.fingerprint(self._spec)
        goal = "maximize" if self._spec["higher_is_better"] else "minimize"
        # Workers that start together race to create the database's tables, so the losers retry.
        for attempt in range(_OPEN_ATTEMPTS):
            try:
                storage = self._optuna.storages.RDBStorage(
                    url, heartbeat_interval=beat, grace_period=_GRACE * beat
                )
                study = self._optuna.create_study(
                    storage=storage,
                    study_name=self._search.get("name", mark),
                    directions=[goal, "minimize"] if "cost" in self._search else [goal],
                    load_if_exists=True,
                )
                break
            except (SQLAlchemyError, ImportError, RuntimeError, AssertionError) as error:
                if attempt == _OPEN_ATTEMPTS - 1:
                    reason = str(error.__cause__ or error).strip().partition("\n")[0]
                    raise ConfigError(
                        f"search: can't open 'storage': {reason}", path=("search", "storage")
                    ) from None
                time.sleep(0.3)
        if study.user_attrs.get("experiment", mark) != mark:
            raise ConfigError(
                f"search: 'name' is {study.study_name!r}, which the storage has for another "
                "experiment; choose another name",
                path=("search", "name"),
            )
        study.set_user_attr("experiment", mark)
        return storage, study

    def _check_inputs(self) -> None:
        """Check that the study's trials had the same data and weights, and record those in it."""
        before, now = self._study.user_attrs.get("inputs", {}), _input_fingerprints(self._spec)
        pairs = ((before[key], now[key]) for key in before.keys() & now.keys())
        if any(changed_splits(old[0], new[0]) or old[1] != new[1] for old, new in pairs):
            raise ConfigError(
                f"search: the study {self._study.study_name!r} was begun with other data or "
                "weights; put them back, or start anew with another 'name' and --out",
                path=("search",),
            )
        self._study.set_user_attr("inputs", before | now)

    def folder_of(self, number: int) -> Path:
        """Return the folder for the checkpoint of trial `number`."""
        return self._out / "trials" / str(number)

    def spec_of(self, settings: Spec) -> Spec:
        """Return the validated spec of the trial that has these settings."""
        return check_spec(space.with_settings(self._spec, settings), self._out)

    def run(self) -> Spec:
        """Run trials until the study has enough, and return the `search` part of `result.json`.

        This includes waiting for the trials that other workers are still running.
        """
        seen = set()
        while True:
            self._optuna.storages.fail_stale_trials(self._study)
            trials = self._study.get_trials(deepcopy=False)
            # Optuna never finds a trial stale if it was killed before its first heartbeat. So each
            # running trial is given one heartbeat when this worker first sees it.
            for trial in trials:
                if not trial.state.is_finished() and trial.number not in seen:
                    seen.add(trial.number)
                    self._storage.record_heartbeat(self._id_of(trial))
            # A trial that was killed or interrupted has neither values nor an error. It doesn't
            # count towards the total, so another is run in its place.
            ended = sum(t.values is not None or "error" in t.user_attrs for t in trials)
            running = sum(not t.state.is_finished() and "error" not in t.user_attrs for t in trials)
            if ended + running < self._search["trials"]:
                self._take_trial()
                self._drop_beaten_models()
            elif running:
                time.sleep(1)
            else:
                return self._summary()

    def _id_of(self, trial: Any) -> Any:
        study = self._storage.get_study_id_from_name(self._study.study_name)
        return self._storage.get_trial_id_from_study_id_trial_number(study, trial.number)

    def _take_trial(self) -> None:
        """Run one trial and record its outcome, unless another worker has declared it stale.

        `Study.optimize` won't do, since it raises in that case, and its heartbeat ends for good at
        the first error of the database.
        """
        trial, failed = self._study.ask(), self._optuna.trial.TrialState.FAIL
        trial_id = self._id_of(trial)
        try:
            with self._heartbeat(trial_id):
                values = self._run_trial(trial)
            self._study.tell(trial, values, state=None if values else failed)
        except BaseException as error:
            is_stale = self._storage.get_trial(trial_id).state.is_finished()
            self._study.tell(trial, state=failed, skip_if_finished=True)
            if not is_stale or not isinstance(error, Exception):
                raise
            print(f"trial {trial.number}  missed its heartbeats, and doesn't count", flush=True)

    @contextmanager
    def _heartbeat(self, trial_id: int) -> Iterator[None]:
        """Tell the other workers that a trial is alive, for as long as the block runs."""

        def beat() -> None:
            while not done.wait(self._search["heartbeat"]):
                with suppress(Exception):  # the database may be back for the next one
                    self._storage.record_heartbeat(trial_id)

        self._storage.record_heartbeat(trial_id)
        done, thread = threading.Event(), threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _run_trial(self, trial: Any) -> list[float] | None:
        """Draw a trial's settings, run it, and return its objective values, or None if it fails."""
        # Each trial has its own seed, since workers with one seed would draw the same settings.
        seed = (self._spec["seed"] * 1_000_003 + trial.number) % 2**32
        self._study.sampler = self._optuna.samplers.TPESampler(seed=seed)
        settings = space.draw(trial, self._search["space"])
        trial.set_user_attr("settings", settings)
        told = ", ".join(f"{key.rpartition('.')[2]}={value}" for key, value in settings.items())
        try:
            figures = self._measure(settings, self.folder_of(trial.number))
        except OSError:
            raise  # stop the search, since an error such as a full disk would fail every trial
        except Exception as error:
            trial.set_user_attr("error", f"{type(error).__name__}: {hidden(error)}"[:500])
            print(f"trial {trial.number}  {told}  failed: {hidden(error)}", flush=True)
            return None
        print(
            f"trial {trial.number}  {told} ",
            *(f"{k} {v:.5g}" for k, v in figures.items()),
            flush=True,
        )
        return list(figures.values())

    def _measure(self, settings: Spec, folder: Path) -> dict[str, float]:
        """Run all stages with these settings, and return the validation metric and any cost."""
        spec = self.spec_of(settings)
        job = make_job(spec, download=True)
        require_validation(job.data.validation)
        figures = {"metric": run_stages(job, spec, folder, is_quiet=True).points[-1]["metric"]}
        if not math.isfinite(figures["metric"]):
            raise ValueError(f"the metric is {figures['metric']}")
        if cost := self._search.get("cost"):
            figures[cost] = getattr(profile(job.model, job.inputs), cost)
        return figures

    def _drop_beaten_models(self) -> None:
        """Delete the folders of the finished trials that are not on the front."""
        ended = {t.number for t in self._study.get_trials(deepcopy=False) if t.state.is_finished()}
        for number in ended - {trial.number for trial in self._study.best_trials}:
            shutil.rmtree(self.folder_of(number), ignore_errors=True)

    def _summary(self) -> Spec:
        """Return every trial's settings and outcome, and the numbers of the best trials."""
        names = ["metric", *filter(None, [self._search.get("cost")])]
        rows = []
        for trial in self._study.get_trials(deepcopy=False):
            row = {"number": trial.number, "settings": trial.user_attrs.get("settings", {})}
            failure = {"error": trial.user_attrs.get("error", "it was interrupted")}
            rows.append(
                row | (dict(zip(names, trial.values, strict=True)) if trial.values else failure)
            )
        if not (front := self._study.best_trials):
            errors = (row["error"] for row in reversed(rows) if row["settings"])
            raise ConfigError(
                f"search: every trial failed, the last with {next(errors)}", path=("search",)
            )
        summary = {
            "keys": list(self._search["space"]),
            "trials": rows,
            "best": self._best_trade_off(front),
        }
        summary["front"] = [trial.number for trial in front]
        return summary | ({"cost": names[1]} if len(names) > 1 else {})

    def _best_trade_off(self, front: list[Any]) -> int:
        """Return the number of the trial on the front that best balances the objectives.

        Each objective is scaled so that its best value on the front is 0 and its worst is 1, and
        the trial nearest to the origin is chosen. Ties go to the better metric, and then to the
        earlier trial.
        """
        signs = [-1 if self._spec["higher_is_better"] else 1, 1]
        columns = [
            [s * t.values[i] for t in front] for i, s in enumerate(signs[: len(front[0].values)])
        ]
        scaled = [[(x - min(c)) / (max(c) - min(c) or 1) for x in c] for c in columns]
        distances = [math.hypot(*point) for point in zip(*scaled, strict=True)]
        return int(min(zip(distances, columns[0], (t.number for t in front), strict=True))[2])


def _for_optuna(url: str) -> str:
    """Escape an SQLite file's path as the installed SQLAlchemy and Optuna expect it."""
    from sqlalchemy.engine import make_url

    if not (parts := space.sqlite_parts(url)):
        return url
    path, options = parts
    url = make_url(f"sqlite:///{options}").set(database=path).render_as_string()
    if make_url(url).database != path:
        raise ConfigError(f"search: can't open {path!r}; upgrade SQLAlchemy, or avoid the '?'")
    return url.replace("{", "{{").replace("}", "}}")  # Optuna treats the URL as a format string


def _input_fingerprints(spec: Spec) -> Spec:
    """Return hashes of the data and the stored weights, for each choice of them in the space.

    The keys are places in the order of `space.corners`, which are the same on every machine.
    """
    found, known = {}, {}
    for place, settings in enumerate(space.corners(spec["search"]["space"])):
        with suppress(Exception):  # the trials that have these settings will report the error
            trial = check_spec(space.with_settings(spec, settings), Path())
            files = [Path(trial["model"].get(key, "")) for key in ("checkpoint", "hf")]
            sources = {key: trial["data"].get(key) for key in (*SPLITS, "factory", "args", "root")}
            if (key := json.dumps([files, sources], default=str)) not in known:
                weights = [files_fingerprint(file) for file in files if file.is_absolute()]
                known[key] = [make_job(trial, download=True).data_fingerprint, weights]
            found[str(place)] = known[key]
    return found


def require_validation(validation: Any) -> None:
    """Raise a `ConfigError` if there is no validation data to score trials on."""
    if validation is None:
        raise ConfigError(
            "search: trials are scored on validation data; set data.validation", path=("search",)
        )
