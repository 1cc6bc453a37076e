"""What real tasks lose at each fidelity, from which the limits of "badly damaged" are set.

python benchmarks/thresholds.py DATA_FOLDER [TASK ...]

Each model's matrices get more and more noise. Its fidelity is printed beside its task's score, both
on samples from the calibration side.
"""

import argparse
import copy
import csv
from pathlib import Path

import torch
import zoo
from real_models import word_errors
from torch.nn import functional as F

from nni_compress.calibration.data import Calibration
from nni_compress.profiling.fidelity import measure_fidelity


def speech(data):
    """The encoder is disturbed and judged. The score is the word errors in a hundred."""
    case = zoo.MODELS["whisper-tiny"](data)
    batches = [{"input_features": b["input_features"]} for b in case.batches("fit", 2, 2)]

    def score(encoder):
        whole = copy.deepcopy(case.model)
        whole.model.encoder = encoder
        return word_errors(whole, data, "fit", 12)

    return case.model.get_encoder(), batches, score, (0.03, 0.06, 0.1, 0.15, 0.2)


def retrieval(data):
    """The share of 512 sentences that four of their words find first."""
    case, encode = (
        zoo.MODELS["minilm"](data),
        zoo.tokenized("sentence-transformers/all-MiniLM-L6-v2"),
    )
    texts = zoo.sentences(data, "fit", 512)
    queries, passages = encode([" ".join(t.split()[2:6]) for t in texts]), encode(texts)

    def score(model):
        pooled = [
            F.normalize((model(**x)[0] * x["attention_mask"][..., None]).sum(1))
            for x in (queries, passages)
        ]
        return 100 * ((pooled[0] @ pooled[1].T).argmax(1) == torch.arange(512)).float().mean()

    return case.model, case.batches("fit", 2, 32), score, (0.1, 0.2, 0.3, 0.4, 0.5, 0.6)


def reranking(data):
    """How often a query for praise ranks a positive review of SST-2 above a negative one."""
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    rows = [line.split("\t") for line in (data / "sst2" / "train.tsv").read_text().splitlines()[1:]]
    texts, labels = zip(*[row for row in rows if len(row[0].split()) > 10][:384], strict=True)
    pairs = zoo.tokenized(name)(["which film is excellent"] * len(texts), list(texts))
    is_positive = torch.tensor(list(map(int, labels))).bool()

    def score(model):
        scores = model(**pairs).logits
        return 100 * (scores[is_positive] > scores[~is_positive].T).float().mean()

    model = zoo.pretrained("AutoModelForSequenceClassification", name)
    return model, [pairs], score, (0.1, 0.2, 0.3, 0.4, 0.5)


def classes(data):
    """Top-1 on 192 photos."""
    case = zoo.MODELS["deit-tiny"](data)
    batches = case.batches("fit", 12, 16)
    with (data / "photos" / "calibration.csv").open() as table:
        labels = torch.tensor([int(row["label"]) for row in csv.DictReader(table)][:192])

    def score(model):
        return 100 * (torch.cat(list(map(model, batches))).argmax(1) == labels).float().mean()

    return case.model, batches[:6], score, (0.05, 0.1, 0.15, 0.2, 0.25)


def noisy(model, share):
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for layer in (each for each in model.modules() if isinstance(each, torch.nn.Linear)):
        noise = torch.randn(layer.weight.shape, generator=generator)
        layer.weight += share * layer.weight.std(1, keepdim=True) * noise
    return model


@torch.no_grad()
def main():
    tasks = {each.__name__: each for each in (speech, retrieval, reranking, classes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*", metavar="TASK")
    args = parser.parse_args()
    print("| task | noise | score | measure | value | error | badly damaged |")
    for name in args.tasks or tasks:
        dense, batches, score, shares = tasks[name](args.data)
        for share in (0, *shares):
            model = noisy(dense, share)
            found = measure_fidelity(model, dense, Calibration(batches), "")
            cells = name, share, f"{score(model):.1f}", found.measure, f"{found.value:.3f}"
            print(
                "|",
                *(f"{c} |" for c in (*cells, f"{found.error:.3f}", found.is_damaged)),
                flush=True,
            )


if __name__ == "__main__":
    main()
