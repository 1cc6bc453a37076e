"""The command `compress`: an experiment of one stage, of which only the exported model is kept."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path

from nni_compress.errors import ConfigError, listing
from nni_compress.experiment import folder
from nni_compress.experiment.data.loading import is_plain_text
from nni_compress.experiment.exports import FORMATS, export
from nni_compress.experiment.models.pretrained import needs_offloading
from nni_compress.experiment.reading.overrides import apply_override
from nni_compress.experiment.reading.sections import Spec
from nni_compress.experiment.report.loading_code import loading_code
from nni_compress.experiment.runner import ready_job, run_stages
from nni_compress.experiment.spec import check_spec
from nni_compress.formats.destination import Destination
from nni_compress.runtimes import find_runtime
from nni_compress.support.files import exclusive, files_in

_RUNTIMES = {
    "gguf": "llama.cpp",
    "onnx": "onnxruntime",
    "safetensors": "torch",
    "pretrained": "torch",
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
        budget: At most one of `bits`, `bytes` and `latency`.
    """
    format = _SUFFIXES.get(out.suffix.lower(), "pretrained")
    deployed_on = find_runtime(runtime or _RUNTIMES[format])
    if deployed_on.name != _RUNTIMES[format]:
        fitting = [end for end, name in _SUFFIXES.items() if _RUNTIMES[name] == deployed_on.name]
        raise ConfigError(
            f"{deployed_on.name} doesn't run {str(out)!r}; end that name in {listing(fitting)}"
        )
    settings: Spec = {"runtime": deployed_on.name, **budget}
    if is_search := bool(budget.keys() - {"bits"}):
        settings |= {} if deployed_on.runs_text else {"methods": "all"}
        settings |= {"uniform": True} if format == "pretrained" else {}
    elif deployed_on.runs_text:
        settings.setdefault("bits", 4)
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
    if not is_timm and (deployed_on.runs_text or not is_search) and needs_offloading(model):
        document["model"]["offload"] = True
    for override in overrides:
        document = apply_override(document, override)
    return check_spec(document, Path.cwd())


def compress_to(spec: Spec, out: Path, *, resume: bool) -> str:
    """Run the experiment in a folder beside `out`, which is then deleted. Return a summary."""
    (format,) = spec["export"]
    work = out.resolve().with_name(f"{out.resolve().name}.unfinished")
    if out.exists() and out.is_dir() != (format == "pretrained"):
        raise ConfigError(
            f"can't write {str(out)!r}: it is a {'folder' if out.is_dir() else 'file'}"
        )
    if work.exists() and not (resume and (work / "experiment.yaml").is_file()):
        raise ConfigError(
            f"{str(work)!r} is in the way; if that is a run that stopped, add --resume to go on "
            "with it, or else delete it"
        )
    job = ready_job(spec)
    if format == "pretrained":
        Destination(out, job.model, job.processor)
    folder.claim(work, spec, job, resume=resume)
    with exclusive(work):
        history = run_stages(job, spec, work, is_quiet=True)
        export(job, spec, format, out)
    for own in ("checkpoint", "experiment.yaml", ".claim.lock", ".run.lock"):
        shutil.rmtree(work / own) if (work / own).is_dir() else (work / own).unlink(missing_ok=True)
    if not any(work.iterdir()):
        work.rmdir()

    files = [out / name for name in files_in(out)] if out.is_dir() else [out]
    size = sum(file.stat().st_size for file in files)
    weights = sum(parameter.numel() for parameter in job.architecture.parameters())
    lines = [f"{out} has {size / 1e6:,.1f} MB, or {8 * size / weights:.2f} bits for each weight."]
    lines += [
        f"It has {stage['fidelity']['text']}." for stage in history.stages if "fidelity" in stage
    ]
    return "\n".join([*lines, "", "To run it:", loading_code(job, spec, {format: out})[format]])
