"""Masking, calibration and quantising on a GPU, beside the same machine's CPU.

    python benchmarks/gpu_pruning.py [WORD ...]

runs the jobs whose names have one of the words. The models have their real sizes and random
weights, so nothing is downloaded. The CPU uses all of torch's threads.
"""

import copy
import sys
import warnings
from functools import partial

import masking
import torch
import torchvision
import transformers
from measure import describe_machine
from torch import nn

import nni_compress as nc
from nni_compress.profiling.timing import clock, latencies_ms
from nni_compress.support.tables import format_table

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def linears():
    return nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(12)]), []


def resnet18():
    return torchvision.models.resnet18(), list(torch.randn(8, 32, 3, 224, 224))


def distilgpt2():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    return model, list(torch.randint(50257, (8, 4, 256)))


def masks(model, _, tool, job):
    masking.TOOLS[tool](model, job)


def pruned(model, batches, masker, names):
    config_list = [{"op_names": names, "sparsity": 0.5}]
    nc.OneshotPruner(model, config_list, masker, dummy_input=batches[0][:1]).compress(batches)


def quantized(model, batches, **options):
    return nc.quantize(model, batches[0][:1], batches, **options).model


def searched(model, batches):
    nc.auto_compress(model, batches[0][:1], batches, macs=0.72)


MATRICES = ["*.c_attn", "*.c_proj", "*.c_fc"]
JOBS = {
    f"masks, {job}, {tool}": (linears, partial(masks, tool=tool, job=job))
    for job, (peers, _) in masking.JOBS.items()
    for tool in (masking.OURS, peers[0])
} | {
    "distilgpt2, sparsegpt": (distilgpt2, partial(pruned, masker="sparsegpt", names=MATRICES)),
    "distilgpt2, refit": (distilgpt2, partial(pruned, masker="refit", names=MATRICES)),
    "ResNet-18, refit_filter": (
        resnet18,
        partial(pruned, masker="refit_filter", names=["*.conv1"]),
    ),
    "ResNet-18, auto_compress": (resnet18, searched),
    "ResNet-18, quantize": (resnet18, quantized),
    "distilgpt2, quantize": (distilgpt2, quantized),
    "distilgpt2, quantize to 4 bits": (distilgpt2, partial(quantized, bits=4)),
}


def timed(job, model, batches, device):
    model = copy.deepcopy(model).to(device)
    start = clock(device)
    result = job(model, batches)
    return clock(device) - start, result


def row(build, job):
    torch.manual_seed(0)
    model, batches = build()
    timed(job, model.eval(), batches[:2], GPU)  # loads the GPU's libraries and kernels
    torch.cuda.reset_peak_memory_stats()
    on_gpu, small = timed(job, model, batches, GPU)
    peak = torch.cuda.max_memory_allocated()
    on_cpu, _ = timed(job, model, batches, CPU)
    cells = [
        f"{on_cpu:.3g} s",
        f"{on_gpu:.3g} s",
        f"{on_cpu / on_gpu:.1f}x",
        f"{peak / 1e9:.1f} GB",
    ]
    if small is None:
        return [*cells, ""]
    before, after = latencies_ms([model.to(GPU), small], batches[0])
    return [*cells, f"{after / before:.2f}x"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # random weights are badly damaged by any cut
    print(f"{torch.cuda.get_device_name()}; {describe_machine()}")
    rows = []
    for name, (build, job) in JOBS.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            rows.append([name, *row(build, job)])
            print(*rows[-1], sep="  ", file=sys.stderr)
    header = ["", "CPU", "GPU", "faster", "GPU memory", "the result's latency there, over float"]
    print(format_table(header, rows, "<>>>>>"))
