"""The default calls on pretrained models of many kinds, beside the plain method.

python benchmarks/real_models.py DATA_FOLDER [MODEL ...] [--quick] [--tune] [--jobs JOB ...]

`zoo.py` has the models. Each runs in a process of its own, on one thread, two at a time. The error
is measured on samples from the other side of the data set. The plain method is rounding to the
nearest without data, or for `prune`, the same cuts by `L1FilterPruner`. The exports are those of
the eight-bit model, and each is loaded and scored by the program that it is for.

`--quick` gives every model little data and eight bits, and a few of them all the jobs. `--tune`
takes only the models on which settings may be chosen, and scores on the calibration side.
The exit code is 1 if a limit is passed, or if a call fails other than by refusing.
"""

import argparse
import copy
import ctypes
import gc
import logging
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers
import zoo
from measure import describe_machine, time_and_memory
from peers_int8 import InExecuTorch, InOnnx
from torch.nn import functional as F

import nni_compress as nc

JOBS = ("int8", "int4", "prune", "save", "onnx", "executorch", "pretrained")
AMOUNTS = ("little", "usual")
THOROUGH_WHEN_QUICK = ("ms-marco-reranker", "pythia-70m", "mobilenetv3-small", "deit-tiny")
NO_ENCODERS = (
    "whisper-tiny",
    "t5-small",
    "flan-t5-small",
    "distilgpt2",
    "pythia-70m",
    "granite-moe",
)
MILD_BUDGET = {"macs": 0.9}
MOST_RATIO, MOST_ERROR_AT_8_BITS, MOST_WORD_ERRORS = 1.1, 0.1, 2
MOST_MEMORY = (2e9, 6)  # with little data: so many bytes, and so many times the model's


class Trial:
    """One model, with the samples on which all its results are scored."""

    def __init__(self, name, data, is_tuning):
        self.name, self.data, self.case = name, data, zoo.MODELS[name](data)
        self.dense, (count, size) = self.case.model, self.case.usual
        if is_tuning:
            self.scored = self.case.batches("fit", count + self.case.scored[0], size)[count:]
        else:
            self.scored = self.case.batches("score", *self.case.scored)
        self.expected = zoo.outputs_of(self.case, self.dense, self.scored)
        self.size = sum(each.nbytes for each in self.dense.parameters())
        self.plain, self.misses = {}, []

    def error(self, model):
        return zoo.error_of(zoo.outputs_of(self.case, model, self.scored), self.expected)

    def run(self, amount, jobs):
        batches = self.case.batches("fit", *getattr(self.case, amount))
        for bits in (bits for bits in (8, 4) if f"int{bits}" in jobs):
            small = self.attempt(amount, f"int{bits}", partial(self.quantize, batches, bits))
            for job in (job for job in jobs if job in JOBS[3:] and bits == 8 and small):
                if job == "executorch" and self.name in NO_ENCODERS:
                    continue
                with tempfile.TemporaryDirectory() as folder:
                    export = partial(getattr(self, job), small, batches[0], Path(folder))
                    self.attempt(amount, job, export)
        if "prune" in jobs:
            self.attempt(amount, "prune", partial(self.prune, batches))

    def attempt(self, amount, job, function):
        """Print a job's row. It returns its model, the plain method's error, and its costs."""
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or it would reuse memory that an earlier job freed
        self.note = None
        try:
            model, plain, (seconds, memory) = function()
            error, notes = self.error(model), [self.note] * bool(self.note)
        except Exception as failure:
            if not isinstance(failure, nc.ConfigError):
                self.misses.append(f"{self.name}, {amount}, {job}: it fails")
            self.print(amount, job, "", "", "", "", f"{type(failure).__name__}: {failure!s:.200}")
            return None
        passed = {
            "ratio": job in JOBS[:3] and not error <= MOST_RATIO * plain,
            "error": job == "int8" and not error < MOST_ERROR_AT_8_BITS,
            "memory": (job in JOBS[:2] and amount == "little")
            and memory > MOST_MEMORY[0] + MOST_MEMORY[1] * self.size,
        }
        if job in JOBS[:2] and isinstance(model, transformers.WhisperForConditionalGeneration):
            ours, dense = (word_errors(each, self.data) for each in (model, self.dense))
            notes.append(f"{ours:.1f} word errors in 100, dense {dense:.1f}")
            passed["word errors"] = job == "int8" and ours > dense + MOST_WORD_ERRORS
        missed = [limit for limit, is_passed in passed.items() if is_passed]
        self.misses += [f"{self.name}, {amount}, {job}: {limit}" for limit in missed]
        figures = f"{error:.4f}", f"{plain:.4f}" if plain else "", f"{seconds:.0f} s"
        notes += [f"MISSED: {limit}" for limit in missed]
        self.print(amount, job, *figures, f"{memory / 1e9:.1f} GB", "; ".join(notes))
        return model

    def print(self, *cells):
        print("| " + " | ".join([self.name, *cells]).replace("\n", " ") + " |", flush=True)

    def quantize(self, batches, bits):
        call = partial(nc.quantize, self.dense, batches[0], bits=bits)
        result, *costs = time_and_memory(partial(call, batches))
        if bits not in self.plain:
            self.plain[bits] = self.error(call().model)
        return result.model, self.plain[bits], costs

    def prune(self, batches):
        call = partial(nc.auto_compress, self.dense, batches[0], batches, **MILD_BUDGET)
        result, *costs = time_and_memory(call)
        masked = copy.deepcopy(self.dense)
        nc.L1FilterPruner(masked, result.config_list, dummy_input=batches[0]).compress()
        return result.model, self.error(masked), costs

    def save(self, small, example, folder):
        _, *costs = time_and_memory(partial(nc.save, small, folder / "model"))
        return nc.load(copy.deepcopy(self.dense), folder / "model"), None, costs

    def onnx(self, small, example, folder):
        _, *costs = time_and_memory(partial(nc.export_onnx, small, example, folder / "model.onnx"))
        return InOnnx(folder / "model.onnx"), None, costs

    def executorch(self, small, example, folder):
        """Its sizes are fixed, so each sample is run alone, and a text is padded to the longest."""
        is_text = isinstance(example, dict) and "input_ids" in example
        length = max(batch["input_ids"].shape[1] for batch in self.scored) if is_text else 0

        def inputs(batch, index):
            if not isinstance(batch, dict):
                return {"x": batch[index, None]}
            room = length - batch["input_ids"].shape[1] if is_text else 0
            return {name: F.pad(each[index, None], (0, room)) for name, each in batch.items()}

        def forward(model, given):
            return model(given["x"]) if "x" in given else model(**given)[self.case.output]

        file, first = folder / "model.pte", inputs(self.scored[0], 0)
        call = partial(nc.export_executorch, small, first, file, forward=forward)
        report, *costs = time_and_memory(call)
        self.note, method = f"XNNPACK has {report.delegated:.0%}", InExecuTorch(file)

        def model(x=None, **batch):
            count = len(x if x is not None else next(iter(batch.values())))
            y = torch.cat([method(**inputs(batch or x, index)) for index in range(count)])
            return y[:, : batch["input_ids"].shape[1]] if is_text and y.ndim == 3 else y

        return model, None, costs

    def pretrained(self, small, example, folder):
        call = partial(nc.export_pretrained, small, folder, dummy_input=example)
        _, *costs = time_and_memory(call)
        return type(small).from_pretrained(folder), None, costs


@torch.no_grad()
def word_errors(model, data, side="score", count=16):
    """The words that Whisper gets wrong, drops or adds, in a hundred that were said."""
    processor = transformers.AutoProcessor.from_pretrained(model.name_or_path)
    texts, clips = zoo.spoken(data, side, count)
    features = processor(clips, sampling_rate=zoo.RATE, return_tensors="pt")["input_features"]
    tokens = [model.generate(each, language="en", max_new_tokens=40) for each in features.split(4)]
    heard = [text for each in tokens for text in processor.batch_decode(each, True)]
    said, heard = ([re.findall(r"\w+", t.lower()) for t in each] for each in (texts, heard))
    return 100 * sum(map(edit_distance, said, heard)) / sum(map(len, said))


def edit_distance(first, second):
    row = list(range(len(second) + 1))
    for i, word in enumerate(first, 1):
        above, row = row, [i]
        for j, other in enumerate(second):
            row.append(min(above[j] + (word != other), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def run(name, args):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    trial = Trial(name, args.data, args.tune)
    is_brief = args.quick and name not in THOROUGH_WHEN_QUICK
    for amount in AMOUNTS[:1] if args.quick else args.amounts:
        trial.run(amount, JOBS[:1] if is_brief else args.jobs)
    return trial.misses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--amounts", nargs="+", choices=AMOUNTS, default=AMOUNTS)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_intermixed_args()
    known = zoo.TUNING if args.tune else zoo.MODELS
    if unknown := set(args.models) - known.keys():
        parser.error(f"{min(unknown)} is none of {', '.join(known)}")
    os.environ["TQDM_DISABLE"] = "1"
    torch.set_num_threads(1)
    print(describe_machine())
    print("| model | data | job | error | plain | took | extra peak memory | notes |", flush=True)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.workers, context, max_tasks_per_child=1) as pool:
        misses = [
            m for each in pool.map(partial(run, args=args), args.models or known) for m in each
        ]
    print("\n".join(["Missed:", *misses]) if misses else "All limits hold.")
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
