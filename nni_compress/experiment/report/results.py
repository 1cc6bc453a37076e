"""Finish a run: evaluate the dense and the compressed model on the test data, and write files."""

from __future__ import annotations

import importlib.metadata
import json
import math
import platform
import sys
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from nni_compress import __version__
from nni_compress.errors import warn
from nni_compress.execution.batches import device_of
from nni_compress.execution.offloading import unhook
from nni_compress.experiment.checkpoint import History
from nni_compress.experiment.data.loading import is_plain_text
from nni_compress.experiment.exports import FORMATS, write_exports
from nni_compress.experiment.job import Job
from nni_compress.experiment.reading.sections import COSTS, Spec
from nni_compress.experiment.report.generations import generations
from nni_compress.experiment.report.loading_code import loading_code
from nni_compress.experiment.report.page import write_report
from nni_compress.experiment.report.scores import count_samples, score
from nni_compress.formats.load import load
from nni_compress.formats.save import save
from nni_compress.profiling.profile import profile
from nni_compress.profiling.timing import latencies_ms
from nni_compress.support.extras import MissingExtraError
from nni_compress.support.files import write_text

VERSION = 1


def write_results(
    job: Job, spec: Spec, history: History, out: Path, search: Spec | None = None
) -> Spec:
    """Measure both models, write the run's files to `out`, and return the results.

    The presence of `result.json` marks a finished run. It may still lack its further formats.

    Args:
        search: The summary from `Sweep.run`, if the job is the best trial of a search.
    """
    save(job.model, out / FORMATS["safetensors"])
    models = {"dense": job.model if job.dense is None else job.dense, "compressed": job.model}
    result: Spec = {"version": VERSION, "metric": job.task.name}
    result["higher_is_better"] = job.task.higher_is_better
    latencies, layers = latencies_ms(list(models.values()), job.inputs, seconds=1), {}
    for (side, model), latency in zip(models.items(), latencies, strict=True):
        costs: Spec = asdict(profile(model, job.inputs)) | {"latency_ms": latency}
        scored = score(job.task, model, job.data.test)
        result[side] = {"metric": scored.value}
        result[side] |= {"interval": scored.interval} if scored.interval else {}
        result[side] |= {key: costs[key] for key in COSTS}
        layers[side] = [layer for layer in costs["layers"] if layer["params"]]
    result |= {"test_samples": count} if (count := count_samples(job.data.test)) else {}
    result |= {"stages": history.stages, "history": history.points, "layers": layers}
    result["watched"] = "test" if job.data.validation is None else "validation"
    result |= {"classes": list(job.data.classes)} if job.data.classes else {}
    result |= {"features": list(job.data.features)} if job.data.features else {}
    result |= {"search": search} if search else {}
    if "hf" in spec["model"] and is_plain_text(spec["data"]):
        result["generations"] = generations(job, models)
    result["versions"] = _versions(device_of(job.model))
    _finish(job, spec, result, spec["export"], out)
    return result


def add_exports(job: Job, spec: Spec, result: Spec, formats: Sequence[str], out: Path) -> None:
    """Write a finished run's saved model in further formats, and bring its results up to date."""
    unhook(blank := job.blank_model())
    job.model = load(blank, out / FORMATS["safetensors"]).eval()
    _finish(job, spec, result, formats, out)


def _finish(job: Job, spec: Spec, result: Spec, formats: Sequence[str], out: Path) -> None:
    """Write the results, and again after the exports, which may fail or be killed."""
    done = result.get("load", {}).keys() - set(formats)
    _write_summary(job, spec, result, done, out)
    failures = write_exports(job, spec, formats, out)
    result.pop("failed_exports", None)
    result |= {"failed_exports": failures} if failures else {}
    if set(formats) - {"safetensors"}:
        _write_summary(job, spec, result, done | (set(formats) - failures.keys()), out)


def _write_summary(job: Job, spec: Spec, result: Spec, formats: Container[str], out: Path) -> None:
    paths = {n: out / file for n, file in FORMATS.items() if n in formats or n == "safetensors"}
    result["load"] = loading_code(job, spec, paths)
    result |= {"gguf_bytes": paths["gguf"].stat().st_size} if "gguf" in paths else {}
    try:
        write_report(result, spec, out / "report.html")
    except MissingExtraError as error:
        warn(f"there is no report.html: {error}")
    write_text(out / "result.json", json.dumps(_finite(result), indent=2) + "\n")


def _finite(value: Any) -> Any:
    """Return `value` with every NaN and infinity replaced by None, since JSON can't hold them."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _versions(device: torch.device) -> dict[str, str]:
    """Return the versions of Python and the libraries in use, and a description of the machine."""
    versions = {"nni_compress": __version__, "python": platform.python_version()}
    for name in ("torch", "torchvision", "timm", "transformers", "optuna"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions |= {name: importlib.metadata.version(name)} if name in sys.modules else {}
    if device.type == "cuda":
        return versions | {"machine": torch.cuda.get_device_name(device)}
    return versions | {"machine": f"{platform.machine()}, {torch.get_num_threads()} thread(s)"}
