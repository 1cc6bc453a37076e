"""The command `compress`: an experiment of one stage, of which only the exported model is kept."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nni_compress.errors import ConfigError, listing
from nni_compress.experiment import folder
from nni_compress.experiment.data.loading import is_plain_text
from nni_compress.experiment.exports import FOLDERS, FORMATS, export
from nni_compress.experiment.job import Job
from nni_compress.experiment.models.pretrained import needs_offloading
from nni_compress.experiment.reading.overrides import apply_override
from nni_compress.experiment.reading.sections import Spec
from nni_compress.experiment.report.loading_code import loading_code
from nni_compress.experiment.runner import ready_job, run_stages
from nni_compress.experiment.spec import check_spec
from nni_compress.experiment.stages.settings import is_for_text
from nni_compress.formats.destination import Destination
from nni_compress.formats.save import to_file
from nni_compress.runtimes import find_runtime
from nni_compress.search.goal import check_goal
from nni_compress.support.files import exclusive, files_in

_RUNTIMES = {  # the first is the default
    "gguf": ["llama.cpp"],
    "onnx": ["onnxruntime"],
    "executorch": ["executorch"],
    "pretrained_onnx": ["onnxruntime"],
    "safetensors": ["torch"],
    "pretrained": ["torch", "vllm"],
}
_SUFFIXES = {Path(file).suffix: name for name, file in FORMATS.items() if Path(file).suffix}
_WINDOWS = {"train": 64, "validation": 8, "test": 4}  # no more of a language model's text is used


def experiment_for(
    model: str,
    out: Path,
    runtime: str | None,
    budget: Spec,
    data: Path | None,
    overrides: Sequence[str],
) -> Spec:
    """Return the validated experiment.

    Args:
        budget: At most one of `bits`, `format`, `bytes` and `latency`.
    """
    as_folder = "pretrained_onnx" if runtime == "onnxruntime" else "pretrained"
    format = _SUFFIXES.get(out.suffix.lower(), as_folder)
    deployed_on = find_runtime(runtime or _RUNTIMES[format][0])
    if deployed_on.name not in _RUNTIMES[format]:
        fitting = [end for end, name in _SUFFIXES.items() if deployed_on.name in _RUNTIMES[name]]
        remedy = f"end that name in {listing(fitting)}" if fitting else "name a folder"
        raise ConfigError(f"{deployed_on.name} doesn't run {str(out)!r}; {remedy}")
    settings: Spec = {"runtime": deployed_on.name, **budget}
    if is_search := bool(budget.keys() - {"bits", "format"}):
        settings |= {} if deployed_on.runs_text else {"methods": "all"}
        settings |= {"uniform": True} if format == "pretrained" else {}
    elif deployed_on.runs_text and not budget:
        settings["bits"] = 4
    is_timm = model.startswith("timm/") and not Path(model).exists()
    document: Spec = {
        "model": {"timm": model.removeprefix("timm/")} if is_timm else {"hf": model},
        "data": {} if data is None else {"train": str(data)},
        "stages": [{"auto" if is_search else "quantize": settings}],
        "export": format,
    }
    if data is not None:
        is_text = is_plain_text(document["data"])
        document["data"]["limit"] = _WINDOWS if is_text else {"validation": 256}
    if not is_timm and "latency" not in budget and needs_offloading(model):
        document["model"]["offload"] = True
    for override in overrides:
        document = apply_override(document, override)
    return check_spec(document, Path.cwd())


def compress_to(spec: Spec, out: Path, *, resume: bool) -> str:
    """Run the experiment in a folder beside `out`, which is then deleted. Return a summary."""
    (format,) = spec["export"]
    work = out.resolve().with_name(f"{out.resolve().name}.unfinished")
    _check_destination(spec, out)
    if work.exists() and not (resume and (work / "experiment.yaml").is_file()):
        raise ConfigError(
            f"{str(work)!r} is in the way; if that is a run that stopped, add --resume to go on "
            "with it, or else delete it"
        )
    job = ready_job(spec)
    if format in FOLDERS:
        Destination(out, job.model, job.processor)
    folder.claim(work, spec, job, resume=resume)
    with exclusive(work):
        history = run_stages(job, spec, work, is_quiet=True)
        tried = spec
        while smaller := _with_less_room(job, spec, tried, work / "trial" / out.name):
            shutil.rmtree(work / "checkpoint")
            job, tried = ready_job(smaller), smaller
            history = run_stages(job, smaller, work, is_quiet=True)
        export(job, spec, format, out)
    _clear(work)

    size, weights = _size_of(out), sum(each.numel() for each in job.architecture.parameters())
    lines = [f"{out} has {size / 1e6:,.1f} MB, or {8 * size / weights:.2f} bits for each weight."]
    fidelities = (stage["fidelity"]["text"] for stage in history.stages if "fidelity" in stage)
    lines += [f"It has {fidelity}." for fidelity in fidelities]
    return "\n".join([*lines, "", "To run it:", loading_code(job, spec, {format: out})[format]])


def _check_destination(spec: Spec, out: Path) -> None:
    if not out.exists():
        return
    if out.is_dir() != (spec["export"][0] in FOLDERS):
        kind = "folder" if out.is_dir() else "file"
        raise ConfigError(f"can't write {str(out)!r}: it is a {kind}")
    source = (
        Path(spec["model"].get("hf", "")).glob("*.safetensors") if "hf" in spec["model"] else ()
    )
    if any(map(out.samefile, source)):
        raise ConfigError(f"{str(out)!r} may be the only copy of the model's weights; name another")


def _with_less_room(job: Job, spec: Spec, tried: Spec, trial: Path) -> Spec | None:
    """Return the experiment to run next, if the export would be larger than `spec` allows.

    The search knows the size of a language model's file and of a saved model, but not what the
    other formats add to the latter, such as a graph or a tokenizer.
    """
    (format,), (asked, given) = (
        spec["export"],
        (each["stages"][-1].get("auto") for each in (spec, tried)),
    )
    is_known = format == "safetensors" or is_for_text(spec["stages"][-1])
    if is_known or not asked or not (most := check_goal(asked).size):
        return None
    trial.parent.mkdir(exist_ok=True)
    export(job, spec, format, trial)
    excess = _size_of(trial.parent) - most
    shutil.rmtree(trial.parent)
    if excess <= 0:
        return None
    room = max(1, min(check_goal(given).size or most, to_file(job.model).size()) - excess)
    return tried | {"stages": [*tried["stages"][:-1], {"auto": given | {"bytes": f"{room:.0f}B"}}]}


def _size_of(path: Path) -> int:
    files = [path / name for name in files_in(path)] if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files)


def _clear(work: Path) -> None:
    """Delete what the run wrote, and the folder unless the user has put something there."""
    shutil.rmtree(work / "checkpoint", ignore_errors=True)
    for name in ("experiment.yaml", ".claim.lock", ".run.lock"):
        (work / name).unlink(missing_ok=True)
    with suppress(OSError):
        work.rmdir()
