"""Accuracy of pretrained models that are pruned without training, with default settings.

python benchmarks/pretrained.py DATA_FOLDER TASK [METHOD@AMOUNT ...] [--tune]

`tasks.py` has the tasks. Each method runs in a process of its own, on one thread. `--tune` scores
on held-out data from the calibration side, for choosing settings.
"""

import argparse
import copy
import time
import warnings
from pathlib import Path

import torch
import torch_pruning
from measure import describe_machine, in_new_process, time_and_memory
from tasks import TASKS
from torch import nn

import nni_compress as nc

torch.set_num_threads(1)
warnings.simplefilter("ignore")
PEERS = ["torch-pruning-magnitude", "torch-pruning-taylor"]
JOBS = {
    "distilgpt2": (["wanda", "sparsegpt", "refit"], ["0.5", "2:4"]),
    "distilbert": ([*PEERS, "refit_filter"], ["0.5", "0.75"]),
    "resnet18": ([*PEERS, "refit_filter"], ["0.3", "0.5"]),
    "smollm2": (["sparsegpt", "refit"], ["0.5"]),
    "vit": (["l1", "refit_filter"], ["0.5"]),
}


def ours(task, method, amount):
    """`masker+STEPS` also distils for that many steps."""
    masker, _, steps = method.partition("+")
    teacher = copy.deepcopy(task.model) if steps else None
    entry = task.layers | ({"pattern": amount} if ":" in amount else {"sparsity": float(amount)})
    pruner = nc.OneshotPruner(task.model, [entry], masker, dummy_input=task.dummy_input)
    model = pruner.compress(task.calibration)
    if isinstance(pruner.masker, nc.StructuredWeightMasker):
        model = nc.shrink(model, task.dummy_input).model
    return (
        nc.recover(model, task.calibration, teacher=teacher, steps=int(steps)) if steps else model
    )


def peer(task, method, amount):
    """Torch-Pruning on the same layers, with BatchNorm re-estimated. Its Taylor uses the labels."""
    model, share = task.model, float(amount)
    wrappers = nc.LevelPruner(model, [task.layers | {"sparsity": 0}]).get_modules_wrapper()
    chosen = {wrapper.module for wrapper in wrappers}
    others = [
        m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d) and m not in chosen
    ]
    hints = {"ignored_layers": others, "pruning_ratio": share}
    if attention := [m for m in model.modules() if hasattr(m, "q_lin")]:
        heads = {p: a.n_heads for a in attention for p in (a.q_lin, a.k_lin, a.v_lin)}
        hints |= {"num_heads": heads, "prune_num_heads": True, "prune_head_dims": False}
        hints |= {"head_pruning_ratio": share, "output_transform": lambda outputs: outputs.logits}
    importance = torch_pruning.importance.GroupMagnitudeImportance()
    if method.endswith("taylor"):
        importance = torch_pruning.importance.GroupTaylorImportance()
        for batch, labels in zip(task.calibration, task.labels, strict=True):
            logits = model(**batch).logits if attention else model(batch)
            nn.functional.cross_entropy(logits, labels).backward()
    torch_pruning.pruner.BasePruner(model, task.dummy_input, importance, **hints).step()
    return nc.recover(model, task.calibration)


def run(name, data, tuning, job):
    torch.manual_seed(0)
    task = TASKS[name](data, tuning)
    if job == "dense":
        return f"| {name} | dense | | {task.score(task.model):.1f} | | |"
    method, amount = job.split("@")
    tool, start = peer if method in PEERS else ours, time.process_time()
    model, _, memory = time_and_memory(lambda: tool(task, method, amount))
    cost = f"{time.process_time() - start:.0f} s | {memory / 1e9:.1f} GB"
    return f"| {name} | {method} | {amount} | {task.score(model):.1f} | {cost} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("jobs", nargs="*", metavar="METHOD@AMOUNT")
    parser.add_argument("--tune", action="store_true")
    args = parser.parse_args()
    methods, amounts = JOBS[args.task]
    print(describe_machine())
    print("| model | method | amount | score | CPU time | extra peak memory |")
    for job in args.jobs or ["dense", *(f"{m}@{amount}" for amount in amounts for m in methods)]:
        print(in_new_process(run, args.task, args.data, args.tune, job), flush=True)


if __name__ == "__main__":
    main()
