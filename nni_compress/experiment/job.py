"""What the stages of a run work on, and making it from an experiment."""

from __future__ import annotations

import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from nni_compress.batches import map_tensors, to_device
from nni_compress.errors import ConfigError
from nni_compress.experiment import user_code
from nni_compress.experiment.data.loading import is_plain_text, load_data
from nni_compress.experiment.data.splits import Data
from nni_compress.experiment.models import build_model
from nni_compress.experiment.pretrained import LIBRARIES
from nni_compress.experiment.sections import Spec, inside
from nni_compress.experiment.weights import load_weights
from nni_compress.model_state import clean_copy, evaluating
from nni_compress.ranks import Ranks
from nni_compress.training import task
from nni_compress.training.task import Task


@dataclass
class Job:
    """A model with its data.

    Attributes:
        batch: One labelled batch, on which costs are measured.
        architecture: A copy of the model as it was built, before any `checkpoint:` was loaded.
        dense: A copy of the model from just before the first cut.
    """

    model: nn.Module
    data: Data
    task: Task
    batch: Any
    seed: int
    architecture: nn.Module
    dense: nn.Module | None = None
    ranks: Ranks = field(default_factory=Ranks)

    @property
    def inputs(self) -> Any:
        return task.split_batch(self.batch)[0]

    @property
    def dummy_input(self) -> Any:
        """Two samples, for tracing."""
        return map_tensors(lambda tensor: tensor[:2], self.inputs)

    def metric(self, model: nn.Module | None = None) -> float:
        """The metric to watch during a run: on the validation data, if there is any."""
        batches = self.data.test if self.data.validation is None else self.data.validation
        return self.task.evaluate(self.model if model is None else model, batches)

    def shared_metric(self) -> float:
        """`metric`, which all ranks ask for, and rank 0 works out."""
        return self.ranks.first(self.metric() if self.ranks.rank == 0 else 0.0)

    def blank_model(self) -> nn.Module:
        """A model that any saved state of this job loads into."""
        return clean_copy(self.architecture)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002, since a user's factory may draw from it
    torch.manual_seed(seed)


def make_job(spec: Spec, *, download: bool) -> Job:
    device, section = find_device(spec["device"]), spec["model"]
    with inside("imports"):
        for module in spec.get("imports", []):
            user_code.import_module(module)
    seed_everything(spec["seed"])
    model = preprocessing = None
    for library in section.keys() & LIBRARIES.keys():
        with inside("model"):
            model, preprocessing = LIBRARIES[library](section, is_plain_text(spec["data"]))
    with inside("data"):
        data = load_data(spec["data"], preprocessing, download=download)
        (batch,) = data.sample(1, spec["seed"])
        inputs, _ = task.split_batch(batch)
    with inside("model"):
        model = (build_model(section, inputs, data.count_classes) if model is None else model).to(
            device
        )
        architecture = clean_copy(model)
        if "checkpoint" in section:
            load_weights(model, section["checkpoint"])
    job = Job(model, data, _make_task(spec), to_device(batch, device), spec["seed"], architecture)
    _check_model_fits_data(job)
    return job


def _make_task(spec: Spec) -> Task:
    with inside("metric"):
        metric = task.METRICS.get(spec["metric"]) or user_code.import_function(spec["metric"])
    with inside("loss"):
        loss = user_code.import_function(spec["loss"]) if "loss" in spec else None
    return Task(spec["metric"].rpartition(":")[2], metric, spec["higher_is_better"], loss)


def find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(
            f"'device' is {name!r}, which can't be used ({reason}); try auto"
        ) from None


def _check_model_fits_data(job: Job) -> None:
    labels, is_classifier = task.split_batch(job.batch)[1], job.task.own_loss is None
    with evaluating(job.model), torch.no_grad():
        try:
            outputs = task.forward(job.model, job.batch)
            if is_classifier:
                job.task.loss(outputs, job.batch)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise ConfigError(
                f"the model doesn't fit the data: a batch fails with: {error}"
            ) from error
        if not is_classifier:
            _check_own_loss(job, outputs)

    has_one_output = isinstance(outputs, torch.Tensor) and outputs.numel() == len(labels)
    if is_classifier and has_one_output:
        raise ConfigError("the model has one output, so cross-entropy is always 0; set a `loss`")
    if job.task.metric in task.METRICS.values() and (has_one_output or labels.is_floating_point()):
        raise ConfigError(f"{job.task.name} needs classes as labels and outputs; set a `metric`")
    count = job.data.class_count or 0
    if is_classifier and outputs.ndim == 2 and outputs.shape[1] < count:
        raise ConfigError(
            f"the model doesn't fit the data: it has {outputs.shape[1]} outputs, and the labels "
            f"go up to {count - 1}"
        )


def _check_own_loss(job: Job, outputs: Any) -> None:
    form = "it is called as function(outputs, batch), with the whole batch, and returns one number"
    try:
        loss = job.task.loss(outputs, job.batch)
    except Exception as error:
        raise ConfigError(f"loss: it fails with {type(error).__name__}: {error}; {form}") from error
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise ConfigError(f"loss: it returned {loss!r:.60}; {form}, as a tensor")
