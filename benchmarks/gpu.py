"""Quantised layers and `refit` on a GPU, with random weights in the shapes of an 8B Llama.

python benchmarks/gpu.py [--rehearse]

A layer's speed is against bfloat16, and both are replayed from a CUDA graph. Several copies take
turns in it, since the GPU's cache would hold one. `--rehearse` runs the same steps on the CPU, at a
tiny size and without graphs, and its figures mean nothing.
"""

import argparse
import copy
import statistics
import warnings

import torch
import transformers
from measure import describe_machine, verdict
from torch import nn

import nni_compress as nc
from nni_compress.execution.graphs import record
from nni_compress.kernels.gpu.backends import VERDICTS
from nni_compress.profiling.timing import clock
from nni_compress.support.tables import format_table

FORMATS = {
    "int4": {"bits": 4, "group_size": 128},
    "int8": {"activations": "dynamic"},
    "int8, float inputs": {"activations": None},
    "fp8": {"format": "fp8"},
}
TOKENS, COPIES, ROUNDS = (1, 16, 64, 256, 4096), 6, 15


def block(shrunk=1):
    """One block, around which there is next to nothing."""
    sizes = {"hidden_size": 4096 // shrunk, "intermediate_size": 14336 // shrunk, "vocab_size": 64}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **sizes)).eval()


def refit(model, batches):
    options = {"bits": 4, "algorithm": "refit", "runtime": "vllm", "validation": batches[:1]}
    nc.quantize(model, batches[0][:, :8], batches, **options)


def seconds_to_refit(device, shrunk):
    with device:
        model = block(shrunk).bfloat16()
        batches = list(torch.randint(64, (32, 1, 2048 // shrunk)))
    refit(model, batches[:1])  # loads the GPU's libraries and kernels
    start = clock(device)
    refit(model, batches)
    return clock(device) - start


def apply(layer, x):
    return layer(x)


def seconds_of(call, layers, x):
    def run():
        return [call(layer, x) for layer in layers]

    run()
    replay, times = record(run, x.device) if x.is_cuda else run, []
    for _ in range(ROUNDS):
        start = clock(x.device)
        for _ in range(4):
            replay()
        times.append(clock(x.device) - start)
    return statistics.median(times)


@torch.no_grad()
def speeds(device, shrunk):
    """Return each format's speed at each number of tokens: eager, and compiled."""
    dense = nn.Sequential(nn.Linear(4096 // shrunk, 14336 // shrunk, bias=False))
    dense, found = dense.to(device, torch.bfloat16), {}
    inputs = {n: torch.randn(n, 4096 // shrunk).to(device, torch.bfloat16) for n in TOKENS}
    copies = [copy.deepcopy(dense) for _ in range(COPIES)]
    floats = {tokens: seconds_of(apply, copies, x) for tokens, x in inputs.items()}
    for name, options in FORMATS.items():
        small = nc.quantize(dense, inputs[16], **options).model
        copies = [copy.deepcopy(small) for _ in range(COPIES)]
        for tokens, x in inputs.items():
            torch.compiler.reset()
            backend = "inductor" if x.is_cuda else "eager"
            compiled = torch.compile(apply, backend=backend, dynamic=False, fullgraph=True)
            times = (seconds_of(call, copies, x) for call in (apply, compiled))
            found[name, tokens] = [floats[tokens] / seconds for seconds in times]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    is_rehearsal = parser.parse_args().rehearse
    device, shrunk = (torch.device("cpu"), 16) if is_rehearsal else (torch.device("cuda"), 1)
    warnings.simplefilter("ignore")  # random weights are badly damaged by any rounding
    print("no GPU" if is_rehearsal else torch.cuda.get_device_name(), describe_machine(), sep="; ")

    found = speeds(device, shrunk)
    rows = [[n, *("{:.2f}, {:.2f}".format(*found[n, t]) for t in TOKENS)] for n in FORMATS]
    print(format_table(["eager, compiled", *map(str, TOKENS)], rows, "<>>>>>"), flush=True)
    print("kernels that stepped aside:", [key for key, is_used in VERDICTS.items() if not is_used])

    best = {case: max(both) for case, both in found.items()}
    worst, seconds = min(best, key=best.get), seconds_to_refit(device, shrunk)
    bounds = [
        ("four bits, one token", best["int4", 1], 1.8),
        ("eight bits, 4,096 tokens", best["int8", 4096], 1.2),
        (f"the slowest: {worst[0]}, {worst[1]} tokens", best[worst], 0.7),
    ]
    rows = [[name, f"{x:.2f}x", f"{least}x", verdict(x >= least)] for name, x, least in bounds]
    rows.append(
        ["refit of a block, 65,536 tokens", f"{seconds:.1f} s", "20 s", verdict(seconds <= 20)]
    )
    print(format_table(["against bfloat16", "measured", "bound", ""], rows, "<>><"))


if __name__ == "__main__":
    main()
