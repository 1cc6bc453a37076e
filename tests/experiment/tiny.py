"""Tiny Hugging Face models in local folders, and data for them."""

import transformers
from PIL import Image

from tests import zoo

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "very"]


def save_vit(folder):
    config = transformers.ViTConfig(
        **zoo.SMALL, image_size=32, id2label={0: "tench", 1: "goldfish, koi"}
    )
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)


def save_text_model(folder, name, **settings):
    model = zoo.build(name)
    model.config.update(settings)
    model.save_pretrained(folder)
    transformers.BertTokenizer({word: i for i, word in enumerate(WORDS)}).save_pretrained(folder)


def write_photos(folder, classes=("koi", "tench")):
    for shade, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for index in range(10):
            colour = (100 * shade, 20 * index, 0)
            Image.new("RGB", (32, 32), colour).save(folder / name / f"{index}.png")


def write_reviews(path, labels=("good", "bad")):
    rows = [f"{'very ' * n}{label} film,{label}" for n in range(5) for label in labels]
    path.write_text("\n".join(["text,label", *rows * 10]))


def write_book(path):
    path.write_text("very good film very very bad film " * 800)
