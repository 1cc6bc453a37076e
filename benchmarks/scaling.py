"""How the time of `shrink`, `refit_filter` and the search grows with depth and with the batches.

python benchmarks/scaling.py [WORD IN THE JOBS' NAMES]
"""

import sys
import threading
import time
import warnings

import torch
import transformers
from measure import describe_machine
from torch import nn

import nni_compress as nc

torch.set_num_threads(1)
warnings.simplefilter("ignore")
CONFIG = [{"op_types": ["default"], "sparsity": 0.5}]
TARGET = 12  # at ten times the size


class Block(nn.Module):
    """A residual block. A rigid one writes its width out, so that it can't be shrunk."""

    def __init__(self, is_rigid):
        super().__init__()
        self.is_rigid = is_rigid
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 128), nn.Linear(128, 32)

    def forward(self, x):
        hidden = self.up(self.norm(x)).relu()
        return x + self.down(hidden.view(-1, 128) if self.is_rigid else hidden)


def stack(depth, is_rigid=False):
    return nn.Sequential(*(Block(is_rigid) for _ in range(depth))).eval()


def shrinking(depth, is_rigid):
    model, x = stack(depth, is_rigid), torch.randn(4, 32)
    nc.L1FilterPruner(model, CONFIG, dummy_input=x).compress()
    start = time.process_time()
    nc.shrink(model, x)
    return time.process_time() - start, threading.active_count()


def refitting(depth, count):
    model, batches, threads = stack(depth), list(torch.randn(count, 16, 32)), set()

    def forward(model, batch):
        threads.add(threading.active_count())
        return model(batch)

    start = time.process_time()
    pruner = nc.OneshotPruner(model, CONFIG, "refit_filter", dummy_input=batches[0])
    pruner.compress(batches, forward=forward)
    return time.process_time() - start, max(threads)


def searching(depth, **goal):
    """A Llama that is wide enough for its arithmetic to outweigh Python."""
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=depth, **sizes)
    torch.manual_seed(0)
    model, batches = (
        transformers.LlamaForCausalLM(config).eval(),
        list(torch.randint(256, (4, 4, 128))),
    )
    start = time.process_time()
    nc.auto_compress(model, batches[0][:1, :16], batches, **goal)
    return time.process_time() - start, threading.active_count()


JOBS = {
    "search for params, 8 and 80 blocks": lambda scale: searching(
        8 * scale, params=0.8, methods=["width", "depth"]
    ),
    "search for bytes, 8 and 80 blocks": lambda scale: searching(
        8 * scale, bytes=0.17, methods="all"
    ),
    "shrink, 20 and 200 blocks": lambda scale: shrinking(20 * scale, is_rigid=False),
    "shrink, 20 and 200 rigid blocks": lambda scale: shrinking(20 * scale, is_rigid=True),
    "refit_filter, 20 and 200 blocks": lambda scale: refitting(20 * scale, 16),
    "refit_filter, 25 and 250 batches": lambda scale: refitting(6, 25 * scale),
    "refit_filter, 200 and 2,000 batches": lambda scale: refitting(6, 200 * scale),
}

if __name__ == "__main__":
    print(describe_machine())
    print(f"| job | CPU time | at ten times the size | growth (target {TARGET}x) | threads |")
    for name, job in (each for each in JOBS.items() if "".join(sys.argv[1:]) in each[0]):
        repeats = range(1 if name.startswith("search") else 3)
        (small, _), (large, threads) = (min(job(scale) for _ in repeats) for scale in (1, 10))
        print(f"| {name} | {small:.2f} s | {large:.2f} s | {large / small:.1f}x | {threads} |")
