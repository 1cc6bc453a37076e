"""`auto_compress` on pretrained models, beside a uniform cut of the same cost.

python benchmarks/budgets.py DATA_FOLDER TASK [BUDGET=SHARE | uniform=SPARSITY ...] [--tune]

`tasks.py` has the tasks. Costs are those of one calibration batch, measured again afterwards.
"""

import argparse
import copy
import time
from pathlib import Path

import torch
from measure import describe_machine, interleaved
from tasks import TASKS

import nni_compress as nc

JOBS = {
    "resnet18": ["uniform=0.3", "macs=0.72", "uniform=0.5", "macs=0.54", "params=0.5"],
    "distilbert": ["latency=0.5", "uniform=0.75", "macs=0.25", "latency=0.25"],
    "distilgpt2": ["nonzeros=0.74"],
}


def compress(task, example, kind, share):
    if kind == "uniform":
        model, config_list = copy.deepcopy(task.model), [task.layers | {"sparsity": share}]
        pruner = nc.OneshotPruner(model, config_list, "refit_filter", dummy_input=example)
        return nc.shrink(pruner.compress(task.calibration), example)
    limits = {"config_list": [task.layers]} if kind == "nonzeros" else {}
    return nc.auto_compress(task.model, example, task.calibration, **{kind: share}, **limits)


@torch.no_grad()
def shares(models, example):
    call = (lambda model: model(**example)) if isinstance(example, dict) else lambda m: m(example)
    seconds = interleaved({i: lambda m=m: call(m) for i, m in enumerate(models)}, rounds=15)
    dense, small = (nc.profile(model, example) for model in models)
    counts = [getattr(small, key) / getattr(dense, key) for key in ("macs", "params", "nonzeros")]
    return [*counts, seconds[1] / seconds[0]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("jobs", nargs="*")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--verbose", action="store_true")
    args = parser.parse_args()
    task = TASKS[args.task](args.data, args.tune)
    example = task.calibration[len(task.calibration) // 2]
    print(describe_machine())
    print("| model | asked | score | MACs | parameters | non-zeros | latency | took |")
    for job in args.jobs or JOBS[args.task]:
        kind, share = job.split("=")
        start = time.perf_counter()
        result = compress(task, example, kind, float(share))
        took = time.perf_counter() - start
        costs = " | ".join(f"{cost:.3f}" for cost in shares([task.model, result.model], example))
        score = task.score(result.model)
        print(f"| {args.task} | {job} | {score:.1f} | {costs} | {took:.0f} s |", flush=True)
        if args.verbose:
            print(result.report)


if __name__ == "__main__":
    main()
