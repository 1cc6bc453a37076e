"""A language model at four bits, and with less width, depth or vocabulary.

python benchmarks/language_models.py DATA_FOLDER rounding [--model NAME] [--tune] [ALGORITHM ...]
python benchmarks/language_models.py DATA_FOLDER generation [--model NAME]
python benchmarks/language_models.py DATA_FOLDER structure [--model NAME] [METHOD+METHOD ...]
python benchmarks/language_models.py DATA_FOLDER vocabulary [--model NAME]
"""

import argparse
import copy
import math
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
import transformers
from measure import describe_machine, interleaved, time_and_memory
from stock import without_package
from tasks import language_model

import nni_compress as nc


def stock_perplexity(folder, windows):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        losses = [model(batch, labels=batch).loss for batch in torch.tensor(windows).split(2)]
    return float(torch.stack(losses).mean().exp())


def saved_megabytes(model):
    with tempfile.TemporaryDirectory() as folder:
        nc.save(model, file := Path(folder, "file"))
        return file.stat().st_size / 1e6


def rounding(task, args):
    """Groups of 64 and float activations are the defaults at four bits."""
    print(f"dense: {task.score(task.model):.2f}\n| algorithm | perplexity | KL, held out | took |")
    x = task.calibration[0][:1, :32]
    for name in args.choices or ("nearest", "gptq", "refit"):
        call = partial(nc.quantize, task.model, x, task.calibration, bits=4, algorithm=name)
        result, seconds, memory = time_and_memory(call)
        score, kl = task.score(result.model), result.report.fidelity.details["kl_divergence"]
        print(f"| {name} | {score:.2f} | {kl:.4f} | {seconds:.0f} s, {memory / 1e9:.1f} GB |")
    with tempfile.TemporaryDirectory() as folder:
        nc.export_pretrained(result.model, folder)
        size = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors")) / 1e6
        stock = without_package(stock_perplexity, folder, task.score.windows.tolist())
    print(f"from save: {saved_megabytes(result.model):.1f} MB; in the folder: {size:.1f} MB")
    print(f"the folder's perplexity in stock transformers: {stock:.2f}")


@torch.no_grad()
def generation(task, args):
    """Greedy `generate`, after a prompt of 8 tokens; and the first token after one of 128."""
    ids = task.calibration[0][:1]
    models = {"float32": task.model, "bfloat16": copy.deepcopy(task.model).bfloat16()}
    models["four bits"] = nc.quantize(task.model, ids[:, :8], bits=4).model

    def seconds(prompt, count):
        options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
        calls = {k: partial(m.generate, ids[:, :prompt], **options) for k, m in models.items()}
        return interleaved(calls, 3)

    print("| threads | weights | tokens a second | speed | prompt of 128 |")
    for threads in (1, 2):
        torch.set_num_threads(threads)
        first, many, prompt = seconds(8, 1), seconds(8, 25), seconds(128, 1)
        rates = {name: 24 / (many[name] - first[name]) for name in models}
        for name, rate in rates.items():
            speed = f"{rate:.1f} | {rate / rates['float32']:.2f}x"
            print(f"| {threads} | {name} | {speed} | {prompt[name]:.2f} s |")


def structure(task, args):
    """With `uniform`, so that the stock loader takes the result. `halves` is depth without it."""
    print("| params | methods | reached | blocks | perplexity | took |")
    x = task.calibration[0][:1, :32]
    for choice in args.choices or ("width", "depth", "width+depth", "halves"):
        methods = choice.replace("halves", "depth").split("+")
        for share in (0.85, 0.75):
            options = {"methods": methods, "uniform": "halves" not in choice, "validation": [x]}
            call = partial(nc.auto_compress, task.model, x, task.calibration, params=share)
            result, seconds, _ = time_and_memory(partial(call, **options))
            blocks = result.model.config.num_hidden_layers
            cells = [share, choice, f"{result.report.reached['params']:.3f}", blocks]
            cells += [f"{task.score(result.model):.1f}", f"{seconds:.0f} s"]
            print("|", *(f"{cell} |" for cell in cells))


def vocabulary(task, args):
    """Trimmed to the validation text. Since the tokens change, the loss is given for each byte."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    with (args.data / "wikitext2" / "valid.txt").open(encoding="utf-8") as corpus:
        result = nc.trim_vocabulary(task.model, tokenizer, corpus)
    print(f"{result.report}\n| vocabulary | float32 | four bits | tokens | bits for each byte |")
    texts = tokenizer.batch_decode(task.score.windows)
    for model, own in [(task.model, tokenizer), (result.model, result.tokenizer)]:
        windows = [own(text, return_tensors="pt")["input_ids"] for text in texts]
        with torch.no_grad():
            nats = sum(float(model(w, labels=w).loss) * (w.numel() - 1) for w in windows)
        sizes = map(saved_megabytes, [model, nc.quantize(model, windows[0][:, :8], bits=4).model])
        cells = [len(own), *(f"{size:.0f} MB" for size in sizes), sum(w.numel() for w in windows)]
        print(
            "|",
            *(f"{c} |" for c in cells),
            f"{nats / math.log(2) / len(''.join(texts).encode()):.3f} |",
        )


def main():
    parts = {each.__name__: each for each in (rounding, generation, structure, vocabulary)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("choices", nargs="*")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tune", action="store_true")
    args = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(describe_machine())
    parts[args.part](language_model(args.model, args.data, args.tune), args)


if __name__ == "__main__":
    main()
