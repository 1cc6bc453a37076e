"""Int8 layers that skip 1x4 blocks of zeros, beside our dense int8 and onnxruntime's.

python benchmarks/sparse_int8.py [MODEL_FILE] [--instructions avx2]

Each is timed from float input to float output. `--instructions` holds our kernels to an older set,
but not onnxruntime's. The peak is that of a loop of nothing but the kernel's multiply-adds, and
only those with non-zero blocks count towards it. It needs a C compiler.

MODEL_FILE is the `model.safetensors` from `configs/distilbert_sparse_int8.yaml`, which is then
timed as a whole on one text of 128 tokens.
"""

import argparse
import copy
import ctypes
import logging
import subprocess
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
import transformers
from measure import describe_machine, interleaved, verdict
from peers_int8 import InOnnx, onnxruntime_int8
from quantizing import call
from torch import nn

import nni_compress as nc
from nni_compress.kernels.integer import operators as dense_kernel
from nni_compress.kernels.native import INSTRUCTION_SETS, usable_sets
from nni_compress.kernels.sparse import operators as sparse_kernel
from nni_compress.sparse.compile import sparse_form

TARGETS = {(128, 0.8): 1.8, (128, 0.9): 2.6, (1, 0.9): 2}
STEPS, CHAINS = 20_000, 12


def peak_loop(folder):
    """Return a function that only multiplies and adds, and how many products of bytes it makes."""
    name = INSTRUCTION_SETS[sparse_kernel.INSTRUCTIONS]
    register, width = ("zmm", 64) if "512" in name else ("ymm", 32)
    step = "vpmaddubsw R14, R15, R13; vpmaddwd R15, R13, R13; vpaddd R13, R{0}, R{0}"
    if "vnni" in name:
        step = "%{{vex%}} " * (width == 32) + "vpdpbusd R14, R15, R{0}"
    body = "; ".join(map(step.format, range(CHAINS))).replace("R", f"%%{register}")
    source = f'void run() {{ for (int i = 0; i < {STEPS}; i++) __asm__ volatile("{body}" :); }}'
    command = ["cc", "-O2", "-shared", "-xc", "-", "-o", library := folder / "peak.so"]
    subprocess.run(command, input=source, text=True, check=True)
    return ctypes.CDLL(library).run, STEPS * CHAINS * width


def one_layer(outputs, inputs, tokens, sparsity, folder):
    layer, x = nn.Sequential(nn.Linear(inputs, outputs)).eval(), torch.randn(1, tokens, inputs)
    nc.export_onnx(layer, x, folder / "float.onnx")
    onnxruntime_int8(folder / "float.onnx", folder / "peer.onnx")
    entry = {"op_types": ["Linear"], "sparsity": sparsity, "block_shape": [1, 4]}
    nc.finalize(nc.LevelPruner(layer, [entry]).compress())
    (dense,) = nc.quantize(layer, x, activations="dynamic").model
    layers = {"dense": dense, "ours": sparse_form(dense)}
    layers["peer"] = InOnnx(folder / "peer.onnx", torch.get_num_threads())
    assert layers["ours"](x).equal(dense(x))

    loop, products = peak_loop(folder)
    calls = {name: partial(each, x) for name, each in layers.items()} | {"peak": loop}
    # Several calls in a row, so that each has its weights in the cache, which suits dense best.
    seconds = interleaved(calls, rounds=31, calls=5 if tokens > 1 else 50)
    peak = torch.get_num_threads() * products / seconds["peak"]
    share = tokens * outputs * inputs * (1 - sparsity) / seconds["ours"] / peak
    gain = seconds["dense"] / seconds["ours"]
    times = " | ".join(f"{1e6 * seconds[name]:.0f}" for name in ("peer", "dense", "ours"))
    return f"{times} | {gain:.2f}x | {share:.0%} | {verdict(gain >= TARGETS[tokens, sparsity])}"


def whole_model(file, folder):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    dense = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    ids = torch.randint(999, 9999, (1, 128))
    x = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    nc.export_onnx(dense, x, folder / "float.onnx")
    onnxruntime_int8(folder / "float.onnx", folder / "peer.onnx")
    models = {
        "float": dense,
        "peer": InOnnx(folder / "peer.onnx", torch.get_num_threads()),
        # Without calibration, the default may leave a layer's inputs in float, which is slower.
        "dense": nc.quantize(dense, x, activations="dynamic").model,
        "sparse": nc.load(copy.deepcopy(dense), file).eval(),
    }
    seconds = interleaved({key: partial(call, m, x) for key, m in models.items()}, rounds=31)
    times = ", ".join(f"{key} {1000 * value:.1f} ms" for key, value in seconds.items())
    gain = seconds["peer"] / seconds["sparse"]
    return f"DistilBERT: {times}; {gain:.2f}x the peer's speed, {verdict(gain > 1)}"


@torch.no_grad()
def main(folder):
    sets = [INSTRUCTION_SETS[index] for index in usable_sets(dense_kernel.KERNEL)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?")
    parser.add_argument("--instructions", choices=sets, default=sets[-1])
    args = parser.parse_args()
    for kernel in (dense_kernel, sparse_kernel):
        kernel.INSTRUCTIONS = INSTRUCTION_SETS.index(args.instructions)
    for threads in (1, 2):
        torch.set_num_threads(threads)
        print(describe_machine(), args.instructions)
        print("| weight | tokens | zeros | peer, µs | dense | sparse | gain | of the peak | |")
        for tokens, sparsity in TARGETS:
            for shape in [(3072, 768), (768, 3072)]:
                cells = one_layer(*shape, tokens, sparsity, folder)
                print(f"| {shape[0]}x{shape[1]} | {tokens} | {sparsity:.0%} | {cells} |")
        if args.file:
            print(whole_model(args.file, folder))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
