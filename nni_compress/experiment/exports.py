"""Write the compressed model in the formats that an experiment's `export` names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nni_compress.errors import ConfigError, inside
from nni_compress.execution.batches import map_tensors
from nni_compress.experiment.job import Job
from nni_compress.experiment.reading.secrets import hidden
from nni_compress.experiment.reading.sections import Spec
from nni_compress.formats.executorch.export import export_executorch, require_executorch
from nni_compress.formats.gguf.export import check_gguf, export_gguf
from nni_compress.formats.onnx.export import export_onnx
from nni_compress.formats.onnx.verify import require_onnx
from nni_compress.formats.pretrained import check_quantized_export, export_pretrained
from nni_compress.formats.save import save
from nni_compress.layers.pretrained import config_of, pretrained_parts

# The name of each format's file or folder among a run's results.
FORMATS = {"safetensors": "model.safetensors", "onnx": "model.onnx", "pretrained": "pretrained"}
FORMATS |= {"gguf": "model.gguf", "executorch": "model.pte", "pretrained_onnx": "pretrained_onnx"}
FOLDERS = ("pretrained", "pretrained_onnx")
EXPORT_KEYS = ("export", "accept_branches")  # of an experiment; they change nothing in its run


def check_exports(job: Job, formats: Sequence[str], *, is_quantized: bool) -> None:
    """Raise a `ConfigError` if it is clear before the run that a format can't be written."""
    if "onnx" in formats or "pretrained_onnx" in formats:
        require_onnx()
    if "executorch" in formats:
        require_executorch()
    if "gguf" in formats:
        with inside("export"):
            check_gguf(job.model, job.processor)
    can_save = pretrained_parts(job.model) and hasattr(job.model, "save_pretrained")
    if (folders := set(FOLDERS).intersection(formats)) and not can_save:
        raise ConfigError(
            f"export: {min(folders)!r} is for models of transformers, and this is a "
            f"{type(job.model).__name__}; use safetensors or onnx",
            path=("export",),
        )
    if "pretrained" in formats and is_quantized:
        check_quantized_export(job.model)


class FailedExportError(RuntimeError):
    """A run has finished and has its results, but one of its further formats is missing."""


def write_exports(job: Job, spec: Spec, formats: Sequence[str], out: Path) -> dict[str, str]:
    """Write the model in further formats, and return the reason for each that fails."""
    failures = {}
    for name in formats:
        try:
            if name != "safetensors":  # a run has saved that already
                export(job, spec, name, out / FORMATS[name])
        except Exception as error:  # whatever it is, it mustn't cost the run its results
            is_ours = isinstance(error, ConfigError)
            failures[name] = hidden(error if is_ours else f"{type(error).__name__}: {error}")
    return failures


def missing_exports(spec: Spec, result: Spec, out: Path) -> list[str]:
    """Return the further formats that a finished run doesn't have yet."""
    written = (name for name in result.get("load", FORMATS) if (out / FORMATS[name]).exists())
    return sorted(set(spec["export"]) - {"safetensors", *written})


def export(job: Job, spec: Spec, name: str, path: Path) -> None:
    if name == "safetensors":
        save(job.model, path)
    elif name == "gguf":
        export_gguf(job.model, path, tokenizer=job.processor)
    elif name == "onnx":
        accepted = spec.get("accept_branches", ())
        export_onnx(job.model, job.dummy_input, path, accept_branches=accepted)
    elif name == "executorch":
        export_executorch(job.model, _one_sample(job, spec["data"].get("max_length", 128)), path)
    elif name in FOLDERS:
        _name_classes(config_of(job.model), job.data.classes)
        options = {"tokenizer": job.processor, "dummy_input": job.dummy_input}
        # A budget in bytes was met with the embedding in integers.
        options["smallest"] = any("bytes" in stage.get("auto", ()) for stage in spec["stages"])
        export_pretrained(job.model, path, **options, onnx=name == "pretrained_onnx")


def _one_sample(job: Job, length: int) -> Any:
    """Return the input for a file of fixed sizes. A text is padded to the longest that may come."""
    sample = map_tensors(lambda tensor: tensor[:1].cpu(), job.inputs)
    is_text = isinstance(sample, Mapping) and {"input_ids", "attention_mask"} <= sample.keys()
    if not (is_text and hasattr(job.processor, "pad")):
        return sample
    return dict(job.processor.pad(sample, "max_length", length, return_tensors="pt"))


def _name_classes(config: Any, classes: Sequence[str]) -> None:
    """Put the classes that the run numbered into a config, where `pipeline` looks for them."""
    if classes and config is not None and config.num_labels == len(classes):
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: index for index, name in enumerate(classes)}
