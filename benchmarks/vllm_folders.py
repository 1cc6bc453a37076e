"""Folders for vLLM beside llm-compressor's, both scored in stock transformers.

python benchmarks/vllm_folders.py DATA_FOLDER WORK_FOLDER [ROW ...] [--peer PYTHON] [--tune]

llm-compressor pins other versions of its libraries, so `--peer` names the Python that has it.
The last four columns have the perplexity, and the KL divergence from the dense model. At eight bits
the tools' perplexities differ by little more than chance, so the text is longer than elsewhere.
"""

import argparse
import math
import subprocess
from functools import partial
from pathlib import Path

import torch
import transformers
from measure import describe_machine, time_and_memory
from tasks import TASKS
from torch.nn import functional as F

import nni_compress as nc

SCHEMES = {"int4": {"bits": 4}, "int8": {"activations": "dynamic"}, "fp8": {"format": "fp8"}}
SCHEMES |= {"default": {}, "nearest": {"bits": 4, "algorithm": "nearest"}}
ROWS = ["smollm2:int4", "smollm2:int8", "smollm2:fp8", "smollm2:default", "granite:nearest"]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def run_peer(task, scheme, folder, python):
    windows, script = folder.with_suffix(".pt"), Path(__file__).with_name("llm_compressor_peer.py")
    torch.save(torch.cat(task.calibration), windows)
    if not folder.exists():
        command = [python, script, task.model.name_or_path, scheme, windows, folder]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return load(folder)


@torch.no_grad()
def scores(models, windows):
    """Return each model's perplexity, and its KL divergence from the first."""
    totals = torch.zeros(len(models), 2, dtype=torch.float64)
    for ids in windows.split(2):
        logs = [model(ids).logits[:, :-1].flatten(0, 1).log_softmax(1) for model in models]
        for total, own in zip(totals, logs, strict=True):
            total[0] += F.nll_loss(own, ids[:, 1:].flatten())
            total[1] += F.kl_div(own, logs[0], reduction="batchmean", log_target=True)
    means = totals / len(windows.split(2))
    return [f"{math.exp(loss):.3f}, {divergence:.4f}" for loss, divergence in means.tolist()]


def row(name, scheme, args):
    task = TASKS[name](args.data, args.tune, windows=args.windows)
    model, batches, folder = task.model, task.calibration, args.work / f"{name}-{scheme}"
    options = {"runtime": "vllm", "own_text": 0, **SCHEMES[scheme]}
    result, seconds, _ = time_and_memory(
        partial(nc.quantize, model, batches[0], batches, **options)
    )
    report, models = nc.export_pretrained(result.model, folder), [model, result.model]
    size = sum(file.stat().st_size for file in folder.iterdir())
    rounding = sum(each.activations is not None for each in result.report)
    cells = [name, scheme, f"{rounding} of {len(result.report)}", f"{size / report.params / 2:.3f}"]
    if "transformers" in report.runtimes and args.peer and scheme != "default":
        models += [load(folder), run_peer(task, scheme, args.work / f"peer-{scheme}", args.peer)]
    cells += [f"{seconds:.0f} s", *scores(models, task.score.windows)]
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("rows", nargs="*", default=ROWS)
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--windows", type=int, default=64, help="of 256 tokens, to score on")
    args = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    print(describe_machine())
    print(
        "| model | scheme | layers that round their input | of the bfloat16 bytes | took ", end=""
    )
    print("| dense | ours | ours in transformers | the peer |")
    for each in args.rows:
        row(*each.split(":"), args)
