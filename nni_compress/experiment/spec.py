"""Validate an experiment's top-level keys, and its `model:` and `data:` sections.

Validation also fills in the defaults, and makes every path absolute.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nni_compress.calibration.own_text import BATCH, WINDOWS
from nni_compress.config import values
from nni_compress.errors import ConfigError, listing
from nni_compress.experiment.data.builtin import DATASETS
from nni_compress.experiment.data.loading import SPLITS, has_labels, is_plain_text
from nni_compress.experiment.data.unlabelled import is_sound, lacks_labels
from nni_compress.experiment.exports import FORMATS
from nni_compress.experiment.models.building import MODELS
from nni_compress.experiment.models.pretrained import INCEPTIONS, LIBRARIES
from nni_compress.experiment.reading import user_code
from nni_compress.experiment.reading.sections import Spec, full_path, path_in, reference_in, section
from nni_compress.experiment.stages.settings import (
    check_exported_stages,
    check_offloaded_stages,
    check_stages,
    check_unlabelled_stages,
)
from nni_compress.training.task import ERROR, METRICS

VERSION = 1
SOURCES = ("name", "factory", *LIBRARIES)  # the keys that say where a model comes from
# For each key that says where the data comes from, the keys that are allowed only with it.
_DATA_KEYS = {
    "name": {"root", "shift"},
    "factory": {"args"},
    "train": {"test", "columns", "classes", "max_length", "size", "group_by_length", "labels"},
    "own_text": {"test", "max_length"},
}


def check_spec(document: Mapping[str, Any], folder: Path) -> Spec:
    """Validate an experiment that has no `search`, and return its spec.

    Relative paths start at `folder`. They are absolute in the spec, which therefore describes the
    same experiment in any folder.
    """
    version = document.get("version", VERSION)
    if version != VERSION:
        raise ConfigError(
            f"'version' is {version!r}, and this release reads version {VERSION}; "
            "upgrade nni_compress",
            path=("version",),
        )
    keys = dict.fromkeys(["version", "model", "data", "search"], object) | {
        "seed": values.SEED,
        "device": values.TEXT,
        "imports": values.NAMES,
        "metric": reference_in(folder, [*METRICS, ERROR]),
        "higher_is_better": values.FLAG,
        "loss": reference_in(folder),
        "stages": values.instance(list, "a list, with a dash before each stage"),
        "export": values.NAMES,
        "accept_branches": values.NAMES,
    }
    given = section(document, keys, (), ["model", "stages"], name="the experiment")
    spec: Spec = {"version": VERSION, "seed": 0, "device": "auto"} | given
    spec["model"] = _model(spec["model"], folder)
    spec["data"] = _data(spec.get("data", {}), folder, may_write="hf" in spec["model"])
    is_labelled = has_labels(spec["data"])
    usual = "perplexity" if is_plain_text(spec["data"]) else "accuracy"
    if spec.setdefault("metric", usual if is_labelled else ERROR) in METRICS and not is_labelled:
        raise ConfigError(f"{spec['metric']} needs labels, and the data has none", path=("metric",))
    if spec["metric"] in (*METRICS, ERROR) or "higher_is_better" not in spec:
        spec["higher_is_better"] = spec["metric"] not in ("perplexity", ERROR)
    for name in spec.setdefault("export", ["safetensors"]):
        values.check(name, values.one_of(FORMATS), "export", name="a format in 'export'")
    if "imports" in spec:
        spec["imports"] = [user_code.locate(name, folder) for name in spec["imports"]]
    spec["stages"] = check_stages(spec["stages"], folder)
    for index, stage in enumerate(spec["stages"]):
        if "own_text" in spec["data"] and any("own_text" in each for each in stage.values()):
            raise ConfigError(
                f"stages.{index}: 'own_text' adds to your data, and there is none; set "
                "data.own_text, and this stage's calibration",
                path=("stages", index),
            )
    check_exported_stages(spec["stages"], spec["export"])
    if not is_labelled:
        check_unlabelled_stages(spec["stages"])
    if spec["model"].get("offload"):
        check_offloaded_stages(spec["stages"])
    return spec


def _source(given: Any, sources: Spec, others: Spec, place: str) -> tuple[str, Spec]:
    """Validate the section `place`, which must have exactly one of the keys in `sources`.

    Such a key says where the model or the data comes from. The keys in `others` are optional, and a
    plain string is short for `{name: ...}`.

    Returns:
        The source key that the section has, and the validated section.
    """
    spec = section({"name": given} if isinstance(given, str) else given, sources | others, (place,))
    if len(found := [key for key in sources if key in spec]) != 1:
        has = f"it has {listing(found)}, but must have only one" if found else "give one"
        raise ConfigError(f"{place}: {has} of {listing(sources)}", path=(place,))
    return found[0], spec


def _model(given: Any, folder: Path) -> Spec:
    sources: Spec = {"name": values.one_of(MODELS), "factory": reference_in(folder)}
    others = {"args": values.MAPPING, "checkpoint": path_in(folder), "pretrained": values.FLAG}
    others["offload"] = values.FLAG
    source, spec = _source(given, sources | dict.fromkeys(LIBRARIES, values.TEXT), others, "model")
    if spec.get("torchvision") in INCEPTIONS and "checkpoint" in spec and "pretrained" not in spec:
        # The checkpoint takes the place of the published weights, which expect this rescaling.
        spec["args"] = {"transform_input": True, **spec.get("args", {})}
    if source in ("torchvision", "timm"):
        spec.setdefault("pretrained", "checkpoint" not in spec)
    elif "pretrained" in spec:
        raise ConfigError(
            "model: 'pretrained' is only for torchvision and timm; remove it",
            path=("model", "pretrained"),
        )
    if spec.get("offload") and (source != "hf" or "checkpoint" in spec):
        raise ConfigError(
            "model: 'offload' is only for an hf model without a checkpoint; remove it",
            path=("model", "offload"),
        )
    if source == "hf" and (spec["hf"][:1] in (".", "~") or (folder / spec["hf"]).is_dir()):
        spec["hf"] = full_path(spec["hf"], folder)
    return spec


def _data(given: Any, folder: Path, *, may_write: bool) -> Spec:
    """A model that `may_write` its own text needs no data."""
    path = path_in(folder)
    path_or_share = values.Value(lambda v: (path if isinstance(v, str) else values.SHARE).clean(v))
    sources = {"name": values.one_of(DATASETS), "factory": reference_in(folder), "train": path}
    sources["own_text"] = values.integer(10)
    if may_write and isinstance(given, Mapping) and not given.keys() & sources:
        given = {"own_text": WINDOWS + BATCH, **given}  # one more batch is for the test
    others = {
        "args": values.MAPPING,
        "root": path,
        "shift": values.integer(0),
        "validation": path_or_share,
        "test": path_or_share,
        "batch_size": values.integer(1),
        "limit": values.MAPPING,
        "columns": values.MAPPING,
        "classes": values.Value(_classes),
        "max_length": values.integer(2),
        "group_by_length": values.FLAG,
        "size": values.integer(1),
        "labels": values.FLAG,
    }
    source, spec = _source(given, sources, others, "data")
    for owner, keys in _DATA_KEYS.items():
        if owner != source and (misplaced := keys & spec.keys() - _DATA_KEYS[source]):
            key = min(misplaced)
            raise ConfigError(
                f"data: {key!r} goes only with {owner!r}; remove it", path=("data", key)
            )
    for split in ("validation", "test"):
        if source != "train" and isinstance(spec.get(split), str):
            raise ConfigError(
                f"data: {split!r} can be a path only if 'train' is; give a share",
                path=("data", split),
            )
    for key, schemas in {
        "limit": dict.fromkeys(SPLITS, values.integer(1)),
        "columns": dict.fromkeys(["input", "pair", "label", "target"], values.Value(_header))
        | dict.fromkeys(["features", "ignore"], values.Value(_headers)),
    }.items():
        if key in spec:
            spec[key] = section(spec[key], schemas, ("data", key))
    for pair in (("label", "target"), ("features", "ignore")):
        if spec.get("columns", {}).keys() >= set(pair):
            raise ConfigError(
                f"data.columns: it has {listing(pair)}, but must have only one",
                path=("data", "columns", pair[1]),
            )

    defaults: Spec = {"batch_size": 128, "validation": 0.1}
    if source in ("train", "own_text"):
        defaults |= {"batch_size": 4 if is_plain_text(spec) else 32, "test": 0.1}
        if source == "train" and not is_plain_text(spec) and "labels" not in spec:
            defaults |= {"labels": False} if lacks_labels(spec) else {}
        if not has_labels(defaults | spec) and is_sound(Path(spec["train"])):
            defaults["batch_size"] = 2
    elif source == "name":
        defaults["shift"] = 0
        if spec["name"] != "digits":
            defaults["root"] = full_path(f"data/{spec['name']}", folder)
    return spec | defaults | spec  # the user's keys come first, and their values win


def _header(value: Any) -> Any:
    """Validate a column's name. Those that pandas makes up, such as 0, are numbers in YAML."""
    return str(value) if type(value) is int else values.TEXT.clean(value)


def _headers(value: Any) -> Any:
    return values.NAMES.clean(list(map(_header, value if isinstance(value, list) else [value])))


def _classes(value: Any) -> Any:
    """Validate `data.classes`: a list of distinct names, or a mapping from name to output index."""
    if isinstance(value, Mapping):
        return {str(name): values.integer(0).clean(index) for name, index in value.items()}
    names = values.NAMES.clean(value)
    if len(set(names)) < len(names):
        raise values.expected("a list that has each name once")
    return names
