"""The figures of `result.json`, and the table that ends a run."""

from __future__ import annotations

from nni_compress.experiment.spec import Spec
from nni_compress.experiment.stages import Job
from nni_compress.tables import format_table
from nni_compress.training import task

VERSION = 1


def measure(job: Job) -> Spec:
    parameters = list(job.model.parameters())
    return {
        "metric": task.accuracy(job.model, job.data.test),
        "params": sum(parameter.numel() for parameter in parameters),
        "nonzeros": sum(int(parameter.count_nonzero()) for parameter in parameters),
    }


def comparison(result: Spec) -> str:
    dense, compressed = result["dense"], result["compressed"]
    points = 100 * (compressed["metric"] - dense["metric"])
    rows = [
        ["test accuracy", f"{dense['metric']:.2%}", f"{compressed['metric']:.2%}", f"{points:+.2f}"]
    ]
    for key, title, form in [("params", "parameters", "{:,}"), ("nonzeros", "non-zeros", "{:,}")]:
        before, after = dense[key], compressed[key]
        ratio = f"{before / after:.1f}x" if after else ""
        rows.append([title, form.format(before), form.format(after), ratio])
    return format_table(["", "dense", "compressed", "gain"], rows, align="<>>>")
