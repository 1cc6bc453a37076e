"""The `Job`, which holds the model and data that a run's stages share, and how it is built."""

from __future__ import annotations

import random
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from nni_compress.errors import ConfigError, inside
from nni_compress.execution.batches import map_tensors, split_labels, to_device
from nni_compress.execution.models import clean_copy
from nni_compress.execution.ranks import Ranks
from nni_compress.experiment.data.fingerprint import data_fingerprint
from nni_compress.experiment.data.loading import Preprocessing, has_labels, load_data
from nni_compress.experiment.data.splits import Data
from nni_compress.experiment.models.building import build_model
from nni_compress.experiment.models.fit import check_fit
from nni_compress.experiment.models.pretrained import LIBRARIES, automatic_count
from nni_compress.experiment.models.weights import load_weights
from nni_compress.experiment.reading import user_code
from nni_compress.experiment.reading.sections import Spec
from nni_compress.training import task
from nni_compress.training.task import Task


@dataclass
class Job:
    """A model with its data.

    Attributes:
        batch: One labelled batch, on which costs are measured.
        architecture: A copy of the model as it was built, before any `checkpoint:` was loaded.
        model_section: The `model:` section, with the number of classes in place of an `auto`.
        processor: The tokenizer or the image processor of an `hf` model.
        dense: A copy of the model from before anything was done to compress it.
        scratch: If the model is offloaded, the folder for the present stage's finished blocks.
    """

    model: nn.Module
    data: Data
    task: Task
    batch: Any
    seed: int
    architecture: nn.Module
    model_section: Spec = field(default_factory=dict)
    processor: Any = None
    dense: nn.Module | None = None
    scratch: Path | None = None
    ranks: Ranks = field(default_factory=Ranks)

    @property
    def inputs(self) -> Any:
        return split_labels(self.batch)[0]

    @property
    def dummy_input(self) -> Any:
        """The inputs of the batch's first two samples, for tracing."""
        return map_tensors(lambda tensor: tensor[:2], self.inputs)

    @cached_property
    def data_fingerprint(self) -> dict[str, str]:
        """A hash of each split. It is computed once, at the first use."""
        return data_fingerprint(self.data)

    def metric(self, model: nn.Module | None = None) -> float:
        """Evaluate the model on the validation data, or on the test data if there is none."""
        batches = self.data.test if self.data.validation is None else self.data.validation
        return self.task.evaluate(self.model if model is None else model, batches)

    def shared_metric(self) -> float:
        """Compute `metric` on rank 0, and return it on every rank. All ranks must call this."""
        return self.ranks.first(self.metric() if self.ranks.rank == 0 else 0.0)

    def keep_dense(self) -> None:
        """Save a copy of the model as `dense`, unless there is one. Call this before pruning."""
        if self.dense is None:
            self.dense = clean_copy(self.model)

    def blank_model(self) -> nn.Module:
        """Return a fresh copy of the model as it was built, to load a saved state into."""
        return clean_copy(self.architecture)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002, since a user's factory may draw from it
    torch.manual_seed(seed)
    torch.backends.cudnn.deterministic = True  # otherwise GPU runs aren't reproducible


def make_job(spec: Spec, *, download: bool) -> Job:
    device, section = find_device(spec["device"]), spec["model"]
    if section.get("offload"):  # only one block at a time goes to a GPU
        device = torch.device("cpu")
    with inside("imports"):
        for module in spec.get("imports", []):
            user_code.import_module(module)
    seed_everything(spec["seed"])
    if count_key := automatic_count(section):
        # The data can't be read without the model's preprocessing. So the model is loaded as it
        # was published, and again once the classes have been counted.
        section = section | {"args": {k: v for k, v in section["args"].items() if k != count_key}}
    model, preprocessing = _from_library(section, spec["data"])
    if count_key:
        preprocessing = replace(preprocessing, classes=())
    with inside("data"):
        data = load_data(spec["data"], preprocessing, download=download)
        (batch,) = data.sample(1, spec["seed"])
        inputs, _ = split_labels(batch)
    if count_key:
        section["args"][count_key] = data.count_classes()
        model, _ = _from_library(section, spec["data"])
    with inside("model"):
        if model is None:
            model = build_model(section, inputs, data.count_classes)
        architecture = clean_copy(model if section.get("offload") else model.to(device))
        if "checkpoint" in section:
            load_weights(model, section["checkpoint"])
    job = Job(
        model, data, _make_task(spec, model), to_device(batch, device), spec["seed"], architecture
    )
    job.model_section, job.processor = section, preprocessing.processor
    check_fit(model, job.task, job.batch, data.class_count)
    return job


def _from_library(section: Spec, data: Spec) -> tuple[nn.Module | None, Preprocessing]:
    """Load the model that `section` names, or return None for it if it is from no library."""
    for library in section.keys() & LIBRARIES.keys():
        with inside("model"):
            return LIBRARIES[library](section, data)
    return None, Preprocessing()


def _make_task(spec: Spec, model: nn.Module) -> Task:
    with inside("metric"):
        if spec["metric"] == task.ERROR:
            metric: task.Metric = partial(task.error_from, clean_copy(model))
        else:
            metric = task.METRICS.get(spec["metric"]) or user_code.import_function(spec["metric"])
    with inside("loss"):
        loss = user_code.import_function(spec["loss"]) if "loss" in spec else None
    name = spec["metric"].rpartition(":")[2]
    return Task(name, metric, spec["higher_is_better"], loss, has_labels(spec["data"]))


def find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(
            f"'device' is {name!r}, which can't be used ({reason}); try auto", path=("device",)
        ) from None
