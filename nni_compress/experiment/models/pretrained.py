"""Load models from torchvision, timm and transformers, with their preprocessing and class names.

Each loader in `LIBRARIES` takes the experiment's `model:` and `data:` sections.
"""

from __future__ import annotations

import atexit
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nni_compress.errors import ConfigError, suggest
from nni_compress.experiment.data.audio import Listener
from nni_compress.experiment.data.loading import Preprocessing, has_labels, is_plain_text
from nni_compress.experiment.models.weights import stored_names
from nni_compress.layers.pretrained import context_of, quietly
from nni_compress.support.extras import require

Section = Mapping[str, Any]
Loaded = tuple[nn.Module, Preprocessing]
# torchvision builds these with other inputs and auxiliary heads when it loads their weights.
INCEPTIONS = ("googlenet", "inception_v3")
_COPIES = 6  # of the weights in float32: a run holds up to four, and needs room to work
# These say where a model's files are, and so hold for its config and its tokenizer too.
_HUB_ARGUMENTS = ("token", "revision", "cache_dir", "local_files_only", "proxies")


def automatic_count(spec: Section) -> str | None:
    """Return the argument that asks for as many outputs as the data has classes, if one does."""
    key = "num_labels" if "hf" in spec else "num_classes"
    return key if spec.keys() & LIBRARIES and spec.get("args", {}).get(key) == "auto" else None


def _torchvision_models() -> Any:
    return require("torchvision.models", extra="vision", purpose="a torchvision model")


def torchvision_arguments(spec: Section) -> tuple[Any, dict[str, Any]]:
    """Return the published weights that a torchvision model goes by, and its other arguments."""
    models = _torchvision_models()
    name, arguments = spec["torchvision"], dict(spec.get("args", {}))
    if name not in (known := models.list_models(models)):
        raise ConfigError(f"torchvision has no classifier {name!r}; {suggest(name, known)}")
    if name in INCEPTIONS and "checkpoint" in spec:
        has_heads = any("aux" in key.lower() for key in stored_names(spec["checkpoint"]))
        arguments = {"aux_logits": has_heads, "init_weights": False} | arguments
    with _loading(name):
        weights = models.get_model_weights(name)[arguments.pop("weights", "DEFAULT")]
        if name.startswith("vit_"):  # its size follows the preprocessing, downloaded or not
            arguments.setdefault("image_size", weights.meta["min_size"][0])
    return weights, arguments


def _torchvision(spec: Section, data: Section) -> Loaded:
    models, name = _torchvision_models(), spec["torchvision"]
    weights, arguments = torchvision_arguments(spec)
    with _loading(name):
        model = models.get_model(name, weights=weights if spec["pretrained"] else None, **arguments)
    count, names = arguments.get("num_classes"), weights.meta["categories"]
    classes = [[each] for each in names] if count in (None, len(names)) else [[]] * count
    return model, Preprocessing(weights.transforms(), classes=classes)


def _timm(spec: Section, data: Section) -> Loaded:
    timm, name = require("timm", extra="vision", purpose="a timm model"), spec["timm"]
    if ":" not in name and not timm.is_model(name):
        raise ConfigError(f"timm has no model {name!r}; {suggest(name, timm.list_models())}")
    with _loading(name):
        model = timm.create_model(name, pretrained=spec["pretrained"], **spec.get("args", {}))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    classes: list[list[str]] = [[]] * model.num_classes
    if len(names := model.pretrained_cfg.get("label_names") or ()) == model.num_classes:
        classes = [[each] for each in names]
    elif subset := timm.data.infer_imagenet_subset(model):
        info = timm.data.ImageNetInfo(subset)
        classes = [[n, *_synonyms(info.label_name_to_description(n))] for n in info.label_names()]
    return model, Preprocessing(transform, classes=classes)


def _hf(spec: Section, data: Section) -> Loaded:
    """Load a classifier or a language model; or without labels, the model as it was saved."""
    is_language_model = is_plain_text(data)
    library, name = require("transformers", extra="transformers", purpose="an hf model"), spec["hf"]
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise ConfigError(f"there is no folder {name!r}")
    library.logging.disable_progress_bar()
    access = {key: value for key, value in spec.get("args", {}).items() if key in _HUB_ARGUMENTS}
    with _loading(name):
        config = library.AutoConfig.from_pretrained(name, **access)
        sees_images = type(config) in library.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        task = "ImageClassification" if sees_images else "SequenceClassification"
        kind = getattr(library, f"AutoModelFor{'CausalLM' if is_language_model else task}")
        if not has_labels(data):
            kind = getattr(library, (config.architectures or [""])[0], library.AutoModel)
        defaults = {"dtype": torch.float32} | (_offloading() if spec.get("offload") else {})
        options = defaults | spec.get("args", {}) | {"output_loading_info": True}
        model, loading = kind.from_pretrained(name, **options)
        if not has_labels(data) and model.main_input_name in ("input_features", "input_values"):
            writes = model.can_generate() or type(model).__name__.endswith("ForCTC")
            reader = library.AutoProcessor if writes else library.AutoFeatureExtractor
            front = reader.from_pretrained(name, **access)
            listener = Listener(model, getattr(front, "feature_extractor", front))
            return model, Preprocessing(processor=front, listener=listener)
        sees_images |= model.main_input_name == "pixel_values"
        reader = library.AutoImageProcessor if sees_images else library.AutoTokenizer
        front = reader.from_pretrained(name, **access)
    if is_language_model:
        _check_language_model(name, model.config, loading["missing_keys"])
    labels = [str(label) for _, label in sorted(model.config.id2label.items())]
    # `LABEL_0`, `LABEL_1` and so on are transformers' placeholders for classes without a name.
    classes = [[] if re.fullmatch(r"LABEL_\d+", each) else _synonyms(each) for each in labels]
    if sees_images:
        return model, Preprocessing(partial(_pixels, front), classes=classes, processor=front)
    if len(front) <= len(front.all_special_tokens):
        raise ConfigError(f"{name!r} has no tokenizer; save one there with save_pretrained")
    if not is_language_model:
        _agree_on_padding(model.config, front)
    return model, Preprocessing(None, front, classes, front, context_of(model))


def _check_language_model(name: str, config: Any, missing: Collection[str]) -> None:
    """transformers builds a language model from nearly any checkpoint, with a random head."""
    writing = re.compile(r"For(CausalLM|ConditionalGeneration)$")
    tasks = [each for each in config.architectures or () if re.search("For[A-Z]", each)]
    if missing or (tasks and not any(map(writing.search, tasks))):
        raise ConfigError(
            f"{name!r} isn't a language model that writes text, so it needs labelled data: a CSV "
            "or TSV table of texts, or a folder of images"
        )


def needs_offloading(name: str) -> bool:
    """Tell whether a language model is too large for the copies that a run holds in memory."""
    library = require("transformers", extra="transformers", purpose="an hf model")
    memory = require("psutil", extra="transformers", purpose="an hf model").virtual_memory().total
    with suppress(Exception), torch.device("meta"), quietly():  # loading it will say what is wrong
        model = library.AutoModelForCausalLM.from_config(library.AutoConfig.from_pretrained(name))
        return bool(_COPIES * 4 * model.num_parameters() > memory)
    return False


def _offloading() -> dict[str, Any]:
    """Return arguments that leave the weights in their files. Few need converting into `folder`."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return {"device_map": {"": "disk"}, "offload_folder": folder}


def _agree_on_padding(config: Any, tokenizer: Any) -> None:
    """Pad so that a classifier gives a text the same result in a batch as it does alone.

    A decoder finds a text's end by the pad token in its config, so that token is preferred. Padding
    on the left would shift the positions, and suits only a model that reads the last one.
    """
    text_config = config.get_text_config()
    own = getattr(text_config, "pad_token_id", None)
    choices = (own, tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id)
    rows = min(len(tokenizer), getattr(text_config, "vocab_size", len(tokenizer)))
    pad = next((i for i in choices if i is not None and 0 <= i < rows), None)
    if pad is None:
        raise ConfigError("the tokenizer has no token to pad with; set pad_token_id in 'args'")
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad)
    config.pad_token_id = text_config.pad_token_id = pad
    tokenizer.padding_side = "left" if getattr(config, "summary_type", "") == "last" else "right"


def _pixels(processor: Any, image: Any) -> Any:
    return processor(image, return_tensors="pt")["pixel_values"][0]


def _synonyms(description: str) -> list[str]:
    """Return the names that a class goes by: its description, and each comma-separated part."""
    return [description, *description.split(",")]


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Turn the errors that a library raises when it can't load a model into a `ConfigError`."""
    try:
        yield
    except (OSError, ValueError, TypeError, KeyError, RuntimeError, ImportError) as error:
        reason = " ".join(str(error).split())
        raise ConfigError(f"can't load {name!r}: {type(error).__name__}: {reason:.400}") from error


LIBRARIES: dict[str, Callable[[Section, Section], Loaded]] = {
    "torchvision": _torchvision,
    "timm": _timm,
    "hf": _hf,
}
