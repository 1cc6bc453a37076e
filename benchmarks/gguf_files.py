"""Our GGUF files beside llama.cpp's own and AutoRound's, judged by llama.cpp's programs.

python benchmarks/gguf_files.py DATA_FOLDER WORK_FOLDER [ROW ...] [--tune] [--speed]

The programs must be on the PATH. Files and results that are in WORK_FOLDER already are used again.
`--tune` takes other texts of the same three kinds, for choosing settings.
"""

import argparse
import inspect
import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from measure import describe_machine, in_new_process, time_and_memory

import nni_compress as nc
from nni_compress.calibration.own_text import BATCH, write_windows

MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "distilgpt2": "distilbert/distilgpt2",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
# A row's name has its model, and the peer's file whose size it takes.
ROWS = ["smollm2:Q4_0", "gpt2:Q4_K_M", "gpt2:Q3_K_M", "gpt2:Q2_K", "granite:Q3_K_M"]
ROWS += ["smollm2:AutoRound-Q4_0", "smollm2:AutoRound-Q3_K_S"]
# Their width is a multiple of 256, so that these files really have two and three bits.
ROWS += ["distilgpt2:AutoRound-Q3_K_S", "distilgpt2:AutoRound-Q2_K_S"]
MIXES = "IQ2_M Q2_K_S Q2_K IQ3_XXS IQ3_XS IQ3_S IQ3_M Q3_K_S Q3_K_M Q3_K_L IQ4_XS IQ4_NL Q4_0 Q4_1"
MIXES += " Q4_K_S Q4_K_M Q5_0 Q5_K_S"
CHUNKS, SCREENED = 16, 2  # windows of 256 tokens, for the figures and to find the best peer


def run(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(done.stderr[-1000:])
    return done.stdout + done.stderr


def texts(data, is_tuning):
    """Each is about as long as is read, and takes its pieces from all over its source."""
    wiki = (data / "wikitext2" / ("valid.txt" if is_tuning else "test.txt")).read_text()
    modules = (
        (np.ma.core, np.polynomial.chebyshev) if is_tuning else (argparse, inspect, subprocess)
    )
    table = (data / "sst2" / ("train.tsv" if is_tuning else "dev.tsv")).read_text()
    sources = {
        "wikitext": wiki,
        "code": "".join(map(inspect.getsource, modules)),
        "reviews": "\n".join(line.split("\t")[0] for line in table.splitlines()[1:]),
    }
    return {
        name: "".join(text[at : at + 1400] for at in range(0, len(text), len(text) // CHUNKS))
        for name, text in sources.items()
    }


def load(model):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(MODELS[model], dtype=torch.float32)
    return loaded, transformers.AutoTokenizer.from_pretrained(MODELS[model])


def write_text_and_floats(model, folder):
    dense, tokenizer = load(model)
    windows, seconds, _ = time_and_memory(partial(write_windows, dense, tokenizer))
    torch.save(windows, folder / "windows.pt")
    (folder / "windows.txt").write_text("".join(tokenizer.batch_decode(windows)))
    nc.export_gguf(dense.half(), folder / "float.gguf", tokenizer=tokenizer)
    return seconds


def write_more_text(model, file):
    torch.save(write_windows(*load(model), 96), file)


def compress(model, folder, size, file):
    """This is the default call, but for being given the text that it would write."""
    (dense, tokenizer), windows = load(model), torch.load(folder / "windows.pt")

    def call():
        options = {"bytes": f"{size}B", "runtime": "llama.cpp", "own_text": 0}
        result = nc.auto_compress(dense, windows[:1, :16], windows.split(BATCH), **options)
        nc.export_gguf(result.model, file, tokenizer=tokenizer)

    return time_and_memory(call)[1:]


class Bench:
    """One model's files."""

    def __init__(self, model, args):
        self.model, self.folder = model, args.work / model
        self.folder.mkdir(parents=True, exist_ok=True)
        self.prefix = "tune-" * args.tune
        self.texts = {self.prefix + k: text for k, text in texts(args.data, args.tune).items()}
        for name, text in self.texts.items():
            (self.folder / f"{name}.txt").write_text(text)
        self.writing = self.once(
            "writing", in_new_process, write_text_and_floats, model, self.folder
        )
        self.floats, self.matrix = self.folder / "float.gguf", self.folder / "imatrix.gguf"

    def once(self, key, function, *args):
        if not (file := self.folder / f"{key}.json").exists():
            file.write_text(json.dumps(function(*args)))
        return json.loads(file.read_text())

    def divergence(self, file, text, chunks):
        base = self.folder / f"{text}-{chunks}.logits"
        options = "-c", 256, "-b", 256, "-t", 1, "--chunks", chunks, "--kl-divergence-base", base

        def measure():
            source = "-f", self.folder / f"{text}.txt"
            self.once(base.name, run, "llama-perplexity", "-m", self.floats, *source, *options)
            printed = run("llama-perplexity", "-m", file, "--kl-divergence", *options)
            return float(re.search(r"Mean +KLD: +(\S+)", printed)[1])

        return self.once(f"{file.name}-{text}-{chunks}", measure)

    def _quantize(self, mix, table, *output):
        text = "-f", self.folder / "windows.txt", "--parse-special", "-c", 256, "-t", 1
        self.once("imatrix", run, "llama-imatrix", "-m", self.floats, *text, "-o", self.matrix)
        options = ["--imatrix", self.matrix, *["--token-embedding-type", table] * bool(table)]
        dry = [] if output else ["--dry-run"]
        return run("llama-quantize", *dry, *options, self.floats, *output, mix, 1)

    def peer_file(self, mix, table=None):
        file = self.folder / f"{mix}{f'+{table}' if table else ''}.gguf"
        self.once(file.name, self._quantize, mix, table, file)
        return file

    def peer_files(self, most):
        """The three largest mixes of at most so many bytes, and one with a narrower embedding."""
        width = transformers.AutoConfig.from_pretrained(MODELS[self.model]).hidden_size
        files = []
        for table, count in [(None, 3), ("q5_0" if width % 256 else "q5_k", 1)]:
            sizes = {mix: self.size_of(mix, table) for mix in MIXES.split()}
            fitting = sorted((mix for mix in sizes if sizes[mix] <= most), key=sizes.get)
            files += [self.peer_file(mix, table) for mix in fitting[-count:]]
        return files

    def size_of(self, mix, table):
        printed = self.once(f"size-{mix}-{table}", self._quantize, mix, table)
        before, after = map(float, re.findall(r"(?:model|quant) size += +(\S+)", printed))
        return self.floats.stat().st_size + (after - before) * 2**20

    def auto_round_file(self, scheme):
        """It gets more text than we do, to be nearer to its default of 128 long windows."""
        file, windows = self.folder / f"AutoRound-{scheme}.gguf", self.folder / "more.pt"
        script = Path(__file__).parent / "auto_round_peer.py"
        self.once(windows.name, in_new_process, write_more_text, self.model, windows)
        if not file.exists():
            run(sys.executable, script, MODELS[self.model], scheme, windows, file)
        return file

    def row(self, like):
        is_auto_round, scheme = like.startswith("AutoRound-"), like.removeprefix("AutoRound-")
        sized = self.auto_round_file(scheme) if is_auto_round else self.peer_file(scheme)
        size = sized.stat().st_size // 10_000 * 10_000
        ours = self.folder / f"ours-{size}.gguf"
        cost = self.once(ours.name, in_new_process, compress, self.model, self.folder, size, ours)
        peers = [sized] if is_auto_round else self.peer_files(1.01 * ours.stat().st_size)
        cells = []
        for text in self.texts:
            best = min(peers, key=lambda file: self.divergence(file, text, SCREENED))
            own = self.divergence(ours, text, CHUNKS)
            other, name = min((self.divergence(f, text, CHUNKS), f.stem) for f in {best, sized})
            cells.append(f"{own:.4f} / {other:.4f} = {own / other:.2f} ({name})")
        took = f"{self.writing + cost[0]:.0f} s, {cost[1] / 1e9:.1f} GB"
        cells = [self.model, like, f"{ours.stat().st_size / 1e6:.1f}", *cells, took]
        print(f"| {' | '.join(cells)} |", flush=True)

    def speed(self):
        """Tokens in a second, with all weights in the same formats on both sides."""
        dense, tokenizer = load(self.model)
        ours, ids = self.folder / "ours-q4_0.gguf", torch.zeros(1, 4, dtype=torch.long)
        small = nc.quantize(dense, ids, runtime="llama.cpp", format="q4_0", algorithm="nearest")
        nc.export_gguf(small.model, ours, tokenizer=tokenizer)
        for file in [ours, self.peer_file("Q4_0")] * 2:
            printed = run("llama-bench", "-m", file, "-t", 1, "-p", 128, "-n", 64, "-o", "jsonl")
            print(file.name, *re.findall(r'"avg_ts": (\d+\.\d)', printed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("rows", nargs="*", default=ROWS)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--speed", action="store_true", help="run llama-bench instead")
    args = parser.parse_args()
    print(describe_machine())
    print("| model | size of | MB | wikitext | code | reviews | took |", flush=True)
    for model, like in (row.split(":") for row in args.rows):
        bench = Bench(model, args)
        bench.speed() if args.speed else bench.row(like)
