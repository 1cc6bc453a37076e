"""Pretrained models, each with calibration batches, a score, and the layers to prune.

With `tuning`, the score is taken on held-out data from the calibration side. With a `draw`, the
calibration samples are chosen at random with that seed, and aren't the first.
"""

import csv
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import timm
import torch
import transformers
from PIL import Image
from torchvision import transforms

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@dataclass
class Task:
    model: torch.nn.Module
    calibration: list
    labels: list | None  # for the peer that needs them
    layers: dict  # the selectors of a config entry
    score: Callable

    @property
    def dummy_input(self):
        batch = self.calibration[0]
        return {k: v[:2] for k, v in batch.items()} if isinstance(batch, dict) else batch[:2]


def evenly_spaced(items, count):
    return items[torch.linspace(0, len(items) - 1, count).long()]


def drawn(rows, count, draw):
    return rows[:count] if draw is None else random.Random(draw).sample(rows, count)


def language_model(name, data, tuning, draw=None, windows=None, dtype="float32"):
    """Perplexity on 24 windows of 256 tokens of WikiText-2; 32 others calibrate.

    Those are evenly spaced, and each draw after the first moves them on by nine windows.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def read(file):
        text = (data / "wikitext2" / file).read_text(encoding="utf-8")
        tokens = torch.tensor(tokenizer(text)["input_ids"])
        return tokens[: len(tokens) // 256 * 256].view(-1, 256)

    valid = read("valid.txt")
    source, usual = (valid[7:-7], 12) if tuning else (read("test.txt"), 24)
    scored = evenly_spaced(source, windows or usual)

    layers = {
        "op_types": ["default"],
        "op_partial_names": [".h." if "gpt2" in name else ".layers."],
    }
    calibration = evenly_spaced(valid.roll(-9 * (draw or 0), 0), 32)
    return Task(model, list(calibration.split(4)), None, layers, Perplexity(scored))


@dataclass
class Perplexity:
    windows: torch.Tensor

    @torch.no_grad()
    def __call__(self, model):
        losses = [model(batch, labels=batch).loss for batch in self.windows.split(2)]
        return math.exp(torch.stack(losses).mean())


class Accuracy:
    """A score in percent, which remembers the predictions of the first model and of the latest."""

    def __init__(self, batches, labels):
        self.batches, self.labels, self.predictions = batches, torch.cat(labels), []

    @torch.no_grad()
    def __call__(self, model):
        outputs = [model(**b) if isinstance(b, dict) else model(b) for b in self.batches]
        classes = torch.cat([getattr(output, "logits", output) for output in outputs]).argmax(1)
        self.predictions = [*self.predictions[:1], classes]
        return 100 * float((classes == self.labels).float().mean())

    def agreement(self):
        return 100 * float((self.predictions[0] == self.predictions[-1]).float().mean())


def sentences(name, data, tuning, draw=None, count=384):
    """Training sentences of over ten words, and those to score on: as batches and labels."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def read(file):
        lines = (data / "sst2" / file).read_text(encoding="utf-8").splitlines()[1:]
        return [line.split("\t") for line in lines]

    def batched(rows):
        rows = sorted(rows, key=lambda row: len(row[0]))
        parts = [list(zip(*rows[i : i + 32], strict=True)) for i in range(0, len(rows), 32)]
        options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
        batches = [dict(tokenizer(list(texts), **options)) for texts, _ in parts]
        return batches, [torch.tensor(list(map(int, labels))) for _, labels in parts]

    long = [row for row in read("train.tsv") if len(row[0].split()) > 10]
    return batched(drawn(long[:-640], count, draw)), batched(
        long[-640:] if tuning else read("dev.tsv")
    )


def distilbert(data, tuning, **options):
    """Accuracy on SST-2's dev set."""
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    calibration, scored = sentences(name, data, tuning, **options)
    layers = {"op_names": ["*.q_lin", "*.k_lin", "*.v_lin", "*.lin1"]}
    return Task(model, *calibration, layers, Accuracy(*scored))


def minilm(data, tuning, **options):
    """The mean cosine to the dense model's embeddings of SST-2's dev sentences."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    dense = transformers.AutoModel.from_pretrained(name).eval()
    calibration, (batches, _) = sentences(name, data, tuning, **options)

    @torch.no_grad()
    def embed(model):
        outputs = [(model(**batch), batch["attention_mask"][..., None]) for batch in batches]
        return torch.cat([(getattr(y, "last_hidden_state", y) * m).sum(1) for y, m in outputs])

    def cosine(model):
        return float(torch.cosine_similarity(embed(model), embed(dense)).mean())

    return Task(dense, *calibration, {"op_types": ["Linear"]}, cosine)


def photos(data, tuning, mean, std, draw=None):
    """256 calibration photos, and those to score on: each as batches and labels."""
    steps = [transforms.CenterCrop(224), transforms.ToTensor(), transforms.Normalize(mean, std)]
    prepare = transforms.Compose(steps)

    def read(file):
        with (data / "photos" / file).open() as table:
            return list(csv.DictReader(table))

    def batched(rows):
        images = [prepare(Image.open(data / "photos" / row["path"]).convert("RGB")) for row in rows]
        labels = torch.tensor([int(row["label"]) for row in rows])
        return list(torch.stack(images).split(16)), list(labels.split(16))

    own = drawn(rows := read("calibration.csv"), 256, draw)
    scored = [row for row in rows if row not in own] if tuning else read("eval.csv")
    return batched(own), batched(scored)


def from_timm(name, data, tuning, draw=None):
    model = timm.create_model(name, pretrained=True).eval()
    settings = model.pretrained_cfg
    calibration, scored = photos(data, tuning, settings["mean"], settings["std"], draw)
    return Task(model, *calibration, {"op_names": ["layer*.conv1"]}, Accuracy(*scored))


resnet18 = partial(from_timm, "resnet18.a1_in1k")


def vit(data, tuning, batches=12, draw=None):
    """For time's sake, 64 photos calibrate and the first 192 are scored. All blocks are cut."""
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    (images, labels), scored = photos(data, tuning, [0.5] * 3, [0.5] * 3, draw)
    layers = {"op_types": ["Linear"], "op_partial_names": [".layer"]}
    return Task(
        model.eval(), images[:4], labels[:4], layers, Accuracy(*(s[:batches] for s in scored))
    )


TASKS = {
    "distilgpt2": partial(language_model, "distilbert/distilgpt2"),
    "smollm2": partial(language_model, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "granite": partial(language_model, "ibm-granite/granite-3.1-1b-a400m-instruct"),
    "distilbert": distilbert,
    "resnet18": resnet18,
    "vit": vit,
    "vit600": lambda *args: vit(*args, batches=None),
    "minilm": minilm,
}
