"""Checking an experiment, and running it."""

from __future__ import annotations

import itertools
import json
import random
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from nni_compress.batches import device_of, to_device
from nni_compress.deploy.onnx import export_onnx, require_onnx
from nni_compress.deploy.save import save
from nni_compress.errors import ConfigError
from nni_compress.experiment import results, user_code, yaml_file
from nni_compress.experiment.data import load_data
from nni_compress.experiment.log import RunLog
from nni_compress.experiment.models import build_model
from nni_compress.experiment.spec import Spec, inside
from nni_compress.experiment.stages import STAGES, Job
from nni_compress.files import write_text
from nni_compress.model_state import clean_copy, evaluating
from nni_compress.pruners.mask_set import finalize
from nni_compress.training import task


def check_experiment(spec: Spec) -> Job:
    """Build the model and every stage, without training or downloading anything."""
    job = _make_job(spec, download=False)
    _check_model_fits_data(job)
    if "onnx" in spec["export"]:
        require_onnx()
    for index, stage in enumerate(spec["stages"]):
        ((kind, settings),) = stage.items()
        with inside(f"stages.{index}.{kind}"):
            STAGES[kind](job, settings)
    return job


def run_experiment(spec: Spec, out: Path) -> Spec:
    """Run the stages, fill the folder `out`, and return what its `result.json` holds."""
    if (out / "result.json").exists():
        raise ConfigError(f"{str(out)!r} holds the results of another run; choose another --out")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # each comes again when its stage is run
        check_experiment(spec)
    job = _make_job(spec, download=True)
    write_text(out / "experiment.yaml", yaml_file.dump(spec))

    dense, history = None, []
    with closing(RunLog(out / "tensorboard")) as log:
        for stage in spec["stages"]:
            ((kind, settings),) = stage.items()
            if dense is None and STAGES[kind].compresses:
                dense = results.measure(job)
                if any(each.get("recover", {}).get("steps") for each in spec["stages"]):
                    job.dense = clean_copy(job.model)
            figures = STAGES[kind](job, settings).run(log)
            history.append({"stage": kind, **figures, "metric": job.metric()})
        finalize(job.model)
        compressed = results.measure(job)
        save(job.model, out / "model.safetensors")
        if "onnx" in spec["export"]:
            export_onnx(job.model, job.dummy_input, out / "model.onnx")
        result = {
            "version": results.VERSION,
            "dense": dense or compressed,
            "compressed": compressed,
            "stages": history,
        }
        write_text(out / "result.json", json.dumps(result, indent=2) + "\n")
        log.say(results.comparison(result))
        log.say(f"\nThe results are in {out}")
    return result


def fresh_folder(name: str) -> Path:
    """`runs/name`, or the first of `runs/name-2`, `runs/name-3`... that isn't taken."""
    folders = (Path("runs", name if n == 1 else f"{name}-{n}") for n in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())


def _make_job(spec: Spec, *, download: bool) -> Job:
    device = _device(spec["device"])
    with inside("imports"):
        for module in spec.get("imports", []):
            user_code.import_module(module)
    random.seed(spec["seed"])
    np.random.seed(spec["seed"] % 2**32)  # noqa: NPY002, since a user's factory may draw from it
    torch.manual_seed(spec["seed"])
    with inside("data"):
        data = load_data(spec["data"], download=download)
        example = data.example()
    with inside("model"):
        model = build_model(spec["model"], example, data.classes).to(device)
    return Job(model, data, to_device(example, device), spec["seed"])


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(
            f"'device' is {name!r}, which can't be used ({reason}); try auto"
        ) from None


def _check_model_fits_data(job: Job) -> None:
    batch = to_device(job.data.first_batch(), device_of(job.model))
    try:
        with evaluating(job.model), torch.no_grad():
            task.loss(task.forward(job.model, batch), batch)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise ConfigError(f"the model doesn't fit the data: a batch fails with: {error}") from error
