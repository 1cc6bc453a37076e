"""`quantize` with its defaults, beside the int8 of onnxruntime and of `torch.ao`.

python benchmarks/quantizing.py DATA_FOLDER [TASK ...] [--tune] [--no-scores]

Latency is for one image, or for one text of 128 tokens, on one thread and on two. onnxruntime's
int8 is static for a convolutional network, and dynamic otherwise, as its manual advises.
"""

import argparse
import copy
import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
from measure import describe_machine, interleaved, time_and_memory
from peers_int8 import InOnnx, onnxruntime_int8
from tasks import TASKS, Accuracy
from torch.ao.quantization import get_default_qconfig_mapping, quantize_dynamic, quantize_fx

import nni_compress as nc


def call(model, batch):
    return model(**batch) if isinstance(batch, dict) else model(batch)


def one_sample(batch):
    if isinstance(batch, dict):
        ids = batch["input_ids"][batch["attention_mask"].bool()][None, :128]
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return batch[:1] if batch.is_floating_point() else batch[:1, :128]


@torch.no_grad()
def torch_ao_int8(task, is_static):
    if not is_static:
        return quantize_dynamic(task.model, {torch.nn.Linear})
    settings = get_default_qconfig_mapping("x86")
    model = quantize_fx.prepare_fx(copy.deepcopy(task.model), settings, (task.dummy_input,))
    for batch in task.calibration:
        model(batch)
    return quantize_fx.convert_fx(model)


@torch.no_grad()
def run(name, task, folder, scores):
    x, is_static, costs = one_sample(task.calibration[-1]), name == "resnet18", {}

    def timed(label, function):
        result, seconds, memory = time_and_memory(function)
        costs[label] = f"{seconds:.0f} s, {memory / 1e9:.1f} GB"
        return result

    ours = timed("ours", lambda: nc.quantize(task.model, x, task.calibration)).model
    models, files = {"dense": task.model, "ours": ours}, {}
    if is_static:
        nearest = partial(nc.quantize, task.model, x, task.calibration, algorithm="nearest")
        models["ours, nearest"] = timed("ours, nearest", nearest).model
    if name != "distilgpt2":  # the peers don't take its Conv1D
        models["torch.ao"] = timed("torch.ao", lambda: torch_ao_int8(task, is_static))
        files = {"onnxruntime": folder / "peer.onnx"}
        example = task.calibration[-1] if isinstance(x, dict) else task.dummy_input
        if name in ("resnet18", "distilbert"):
            nc.export_onnx(ours, example, files.setdefault("ours in ONNX", folder / "ours.onnx"))
        nc.export_onnx(task.model, example, dense := folder / "dense.onnx")
        images = task.calibration if is_static else None
        timed("onnxruntime", lambda: onnxruntime_int8(dense, files["onnxruntime"], images))
    for label in ("dense", "ours"):
        nc.save(models[label], folder / label)
    sizes = {"dense": folder / "dense", "ours": folder / "ours", **files}

    times, rounds = [], 5 if name == "vit600" else 30
    for threads in (2, 1):
        torch.set_num_threads(threads)
        models |= {label: InOnnx(path, threads) for label, path in files.items()}
        times.append(interleaved({k: partial(call, m, x) for k, m in models.items()}, rounds))
    for label, model in models.items():
        speeds = [f"{1e3 * t[label]:.1f} ms, {t['dense'] / t[label]:.2f}x" for t in times[::-1]]
        size = sizes["dense"].stat().st_size / sizes[label].stat().st_size if label in sizes else 0
        score = f"{task.score(model):.4g}" if scores else ""
        if scores and isinstance(task.score, Accuracy):
            score += f", {task.score.agreement():.1f}% agree"
        cells = [name, label, score, f"{size:.2f}x" * bool(size), *speeds, costs.get(label, "")]
        print("| " + " | ".join(cells) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--no-scores", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    print(describe_machine())
    print("| model | by | score | smaller | one thread | two threads | took |")
    for name in args.tasks or ["resnet18", "distilbert", "minilm", "distilgpt2", "vit600"]:
        with tempfile.TemporaryDirectory() as folder:
            run(name, TASKS[name](args.data, args.tune), Path(folder), not args.no_scores)


if __name__ == "__main__":
    main()
