"""Load, check and run an experiment: in one process, under torchrun, or as a search."""

from __future__ import annotations

import importlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from nni_compress.errors import ConfigError
from nni_compress.execution.ranks import Ranks
from nni_compress.experiment import folder
from nni_compress.experiment.exports import FailedExportError, missing_exports
from nni_compress.experiment.job import Job, make_job
from nni_compress.experiment.reading import yaml_file
from nni_compress.experiment.reading.overrides import apply_override
from nni_compress.experiment.reading.secrets import without_secrets
from nni_compress.experiment.reading.sections import Spec
from nni_compress.experiment.report.comparison import comparison
from nni_compress.experiment.report.results import add_exports, write_results
from nni_compress.experiment.runner import checked_job, ready_job, run_stages
from nni_compress.experiment.spec import check_spec
from nni_compress.experiment.sweeps import space
from nni_compress.experiment.sweeps.sweep import Sweep, require_optuna, require_validation
from nni_compress.support.files import exclusive, write_text


def load_experiment(path: Path, overrides: Sequence[str] = ()) -> Spec:
    """Read an experiment file, apply the `key=value` overrides, and return the validated spec.

    The spec has its defaults filled in and its paths made absolute, so it describes the same
    experiment in whichever folder it is saved.
    """
    document = yaml_file.read(path)
    if not isinstance(document, dict):
        raise ConfigError(
            f"{path} must be a mapping with model, data and stages; `nni-compress init` writes one"
        )
    for override in overrides:
        document = apply_override(document, override)
    without_secrets(document)  # so that no message shows them
    with yaml_file.with_line_numbers(path, always=True):
        check = check_spec if document.get("search") is None else space.check_search
        return check(document, path.resolve().parent)


def check_experiment(spec: Spec) -> Job:
    """Check that the model, the data and every stage can be built, and return the job.

    Nothing is trained. A search passes if one of the settings that `space.first_valid` tries can be
    built and has validation data.
    """
    if "search" not in spec:
        return checked_job(spec)
    require_optuna()
    job = space.first_valid(spec, lambda each: checked_job(check_spec(each, Path())))
    require_validation(job.data.validation)
    return job


def run_experiment(
    spec: Spec, out: Path | None, *, name: str = "run", resume: bool = False
) -> Spec:
    """Run an experiment, and return the contents of its `result.json`.

    Under torchrun, ranks other than 0 return an empty dict.

    Args:
        out: The folder for the results. If it is None, a folder in `runs/` is named after `name`.
        resume: Continue the run that the folder already holds. If that run has finished, its
            results are printed and returned, after any formats that it lacks were written.
    """
    with _process_group(spec) as ranks, ExitStack() as stack:
        is_search = "search" in spec
        if is_search and ranks.size > 1:
            raise ConfigError(
                "search: it can't run under torchrun; start several workers instead",
                path=("search",),
            )
        job = check_experiment(spec) if is_search else ready_job(spec)
        with ranks.together():
            if ranks.rank == 0:
                out = out or folder.choose(name, spec, job, resume=resume)
                folder.claim(out, spec, job, resume=resume)
                if not is_search:
                    stack.enter_context(exclusive(out))
        out = out or Path()

        if not ranks.first((out / "result.json").exists()):
            if is_search:
                del job
                _search(spec, out)
            else:
                history = run_stages(job, spec, out)
                if ranks.rank == 0:
                    write_results(job, spec, history, out)
        elif ranks.rank == 0 and (missing := missing_exports(spec, result := _result_in(out), out)):
            if is_search:
                stack.enter_context(exclusive(out, waits=True))
                spec = _best_of(spec, result["search"], out)
            add_exports(make_job(spec, download=True), spec, result, missing, out)
        if ranks.rank != 0:
            return {}
        for finished in ("checkpoint", "trials"):
            shutil.rmtree(out / finished, ignore_errors=True)
        result = _result_in(out)
        print(f"{comparison(result)}\n\nThe results are in {out}", flush=True)
        for name, reason in result.get("failed_exports", {}).items():
            if name in spec["export"]:
                raise FailedExportError(
                    f"the export to {name} failed: {reason}. The run's model and results are "
                    "complete, and --resume tries only the export again"
                )
        return result


def _result_in(out: Path) -> Spec:
    result: Spec = json.loads((out / "result.json").read_text(encoding="utf-8"))
    return result


def _best_of(spec: Spec, summary: Spec, out: Path) -> Spec:
    """Return the spec of a finished search's best trial."""
    (best,) = (row for row in summary["trials"] if row["number"] == summary["best"])
    return check_spec(space.with_settings(spec, best["settings"]), out)


def _search(spec: Spec, out: Path) -> None:
    """Run trials until the search is complete, then write the best trial's results to `out`."""
    sweep = Sweep(spec, out)
    summary = sweep.run()
    with exclusive(out, waits=True):
        if (out / "result.json").exists():  # another worker has written the results already
            return
        specs = {
            row["number"]: sweep.spec_of(row["settings"])
            for row in summary["trials"]
            if row["number"] in summary["front"]
        }
        best = specs[summary["best"]]
        write_text(out / "best.yaml", folder.recorded(best))
        if "cost" in summary:
            for number, each in specs.items():
                write_text(out / "front" / f"trial-{number}.yaml", folder.recorded(each))
        print(f"\nTrial {summary['best']} is the best; best.yaml runs it again.\n", flush=True)
        # The best trial's model is restored from its last checkpoint. If another machine ran the
        # trial, there is no checkpoint here, and the trial is run again.
        job = make_job(best, download=True)
        history = run_stages(job, best, sweep.folder_of(summary["best"]), is_quiet=True)
        write_results(job, best, history, out, summary)


@contextmanager
def _process_group(spec: Spec) -> Iterator[Ranks]:
    """Yield this process's `Ranks`, after joining the process group if torchrun started it."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        yield Ranks()
        return
    uses_gpus = torch.cuda.is_available() and spec["device"] in ("auto", "cuda")
    if uses_gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    # Imported later, as torch does by itself, this keeps the group in its default arguments. The
    # group's threads would then outlive it, and can abort the process as Python shuts down.
    importlib.import_module("torch.distributed.nn")
    # The timeout is long because the other ranks wait while rank 0 evaluates the model, or works
    # out how much to cut from each layer in an `auto` stage.
    dist.init_process_group("nccl" if uses_gpus else "gloo", timeout=timedelta(days=1))
    try:
        yield Ranks()
    finally:
        dist.destroy_process_group()
