"""Pretrained models of many kinds, each with samples of what it is used on.

Settings may be chosen on the models in `TUNING`, and never on those in `UNSEEN`. Samples for
calibration come from the training side of each data set, and those that are scored from the other.
Speech is made by the program `espeak-ng`, in several voices.
"""

import csv
import io
import random
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import timm
import torch
import transformers
from PIL import Image
from scipy.io import wavfile
from scipy.signal import resample_poly

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

VOICES = ("en-us", "en-gb", "en-us+f3", "en-gb-x-rp+m3")
RATE = 16000


@dataclass
class Case:
    """`batches(side, count, size)` gives so many batches of a size, from "fit" or from "score"."""

    model: torch.nn.Module
    batches: Callable
    little: tuple = (4, 8)
    usual: tuple = (12, 32)
    scored: tuple = (4, 32)
    output: str = "logits"


def sentences(data, side, count):
    """Whole sentences of WikiText-2, of 8 to 40 words."""
    text = (data / "wikitext2" / ("valid.txt" if side == "fit" else "test.txt")).read_text("utf-8")
    found = re.findall(r"(?<=\. )[A-Z][A-Za-z ,]+(?= \.)", text)
    found = [each.replace(" ,", ",") + "." for each in found if 8 <= len(each.split()) <= 40]
    return random.Random(0).sample(found, count)


def in_batches(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def pretrained(kind, name, **options):
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, **options).eval()


def tokenized(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return lambda *texts: dict(tokenizer(*texts, padding=True, return_tensors="pt"))


def text(kind, name, data, **options):
    encode = tokenized(name)

    def batches(side, count, size):
        return [encode(each) for each in in_batches(sentences(data, side, count * size), size)]

    return Case(pretrained(kind, name), batches, **options)


def reranker(name, data):
    """The query is a few words of the passage itself, or for three in four, of another."""
    encode = tokenized(name)

    def batches(side, count, size):
        passages = sentences(data, side, count * size)
        sources = [passages[i - bool(i % 4)] for i in range(len(passages))]
        queries = [" ".join(each.split()[2:6]) for each in sources]
        return list(map(encode, in_batches(queries, size), in_batches(passages, size)))

    return Case(pretrained("AutoModelForSequenceClassification", name), batches)


def text_to_text(name, data):
    """The decoder is given the model's own translation."""
    model, encode = pretrained("AutoModelForSeq2SeqLM", name), tokenized(name)

    def batch(texts):
        inputs = encode([f"translate English to German: {each}" for each in texts])
        ids = model.generate(**inputs, max_new_tokens=16, min_new_tokens=16)
        return inputs | {"decoder_input_ids": ids.clone()}

    def batches(side, count, size):
        return list(map(batch, in_batches(sentences(data, side, count * size), size)))

    return Case(model, batches, usual=(12, 16), scored=(4, 16))


def decoder(name, data, blocks=None):
    options = {} if blocks is None else {"num_hidden_layers": blocks}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def batches(side, count, size):
        file = data / "wikitext2" / ("valid.txt" if side == "fit" else "test.txt")
        ids = torch.tensor(tokenizer(file.read_text("utf-8")[:400_000])["input_ids"])
        windows = ids[: len(ids) // 128 * 128].view(-1, 128)
        chosen = windows[random.Random(0).sample(range(len(windows)), count * size)]
        return [{"input_ids": each} for each in chosen.split(size)]

    model = pretrained("AutoModelForCausalLM", name, **options)
    return Case(model, batches, little=(4, 1), usual=(12, 4), scored=(4, 2))


def spoken(data, side, count):
    """Return sentences, and each as sound."""

    def speak(index, sentence):
        command = ["espeak-ng", "--stdout", "-s", "150", "-v", VOICES[index % len(VOICES)]]
        wave = subprocess.run(command, input=sentence.encode(), capture_output=True, check=True)
        rate, samples = wavfile.read(io.BytesIO(wave.stdout))
        return resample_poly(samples / 32768, RATE, rate).astype("float32")

    texts = [each for each in sentences(data, side, 10 * count) if len(each.split()) < 16][:count]
    return texts, [speak(*each) for each in enumerate(texts)]


def whisper(name, data):
    """The decoder is given what was said."""
    processor = transformers.AutoProcessor.from_pretrained(name, language="en", task="transcribe")

    def batches(side, count, size):
        texts, clips = spoken(data, side, count * size)
        return [
            {
                "input_features": processor(sound, sampling_rate=RATE, return_tensors="pt")[
                    "input_features"
                ],
                "decoder_input_ids": processor.tokenizer(
                    [f" {each}" for each in said], padding=True, return_tensors="pt"
                )["input_ids"][:, :12],
            }
            for said, sound in zip(in_batches(texts, size), in_batches(clips, size), strict=True)
        ]

    model = pretrained("WhisperForConditionalGeneration", name)
    return Case(model, batches, little=(4, 1), usual=(12, 2), scored=(4, 2))


def whisper_encoder(name, data):
    whole = whisper(name, data)

    def batches(*args):
        return [{"input_features": each["input_features"]} for each in whole.batches(*args)]

    sizes = whole.little, whole.usual, whole.scored
    return Case(whole.model.get_encoder(), batches, *sizes, output="last_hidden_state")


def wav2vec2(name, data):
    """The first three seconds of each clip."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    options = {"padding": "max_length", "max_length": 3 * RATE, "truncation": True}

    def batches(side, count, size):
        return [
            dict(extractor(clips, sampling_rate=RATE, return_tensors="pt", **options))
            for clips in in_batches(spoken(data, side, count * size)[1], size)
        ]

    return Case(pretrained("AutoModelForCTC", name), batches, (4, 1), (12, 2), (4, 2))


def photos(data, side, count):
    with (data / "photos" / ("calibration.csv" if side == "fit" else "eval.csv")).open() as table:
        rows = list(csv.DictReader(table))[:count]
    return [Image.open(data / "photos" / row["path"]).convert("RGB") for row in rows]


def from_timm(name, data):
    model = timm.create_model(name, pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def batches(side, count, size):
        return list(torch.stack([*map(prepare, photos(data, side, count * size))]).split(size))

    return Case(model, batches, (4, 4), (12, 8), (4, 16))


def vision(kind, name, data, size=None, **options):
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    resizing = {} if size is None else {"size": {"height": size, "width": size}}

    def batches(side, count, size):
        pixels = processor(photos(data, side, count * size), return_tensors="pt", **resizing)
        return [{"pixel_values": each} for each in pixels["pixel_values"].split(size)]

    sizes = {"little": (4, 4), "usual": (12, 8), "scored": (4, 8)}
    return Case(pretrained(kind, name), batches, **sizes | options)


STATES = {"output": "last_hidden_state"}
TUNING = {
    "whisper-tiny": partial(whisper, "openai/whisper-tiny"),
    "whisper-tiny-encoder": partial(whisper_encoder, "openai/whisper-tiny"),
    "wav2vec2-base": partial(wav2vec2, "facebook/wav2vec2-base-960h"),
    "minilm": partial(text, "AutoModel", "sentence-transformers/all-MiniLM-L6-v2", **STATES),
    "t5-small": partial(text_to_text, "google-t5/t5-small"),
    "distilgpt2": partial(decoder, "distilbert/distilgpt2"),
    "resnet18": partial(from_timm, "resnet18.a1_in1k"),
    "mobilenetv3-small": partial(from_timm, "mobilenetv3_small_100.lamb_in1k"),
    "deit-tiny": partial(from_timm, "deit_tiny_patch16_224.fb_in1k"),
}
UNSEEN = {
    "e5-small": partial(text, "AutoModel", "intfloat/e5-small-v2", **STATES),
    "ms-marco-reranker": partial(reranker, "cross-encoder/ms-marco-MiniLM-L6-v2"),
    "bert-ner": partial(text, "AutoModelForTokenClassification", "dslim/bert-base-NER"),
    "flan-t5-small": partial(text_to_text, "google/flan-t5-small"),
    "pythia-70m": partial(decoder, "EleutherAI/pythia-70m"),
    "granite-moe": partial(decoder, "ibm-granite/granite-3.1-1b-a400m-instruct", blocks=4),
    "resnet50": partial(vision, "AutoModelForImageClassification", "microsoft/resnet-50"),
    "mobilenetv2": partial(from_timm, "mobilenetv2_100.ra_in1k"),
    "dinov2-small": partial(vision, "AutoModel", "facebook/dinov2-small", **STATES),
    "detr": partial(
        vision,
        "AutoModelForObjectDetection",
        "facebook/detr-resnet-50",
        size=320,
        little=(4, 2),
        usual=(12, 4),
        scored=(4, 4),
    ),
}
MODELS = TUNING | UNSEEN


def outputs_of(case, model, batches):
    """Return a row for each sample or real token. Logits are centred, as a softmax sees them."""
    rows = []
    for batch in batches:
        with torch.no_grad():
            result = model(**batch) if isinstance(batch, dict) else model(batch)
        output = (result if isinstance(result, torch.Tensor) else result[case.output]).float()
        mask = batch.get("attention_mask") if isinstance(batch, dict) else None
        is_masked = mask is not None and "decoder_input_ids" not in batch and output.ndim == 3
        rows.append(output[mask.bool()] if is_masked else output.flatten(0, -2))
    rows = torch.cat(rows)
    is_softmax = case.output == "logits" and rows.shape[1] > 1
    return rows - rows.mean(1, keepdim=True) if is_softmax else rows


def error_of(actual, expected):
    """The norm of the difference, over that of the dense outputs about their mean."""
    squares = (actual - expected).square().sum(dtype=torch.float64)
    return float(squares / (expected - expected.mean()).square().sum(dtype=torch.float64)) ** 0.5
