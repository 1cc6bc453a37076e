"""AutoRound's GGUF file of a model, for `gguf_files.py`. It needs `pip install auto-round`.

python benchmarks/auto_round_peer.py MODEL SCHEME WINDOWS OUT [--steps N]

Its settings are the defaults, with 200 steps for each block, but for the data. That is the token
ids in the file WINDOWS, in rows of 256: the default's 2048 would take a CPU eight times as long.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
for name in ("model", "scheme", "windows", "out"):
    parser.add_argument(name)
parser.add_argument("--steps", type=int, default=200)
args = parser.parse_args()

with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as folder:
    # Its export fails on tensors that old checkpoints have and the model hasn't, as in GPT-2's.
    for kind in (AutoModelForCausalLM, AutoTokenizer):
        kind.from_pretrained(args.model).save_pretrained(source)
    start, windows = time.perf_counter(), torch.load(args.windows)
    peer = AutoRound(
        source,
        scheme=f"GGUF:{args.scheme}",
        dataset=list(windows.split(8)),
        nsamples=len(windows),
        seqlen=windows.shape[1],
        iters=args.steps,
        device_map="cpu",
    )
    peer.quantize_and_save(folder, format=f"gguf:{args.scheme.lower()}")
    shutil.move(next(Path(folder).rglob("*.gguf")), args.out)
print(f"AutoRound took {time.perf_counter() - start:.0f} s")
