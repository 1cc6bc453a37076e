"""The figures of `result.json`, and the table that ends a run."""

from __future__ import annotations

from nni_compress.deploy.profile import profile
from nni_compress.experiment.spec import Spec
from nni_compress.experiment.stages import Job
from nni_compress.tables import format_table
from nni_compress.training import task

VERSION = 1
_COSTS = {
    "params": ("parameters", "{:,}"),
    "nonzeros": ("non-zeros", "{:,}"),
    "macs": ("MACs a batch", "{:,}"),
    "bytes": ("file size", "{:,} B"),
    "latency_ms": ("latency a batch", "{:.2f} ms"),
}


def measure(job: Job) -> Spec:
    """The test metric, and the costs of one batch."""
    costs = profile(job.model, task.split_batch(job.data.first_batch())[0])
    metric = task.accuracy(job.model, job.data.test)
    return {"metric": metric} | {key: getattr(costs, key) for key in _COSTS}


def comparison(result: Spec) -> str:
    dense, compressed = result["dense"], result["compressed"]
    points = 100 * (compressed["metric"] - dense["metric"])
    rows = [
        ["test accuracy", f"{dense['metric']:.2%}", f"{compressed['metric']:.2%}", f"{points:+.2f}"]
    ]
    for key, (title, form) in _COSTS.items():
        before, after = dense[key], compressed[key]
        ratio = f"{before / after:.1f}x" if after else ""
        rows.append([title, form.format(before), form.format(after), ratio])
    return format_table(["", "dense", "compressed", "gain"], rows, align="<>>>")
