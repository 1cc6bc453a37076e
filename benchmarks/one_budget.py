"""One call of `auto_compress` for each row, over several draws of the calibration data.

python benchmarks/one_budget.py DATA_FOLDER [ROW ...] [--draw N] [--tune] [--no-distillation]
python benchmarks/one_budget.py DATA_FOLDER ROW --set bytes=0.1

Costs are measured again afterwards, on one image or 128 tokens. In onnxruntime the peer is its own
int8 of the dense model. Its share of the dense time depends on the CPU, so it is timed first, and
`latency` is that share over the row's `speedup`. A call's time is also given over that of
building its result once, from the search's log.
"""

import argparse
import logging
import statistics
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import yaml
from measure import describe_machine, interleaved, time_and_memory
from peers_int8 import onnxruntime_int8
from quantizing import InOnnx, call, one_sample
from tasks import TASKS

import nni_compress as nc

ALL, ONNX = {"methods": "all"}, {"methods": "all", "runtime": "onnxruntime"}
UNROUNDED = ["width", "experts", "hidden", "depth", "sparsity"]
PUBLISHED = {"dtype": "bfloat16"}
GRANITE = PUBLISHED | {"params": 0.75, "validation": 1}
DISTILLED = {"distill_steps": 400}
ROWS = {
    "distilbert-onnx": ONNX | {"speedup": 1.9},
    "distilbert-fastest": ONNX | DISTILLED | {"speedup": 2.25},
    "distilbert-batch": ONNX | {"speedup": 1.75},  # timed on 32 sentences
    "distilbert-bytes": ALL | {"bytes": 0.125},
    "distilbert-smaller": ALL | {"bytes": 0.09},
    "distilbert-smallest": ALL | DISTILLED | {"bytes": 0.05},
    "resnet18-bytes": ALL | {"bytes": 0.15},
    "resnet18-onnx": ONNX | {"speedup": 1.02},
    "resnet18-latency": ALL | {"latency": 0.5},
    "resnet18-macs": {"macs": 0.72, "validation": 2},
    "vit-macs": {"methods": ["width", "depth"], "macs": 0.75},
    "vit-uniform": {"sparsity": 0.265},  # `refit_filter` in every block, for as many MACs
    "vit-hidden": {"sparsity": 0.125, "unit": "hidden"},
    "vit-rotated": {"sparsity": 0.125, "unit": "hidden", "rotate": True},
    "minilm-bytes": ALL | {"bytes": 0.15},
    "minilm-latency": ALL | {"latency": 0.4},
    "smollm2-bytes": ALL | {"bytes": 0.17},
    "smollm2-smaller": ALL | {"bytes": 0.14},
    "granite-experts": PUBLISHED | {"sparsity": 0.25, "unit": "experts"},
    "granite-reap": PUBLISHED | {"sparsity": 0.25, "unit": "experts", "masker": "reap"},
    "granite-only-experts": GRANITE | {"methods": "experts"},
    "granite-params": GRANITE | {"methods": UNROUNDED},
}


class Builds(logging.Handler):
    """Reads from the search's log how long its last real model took to build."""

    def __init__(self):
        super().__init__()
        self.start, self.began, self.seconds, self.lines = time.time(), None, None, []

    def emit(self, record):
        if record.name.startswith("nni_compress.search"):
            self.lines.append(f"  {record.created - self.start:.0f} s: {record.getMessage()}")
        if record.msg.startswith("building"):
            self.began = record.created if "refitted" in record.getMessage() else None
        elif record.msg == "finished building" and self.began:
            self.seconds = record.created - self.began


def compress(task, x, options):
    if "sparsity" not in options:
        return nc.auto_compress(task.model, x, task.calibration, **options)
    entry = dict(options) if options.get("unit") == "hidden" else task.layers | options
    masker, model = entry.pop("masker", "refit_filter"), task.model
    if entry.pop("rotate", False):
        model = nc.rotate_hidden(model, x, task.calibration)
    masked = nc.OneshotPruner(model, [entry], masker, dummy_input=x).compress(task.calibration)
    return nc.shrink(nc.finalize(masked), x, exact=entry.get("unit") != "hidden")


def in_onnx(task, models, x, folder):
    """The models in onnxruntime, and the peer beside them."""
    files = {name: folder / f"{name}.onnx" for name in (*models, "peer")}
    for name, each in models.items():
        nc.export_onnx(each, x, files[name])
    images = None if isinstance(x, dict) else task.calibration
    onnxruntime_int8(files["dense"], files["peer"], images)
    return {name: InOnnx(file) for name, file in files.items()}


def timed(models, x):
    return interleaved({name: partial(call, m, x) for name, m in models.items()}, 31)


@torch.no_grad()
def costs(task, model, x, options, folder):
    models = {"dense": task.model, "ours": model}
    ours, dense = nc.profile(model, x), nc.profile(task.model, x)
    found = {"macs": ours.macs / dense.macs, "params": ours.params / dense.params}
    if "bytes" in options:
        for name, each in models.items():
            nc.save(each, folder / name)
        found["bytes"] = (folder / "ours").stat().st_size / (folder / "dense").stat().st_size
    if options.get("runtime") == "onnxruntime":
        models = in_onnx(task, models, x, folder)
    seconds = timed(models, x)
    found["latency"] = seconds["ours"] / seconds["dense"]
    if "peer" in seconds:
        found["speed over the peer"] = seconds["peer"] / seconds["ours"]
    return found, models["ours"]


def run(row, options, draw, args):
    options = dict(options)
    dtype = {"dtype": options.pop("dtype")} if "dtype" in options else {}
    load = partial(TASKS[row.partition("-")[0]], args.data, draw=draw, **dtype)
    sizes = {"count": 32 * options["distill_steps"]} if options.get("distill_steps") else {}
    task = load(args.tune, **sizes)
    x = (
        task.calibration[len(task.calibration) // 2]
        if "batch" in row
        else one_sample(task.calibration[-1])
    )
    if count := options.get("validation"):  # batches from the calibration side
        tuning = load(True).score
        batches = tuning.batches if hasattr(tuning, "batches") else tuning.windows.split(4)
        options["validation"] = list(batches[:count])
    if speedup := options.pop("speedup", None):
        with tempfile.TemporaryDirectory() as folder:
            seconds = timed(in_onnx(task, {"dense": task.model}, x, Path(folder)), x)
        options["latency"] = round(seconds["peer"] / seconds["dense"] / speedup, 3)
        print(f"asking for latency={options['latency']}")
    logging.getLogger("nni_compress").addHandler(builds := Builds())
    result, seconds, memory = time_and_memory(partial(compress, task, x, options))
    built = f", {seconds / builds.seconds:.2f} times its build" if builds.seconds else ""
    print(f"the call took {seconds:.0f} s{built}", *builds.lines, sep="\n", flush=True)
    if "sparsity" in options:  # it was masked in place, as a copy would double the memory
        del task
        task = load(args.tune)
    if args.report:
        print(result.report)
    with tempfile.TemporaryDirectory() as folder:
        found, deployed = costs(task, result.model, x, options, Path(folder))
    score = task.score(deployed)
    listed = ", ".join(f"{key} {value:.3f}" for key, value in found.items())
    print(f"| {row} | {draw} | {score:.4g} | {listed} | {seconds:.0f} s{built}, ", end="")
    print(f"{memory / 1e9:.1f} GB |", flush=True)
    return score


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("rows", nargs="*")
    parser.add_argument("--draw", type=int, action="append")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--report", action="store_true")
    parser.add_argument("--no-distillation", action="store_true")
    args = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    logging.getLogger("nni_compress").setLevel(logging.INFO)
    logging.getLogger("nni_compress").propagate = False
    torch.set_num_threads(1)
    print(describe_machine())
    changes = {key: yaml.safe_load(value) for key, value in (s.split("=") for s in args.set)}
    for row in args.rows or ROWS:
        options = {k: v for k, v in (ROWS[row] | changes).items() if v is not None}
        if args.no_distillation:
            options.pop("distill_steps", None)
        draws = args.draw or range(1 if row.startswith(("granite", "vit")) else 3)
        scores = [run(row, options, draw, args) for draw in draws]
        print(f"| {row} | mean | {statistics.mean(scores):.4g} | {options} |", flush=True)


if __name__ == "__main__":
    main()
