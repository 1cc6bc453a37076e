"""The sparse kernel beside dense `F.linear`, torch's CSR product and, if installed, numba.

python benchmarks/sparse.py

With ATEN_CPU_CAPABILITY=avx2, our kernel leaves AVX-512 alone, as torch's own do.
"""

import warnings

import torch
import transformers
from measure import describe_machine, interleaved, verdict
from torch import nn

import nni_compress as nc
from nni_compress.kernels.sparse import packing
from nni_compress.kernels.sparse.layers import SparseLayer

try:
    import numba
    import numpy as np
except ImportError:
    numba = None

TARGETS = {(128, 0.8): 1.8, (128, 0.9): 3.5, (1, 0.9): 2}


def with_numba(weight):
    """The alternative to C that was weighed: the same layout and tiles of 64 tokens."""
    values, columns, runs, starts = (part.numpy() for part in packing.pack(weight))
    bands, across = packing.grid(*weight.shape)

    @numba.njit(fastmath=True, parallel=True)
    def multiply(tiles, values, columns, runs, starts):
        sums = np.zeros((len(tiles), bands * 256, 64), np.float32)
        for pair in numba.prange(len(tiles) * bands):
            tile, band = pair // bands, pair % bands
            for block in range(band * across, (band + 1) * across):
                start, inputs = starts[block], tiles[tile, block % across * 96 :]
                for run in range(256):
                    total = sums[tile, band * 256 + runs[block, run, 0]]
                    for step in range(runs[block, run, 1]):
                        index = np.uint64(start + 16 * step + run % 16)
                        value, row = values[index], inputs[columns[index]]
                        for token in range(64):
                            total[token] += value * row[token]
                    start += 16 * runs[block, run - 15, 1] if run % 16 == 15 else 0
        return sums

    def linear(x):
        tiles = x.view(-1, 64, x.shape[1]).mT.contiguous().numpy()
        return torch.from_numpy(multiply(tiles, values, columns, runs, starts)).mT.flatten(0, 1)

    return linear


def pruned(model, sparsity, **selectors):
    config_list = [{"op_types": ["Linear"], "sparsity": sparsity, **selectors}]
    return nc.finalize(nc.LevelPruner(model, config_list).compress()).eval()


def one_layer(outputs, inputs, tokens, sparsity):
    dense, x = pruned(nn.Linear(inputs, outputs, False), sparsity), torch.randn(tokens, inputs)
    ours, csr = SparseLayer(dense), dense.weight.to_sparse_csr()
    calls = {
        "dense": lambda: nn.functional.linear(x, dense.weight),
        "ours": lambda: ours(x),
        "csr": lambda: (csr @ x.T.contiguous()).T,
    }
    if numba and tokens > 1:
        numba.set_num_threads(torch.get_num_threads())
        other = with_numba(dense.weight)
        calls["numba"] = lambda: other(x)
    for call in calls.values():
        torch.testing.assert_close(call(), calls["dense"](), atol=1e-4, rtol=0)
    # Several calls in a row, so that each has its weights in the cache, which suits dense best.
    seconds = interleaved(calls, rounds=31, calls=3 if tokens > 1 else 50)
    gains = {name: seconds["dense"] / each for name, each in seconds.items()}
    is_met = gains["ours"] >= max(TARGETS[tokens, sparsity], gains["csr"])
    cells = [f"{gains[name]:.1f}x" if name in gains else "" for name in ("ours", "csr", "numba")]
    return f"{1000 * seconds['dense']:.2f} ms | {' | '.join(cells)} | {verdict(is_met)}"


def whole_model(sparsity):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    model, x = pruned(model, sparsity, op_partial_names=[".layer."]), torch.randint(999, (1, 128))
    result = nc.compile_sparse(model, x)
    seconds = interleaved({m: lambda m=m: m(x) for m in (model, result.model)}, rounds=31)
    gain, count = seconds[model] / seconds[result.model], sum(r.is_sparse for r in result.report)
    is_met = gain >= (2 if sparsity >= 0.9 else 0.95)
    return f"{1000 * seconds[model]:.0f} ms | {gain:.1f}x, {count} layers | | | {verdict(is_met)}"


@torch.no_grad()
def main():
    for threads in (1, 2):
        torch.set_num_threads(threads)
        print(describe_machine(), torch.backends.cpu.get_cpu_capability())
        print("| weight | tokens | zeros | dense | ours | torch CSR | numba | target |")
        for tokens, sparsity in TARGETS:
            for shape in [(3072, 768), (768, 3072)]:
                cells = one_layer(*shape, tokens, sparsity)
                print(f"| {shape[0]}x{shape[1]} | {tokens} | {sparsity:.0%} | {cells} |")
        for sparsity in (0.9, 0.5):
            print(f"| DistilBERT | 128 | {sparsity:.0%} | {whole_model(sparsity)} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    main()
