"""The sparse kernel for floats, beside the fastest dense float product that runs here.

python benchmarks/sparse.py

That is the best of `F.linear`, oneDNN's with packed weights, and onnxruntime's. With
ATEN_CPU_CAPABILITY=avx2, our kernel leaves AVX-512 alone, but the dense products don't.
"""

import copy
import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
import transformers
from measure import describe_machine, interleaved, verdict
from quantizing import InOnnx
from torch import nn

import nni_compress as nc
from nni_compress.kernels.sparse.layers import SparseLayer

TARGETS = {(128, 0.8): 1.8, (128, 0.9): 3.5, (1, 0.9): 2}


def pruned(model, sparsity, **selectors):
    config_list = [{"op_types": ["Linear"], "sparsity": sparsity, **selectors}]
    return nc.finalize(nc.LevelPruner(copy.deepcopy(model), config_list).compress()).eval()


def in_onnx(model, x, folder):
    nc.export_onnx(model, x, folder / "dense.onnx", dynamic_axes=None)
    return InOnnx(folder / "dense.onnx", torch.get_num_threads())


def in_onednn(weight, tokens):
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, tokens)  # noqa: SLF001
    product = torch.ops.mkldnn._linear_pointwise  # noqa: SLF001
    return lambda x: product(x, packed, None, "none", [], "")


def compared(dense, others, x, calls):
    """Return the fastest dense product's name and time, and how much faster the others are."""
    seconds = interleaved({k: partial(f, x) for k, f in (dense | others).items()}, 21, calls)
    best = min(dense, key=seconds.get)
    return f"{best}, {1000 * seconds[best]:.2f} ms", [seconds[best] / seconds[k] for k in others]


def one_layer(outputs, inputs, tokens, sparsity, folder):
    layer, x = pruned(nn.Linear(inputs, outputs, False), sparsity), torch.randn(tokens, inputs)
    dense = {"F.linear": layer, "oneDNN": in_onednn(layer.weight, tokens)}
    dense["onnxruntime"], csr = in_onnx(layer, x, folder), layer.weight.to_sparse_csr()
    sparse = {"ours": SparseLayer(layer), "csr": lambda x: (csr @ x.T.contiguous()).T}
    for each in (dense | sparse).values():
        torch.testing.assert_close(each(x), layer(x), atol=1e-4, rtol=0)
    # Several calls in a row, so that each has its weights in the cache, which suits dense best.
    best, (ours, theirs) = compared(dense, sparse, x, 3 if tokens > 1 else 30)
    return f"{best} | {ours:.1f}x | {theirs:.1f}x | {verdict(ours >= TARGETS[tokens, sparsity])}"


def whole_model(sparsity, folder):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    x = torch.randint(999, (1, 128))
    ours = nc.compile_sparse(pruned(model, sparsity, op_partial_names=[".layer."]), x).model
    dense = {"torch": model, "onnxruntime": in_onnx(model, x, folder)}
    best, (gain,) = compared(dense, {"ours": ours}, x, 1)
    return f"{best} | {gain:.1f}x | | {verdict(gain >= 2)}"


@torch.no_grad()
def main(folder):
    for threads in (1, 2):
        torch.set_num_threads(threads)
        print(describe_machine(), torch.backends.cpu.get_cpu_capability())
        print("| weight | tokens | zeros | fastest dense | ours | torch CSR | target |")
        for tokens, sparsity in TARGETS:
            for shape in [(3072, 768), (768, 3072)]:
                cells = one_layer(*shape, tokens, sparsity, folder)
                print(f"| {shape[0]}x{shape[1]} | {tokens} | {sparsity:.0%} | {cells} |")
        print(f"| DistilBERT | 128 | 90% | {whole_model(0.9, folder)} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
