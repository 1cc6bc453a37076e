"""The tables that `nni-compress inspect` prints for a saved model or an experiment."""

from __future__ import annotations

import math
from pathlib import Path

from nni_compress.execution.tensors import index_tensors
from nni_compress.experiment.job import Job
from nni_compress.formats import quantized
from nni_compress.formats.manifest import dense_shapes
from nni_compress.formats.model_file import read_model_file
from nni_compress.graph.analysis import analyse
from nni_compress.profiling.profile import profile
from nni_compress.support.tables import format_table


def describe_file(path: Path) -> str:
    """Return a table of the tensors in a saved model, and of how each is stored."""
    file, rows = read_model_file(path), []
    resized = dense_shapes(file.manifest)
    for name, entry in file.manifest["tensors"].items():
        parts = list(file.parts_of(name).values())
        size = math.prod(entry["shape"]) * (2 if "complex" in entry.get("dtype", "") else 1)
        dtype, numbers = entry.get("dtype", str(parts[0].dtype).removeprefix("torch.")), parts[0]
        if entry["coding"] == quantized.CODING:
            weight = quantized.decode(entry, file.parts_of(name))
            dtype, numbers = weight.format.name, weight.decoded()
        rows.append(
            [
                " = ".join([name, *entry.get("tied", [])]),
                str(entry["shape"]),
                str(resized.get(name) or ""),
                dtype,
                f"{1 - int((numbers != 0).sum()) / size:.1%}" if size else "",
                entry["coding"],
                f"{sum(part.nbytes for part in parts):,}",
            ]
        )
    header = ["tensor", "shape", "shrunk from", "dtype", "zeros", "coding", "bytes"]
    size = path.stat().st_size
    summary = f"{path}: {size:,} bytes, format version {file.version}, checksum valid"
    return f"{format_table(header, rows, '<<<<><>')}\n{summary}"


def describe_model(job: Job) -> str:
    """Return tables of the model's layers, and of the groups of layers that lose channels together.

    The layers are listed under the names that a `config_list` can use.
    """
    groups = analyse(job.model, job.dummy_input, index_tensors(job.model)).groups
    rows = [
        [f"{group.size} {group.unit}", ", ".join(group.layers), "; ".join(group.pins)]
        for group in groups
    ]
    table = format_table(["group", "layers that are cut together", "why some stay"], rows, "<<<")
    return f"{profile(job.model, job.dummy_input)}\n\n{table}"
