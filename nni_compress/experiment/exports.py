"""Write the compressed model in the formats that an experiment's `export` names."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nni_compress.errors import ConfigError
from nni_compress.experiment.job import Job
from nni_compress.formats.onnx.export import export_onnx
from nni_compress.formats.onnx.verify import require_onnx
from nni_compress.formats.pretrained import check_quantized_export, export_pretrained
from nni_compress.formats.save import save
from nni_compress.layers.pretrained import config_of, pretrained_parts

# The name of each format's file or folder among a run's results.
FORMATS = {"safetensors": "model.safetensors", "onnx": "model.onnx", "pretrained": "pretrained"}


def check_exports(job: Job, formats: Sequence[str], *, is_quantized: bool) -> None:
    """Raise a `ConfigError` if it is clear before the run that a format can't be written."""
    if "onnx" in formats:
        require_onnx()
    can_save = pretrained_parts(job.model) and hasattr(job.model, "save_pretrained")
    if "pretrained" in formats and not can_save:
        raise ConfigError(
            f"export: 'pretrained' is for models of transformers, and this is a "
            f"{type(job.model).__name__}; use safetensors or onnx",
            path=("export",),
        )
    if "pretrained" in formats and is_quantized:
        check_quantized_export(job.model)


def write_exports(job: Job, formats: Sequence[str], out: Path) -> None:
    """Write the model to `out` as safetensors, and in each of the other `formats`."""
    save(job.model, out / FORMATS["safetensors"])
    if "onnx" in formats:
        export_onnx(job.model, job.dummy_input, out / FORMATS["onnx"])
    if "pretrained" in formats:
        _name_classes(config_of(job.model), job.data.classes)
        export_pretrained(
            job.model,
            out / FORMATS["pretrained"],
            tokenizer=job.processor,
            dummy_input=job.dummy_input,
        )


def _name_classes(config: Any, classes: Sequence[str]) -> None:
    """Put the classes that the run numbered into a config, where `pipeline` looks for them."""
    if classes and config is not None and config.num_labels == len(classes):
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: index for index, name in enumerate(classes)}
