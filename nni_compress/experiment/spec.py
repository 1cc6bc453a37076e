"""The keys of an experiment file. Loading checks them, and fills in defaults and full paths."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nni_compress.config import values
from nni_compress.errors import ConfigError
from nni_compress.experiment import user_code, yaml_file
from nni_compress.experiment.data import DATASETS
from nni_compress.experiment.models import MODELS
from nni_compress.experiment.overrides import apply_override

VERSION = 1
Spec = dict[str, Any]

# Keys of a prune stage that go to the pruner as they are, and that it checks itself.
PRUNER_ARGUMENTS = (
    *("pruning_algorithm", "masker_args", "global_sort", "round_to", "seed"),
    *("statistics_batch_num", "activation", "regrow", "schedule", "penalty", "reset_weights"),
)


@contextmanager
def inside(place: str) -> Iterator[None]:
    """Add a place in the file to the errors of a block."""
    try:
        yield
    except ConfigError as error:
        raise type(error)(f"{place}: {error}") from None


def load_experiment(path: Path, overrides: Sequence[str] = ()) -> Spec:
    """Read and check a file. The result, written out, is a file that means the same anywhere."""
    document = yaml_file.read(path)
    if not isinstance(document, dict):
        raise ConfigError(
            f"{path} must be a mapping with model, data and stages; `nni-compress init` writes one"
        )
    for override in overrides:
        document = apply_override(document, override)
    with inside(str(path)):
        return _Checker(path.resolve().parent).experiment(document)


def _reference(value: Any) -> str:
    if isinstance(value, str) and all(value.rpartition(":")):
        return value
    raise values.expected("of the form module:function, such as my_models:build")


def _without_empty(section: Any) -> Any:
    """A key that is left empty, or set to null, isn't set."""
    if not isinstance(section, Mapping):
        return section
    return {key: value for key, value in section.items() if value is not None}


class _Checker:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def experiment(self, document: Any) -> Spec:
        version = document.get("version", VERSION)
        if version != VERSION:
            raise ConfigError(
                f"'version' is {version!r}, and this release reads version {VERSION}; "
                "upgrade nni_compress"
            )
        keys = {
            "version": object,
            "seed": values.SEED,
            "device": values.TEXT,
            "imports": values.NAMES,
            "model": object,
            "data": object,
            "stages": values.instance(list, "a list, with a dash before each stage"),
            "export": values.NAMES,
        }
        given = self.section(document, keys, "the experiment", ["model", "data", "stages"])
        spec: Spec = {"version": VERSION, "seed": 0, "device": "auto"} | given
        for name in spec.setdefault("export", ["safetensors"]):
            values.check(name, values.one_of(["safetensors", "onnx"]), "a format in 'export'")
        if "imports" in spec:
            spec["imports"] = [user_code.locate(name, self.folder) for name in spec["imports"]]
        return spec | {
            "model": self.model(spec["model"]),
            "data": self.data(spec["data"]),
            "stages": [self.stage(s, f"stages.{i}") for i, s in enumerate(spec["stages"])],
        }

    def section(
        self, given: Any, keys: Mapping[str, Any], place: str, required: Sequence[str] = ()
    ) -> Spec:
        return values.check_mapping(_without_empty(given), keys, place, required)

    def source(self, given: Any, names: Sequence[str], keys: Spec, place: str) -> Spec:
        """A section that has either a built-in `name`, or a `factory`."""
        keys = {"name": values.one_of(names), "factory": values.Value(_reference)} | keys
        spec = self.section({"name": given} if isinstance(given, str) else given, keys, place)
        if ("name" in spec) == ("factory" in spec):
            raise ConfigError(f"{place}: give either 'name' ({', '.join(names)}) or 'factory'")
        if "factory" in spec:
            spec["factory"] = user_code.locate_attribute(spec["factory"], self.folder)
        return spec

    def path(self, text: str) -> str:
        return str((self.folder / Path(text).expanduser()).resolve())

    def model(self, given: Any) -> Spec:
        keys = {"args": values.MAPPING, "checkpoint": values.TEXT}
        spec = self.source(given, list(MODELS), keys, "model")
        if "checkpoint" in spec:
            spec["checkpoint"] = self.path(spec["checkpoint"])
        return spec

    def data(self, given: Any) -> Spec:
        keys = {
            "args": values.MAPPING,
            "root": values.TEXT,
            "batch_size": values.integer(1),
            "validation": values.SHARE,
            "shift": values.integer(0),
        }
        spec = self.source(given, DATASETS, keys, "data")
        defaults: Spec = {"batch_size": 128, "validation": 0.1}
        if "name" in spec:
            defaults["shift"] = 0
            if spec["name"] != "digits":
                spec["root"] = self.path(spec.get("root", f"data/{spec['name']}"))
        unused = {"root", "shift"} if "factory" in spec else {"args"}
        for key in sorted(unused & spec.keys()):
            owner = "built-in data" if "factory" in spec else "a factory"
            raise ConfigError(f"data: {key!r} is only for {owner}; remove it")
        return spec | defaults | spec

    def stage(self, given: Any, place: str) -> Spec:
        checks = {
            "train": self.train,
            "prune": self.prune,
            "shrink": self.shrink,
            "recover": self.recover,
        }
        stage = {given: None} if isinstance(given, str) else given
        stage = values.check_mapping(stage, dict.fromkeys(checks, object), place)
        if len(stage) != 1:
            raise ConfigError(
                f"{place} has {list(stage)}, but must be exactly one of {list(checks)}; start "
                "each stage with a dash, and indent its settings under it"
            )
        ((kind, settings),) = stage.items()
        return {kind: checks[kind]({} if settings is None else settings, f"{place}.{kind}")}

    def train(self, given: Any, place: str) -> Spec:
        keys = {
            "epochs": values.integer(0),
            "optimizer": object,
            "scheduler": object,
            "label_smoothing": values.SHARE,
        }
        spec = self.section(given, keys, place, ["epochs"])
        spec["optimizer"] = self.named(spec.get("optimizer", {}), "AdamW", f"{place}.optimizer")
        if "scheduler" in spec:
            spec["scheduler"] = self.named(spec["scheduler"], None, f"{place}.scheduler")
        return spec

    def shrink(self, given: Any, place: str) -> Spec:
        return self.section(given, {"exact": values.FLAG}, place)

    def recover(self, given: Any, place: str) -> Spec:
        keys = {"calibration": values.integer(1), "steps": values.integer(0)}
        return {"calibration": 16, "steps": 0} | self.section(given, keys, place)

    def named(self, given: Any, default: str | None, place: str) -> Spec:
        """A class's `name` and its arguments, which are checked when it is built."""
        settings = {"name": given} if isinstance(given, str) else given
        spec = {"name": default} | _without_empty(values.check(settings, values.MAPPING, place))
        values.check(spec["name"], values.TEXT, f"{place}: 'name'")
        return spec  # type: ignore[no-any-return]

    def prune(self, given: Any, place: str) -> Spec:
        keys = dict.fromkeys(["config_list", "train", "pretrain", *PRUNER_ARGUMENTS], object) | {
            "pruner": values.TEXT,
            "schedule": values.Value(_reference),
            "calibration": values.integer(1),
        }
        spec = {"pruner": "oneshot"} | self.section(given, keys, place, ["config_list"])
        for key in ("pretrain", "train"):
            if key in spec:
                spec[key] = self.train(spec[key], f"{place}.{key}")
        for key in ("pruner", "pruning_algorithm", "schedule"):
            if isinstance(spec.get(key), str) and ":" in spec[key]:
                spec[key] = user_code.locate_attribute(spec[key], self.folder)
        return spec
