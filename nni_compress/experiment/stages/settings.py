"""Validate the settings of each kind of stage, as far as is possible without the model.

The checks that need the model are made when the stage is built, in `stages/`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nni_compress.config import values
from nni_compress.errors import ConfigError, KeyPath, format_path, inside
from nni_compress.experiment.reading import user_code
from nni_compress.experiment.reading.sections import Spec, reference_in, section, without_empty
from nni_compress.quantizers.quantize import ACTIVATIONS
from nni_compress.quantizers.targets import BITS, FORMAT, GROUP_SIZE
from nni_compress.runtimes import RUNTIMES
from nni_compress.search.goal import KEYS, check_goal

# The keys of a prune stage that are passed on to the pruner, which validates them itself.
PRUNER_ARGUMENTS = (
    *("pruning_algorithm", "masker_args", "global_sort", "round_to", "seed"),
    *("statistics_batch_num", "activation", "regrow", "schedule", "penalty", "reset_weights"),
)
_CUTS = {"prune", "shrink", "auto"}  # the stages that remove weights
# A `config_list` with a single entry may be written without a list around it.
_ENTRIES = values.Value(lambda given: [given] if isinstance(given, Mapping) else given)


def check_stages(stages: Sequence[Any], folder: Path) -> list[Spec]:
    """Validate the `stages:` list, and return each stage as `{kind: settings}`, with defaults."""
    checked: list[Spec] = []
    for index, given in enumerate(stages):
        path, stage = ("stages", index), {given: None} if isinstance(given, str) else given
        place = format_path(path)
        stage = values.check_mapping(stage, dict.fromkeys(_CHECKS, object), path)
        if len(stage) != 1:
            raise ConfigError(
                f"{place} has {list(stage)}, but must be exactly one of {list(_CHECKS)}; start "
                "each stage with a dash, and indent its settings under it",
                path=path,
            )
        if checked and not _may_follow(stage, checked[-1]):
            (last,) = checked[-1]
            raise ConfigError(
                f"{place} follows {last}, which is for inference; put that last", path=path
            )
        ((kind, settings),) = stage.items()
        settings = _CHECKS[kind]({} if settings is None else settings, (*path, kind), folder)
        checked.append({kind: settings})
        if "distill" in settings and not any(_CUTS & each.keys() for each in checked):
            raise ConfigError(
                f"{place}.{kind}: 'distill' needs an earlier stage that cuts; remove it",
                path=(*path, kind, "distill"),
            )
    return checked


def is_quantizing(stage: Spec) -> bool:
    """Tell whether a validated stage leaves a model that holds integers."""
    ((kind, settings),) = stage.items()
    return kind in ("quantize", "qat") or (
        kind == "auto" and "quantize" in check_goal(settings).methods
    )


def is_for_text(stage: Spec) -> bool:
    """Tell whether a validated stage is for a runtime that runs only language models."""
    return RUNTIMES[runtime_of(stage)].runs_text


def runtime_of(stage: Spec) -> str:
    ((_, settings),) = stage.items()
    return str(settings.get("runtime", "torch"))


def check_exported_stages(stages: Sequence[Spec], formats: Sequence[str]) -> None:
    """Refuse now what would otherwise fail at the end of the run."""
    for index, stage in enumerate(stages):
        if not is_quantizing(stage):
            continue
        runtime = runtime_of(stage)
        if "gguf" in formats and runtime != "llama.cpp":
            raise ConfigError(
                f"stages.{index}: export: gguf needs its own formats; give this stage "
                "runtime: llama.cpp",
                path=("stages", index),
            )
        own = {"llama.cpp": "gguf", "vllm": "pretrained"}.get(runtime)
        if own and (other := set(formats) - {own, "safetensors"}):
            raise ConfigError(
                f"export: {min(other)} can't hold {runtime}'s formats; use {own}", path=("export",)
            )


def check_unlabelled_stages(stages: Sequence[Spec]) -> None:
    for index, (kind, settings) in enumerate(next(iter(each.items())) for each in stages):
        if kind == "train" or settings.keys() & {"train", "pretrain"}:
            raise ConfigError(
                f"stages.{index}: training needs labels, and the data has none; put images in a "
                "subfolder for each class, or use recover, which distils",
                path=("stages", index),
            )


def _may_follow(stage: Spec, before: Spec) -> bool:
    """A quantised model can only be compiled, and a compiled one is final."""
    return "compile_sparse" in stage if is_quantizing(before) else "compile_sparse" not in before


def check_offloaded_stages(stages: Sequence[Spec]) -> None:
    """Refuse what can't be done block by block."""
    if not stages:
        raise ConfigError("an offloaded model needs a prune or a quantize stage", path=("stages",))
    for index, (kind, settings) in enumerate(next(iter(each.items())) for each in stages):
        allowed = {"pruner", "config_list", "pruning_algorithm", "calibration"}
        is_plain = kind == "prune" and settings["pruner"] == "oneshot" and allowed >= {*settings}
        goal = check_goal(settings) if kind == "auto" else None
        is_search = goal is not None and not goal.needs_whole_model
        if kind != "quantize" and not (is_plain or is_search):
            raise ConfigError(
                f"stages.{index}: an offloaded model can only be quantised, searched for bytes, "
                "params or macs, or pruned with a config_list, a pruning_algorithm and a "
                "calibration; remove model.offload",
                path=("stages", index),
            )


def _train(given: Any, path: KeyPath, folder: Path) -> Spec:
    keys = dict.fromkeys(["optimizer", "scheduler"], object) | {
        "epochs": values.integer(0),
        "steps_per_epoch": values.integer(1),
        "label_smoothing": values.SHARE,
        "precision": values.one_of(["fp32", "bf16", "fp16"]),
        "distill": values.instance((bool, Mapping), "true, false, or a mapping of settings"),
    }
    spec = section(given, keys, path, ["epochs"])
    spec["optimizer"] = _named(spec.get("optimizer", {}), "AdamW", (*path, "optimizer"), folder)
    if "scheduler" in spec:
        spec["scheduler"] = _named(spec["scheduler"], None, (*path, "scheduler"), folder)
    if (distill := spec.pop("distill", False)) is not False:
        positive = values.number(0, inclusive=False)
        schemas = {"weight": values.SHARE, "temperature": positive, "hidden": positive}
        own = section({} if distill is True else distill, schemas, (*path, "distill"))
        spec["distill"] = {"weight": 0.5, "temperature": 2.0} | own
    return spec


def _named(given: Any, default: str | None, path: KeyPath, folder: Path) -> Spec:
    """Validate an optimizer or a scheduler, given as a class name or as a `name` with arguments.

    Most of the arguments are checked only later, when the class is instantiated.
    """
    settings = {"name": given} if isinstance(given, str) else given
    spec: Spec = {"name": default} | without_empty(values.check(settings, values.MAPPING, *path))
    schemas = {
        "name": values.TEXT,
        "lr_lambda": reference_in(folder),
        "schedulers": values.instance(list, "a list"),
    }
    with inside(*path):
        spec |= {key: values.check_key(spec, key, schemas[key]) for key in schemas if key in spec}
    if "schedulers" in spec:
        spec["schedulers"] = [
            _named(part, None, (*path, "schedulers", index), folder)
            for index, part in enumerate(spec["schedulers"])
        ]
    return spec


def _prune(given: Any, path: KeyPath, folder: Path) -> Spec:
    keys: Spec = dict.fromkeys(["train", "pretrain", *PRUNER_ARGUMENTS], object) | {
        "config_list": _ENTRIES,
        "pruner": values.TEXT,
        "schedule": reference_in(folder),
        "calibration": values.integer(1),
    }
    spec: Spec = {"pruner": "oneshot"} | section(given, keys, path, ["config_list"])
    for key in spec.keys() & {"pretrain", "train"}:
        spec[key] = _train(spec[key], (*path, key), folder)
    for key in ("pruner", "pruning_algorithm"):
        if isinstance(spec.get(key), str) and ":" in spec[key]:
            spec[key] = user_code.locate_attribute(spec[key], folder)
    return spec


def _auto(given: Any, path: KeyPath, folder: Path) -> Spec:
    keys: Spec = dict.fromkeys(KEYS, object)
    keys |= {"config_list": _ENTRIES, "calibration": values.integer(1), "uniform": values.FLAG}
    keys["own_text"] = values.integer(0)
    spec = section(given, keys, path)
    with inside(*path):
        check_goal(spec)
    return {"calibration": 8} | spec


def _quantize(given: Any, path: KeyPath, folder: Path) -> Spec:
    keys = {"bits": BITS, "group_size": GROUP_SIZE, "algorithm": values.TEXT}
    keys |= {"config_list": _ENTRIES, "calibration": values.integer(1)}
    keys |= {"format": FORMAT, "runtime": values.one_of(RUNTIMES), "own_text": values.integer(0)}
    keys["symmetric"] = values.FLAG
    spec = section(given, keys | {"activations": values.one_of([*ACTIVATIONS, "float"])}, path)
    with inside(*path):
        RUNTIMES[spec.get("runtime", "torch")].find_formats(spec.get("bits", 8), spec.get("format"))
    if ":" in spec.get("algorithm", ""):
        spec["algorithm"] = user_code.locate_attribute(spec["algorithm"], folder)
    return {"calibration": 8} | spec


def _qat(given: Any, path: KeyPath, folder: Path) -> Spec:
    spec = section(given, {"config_list": _ENTRIES, "train": object}, path, ["train"])
    spec["train"] = _train(spec["train"], (*path, "train"), folder)
    return {"config_list": [{"op_types": ["default"]}]} | spec


def _recover(given: Any, path: KeyPath, folder: Path) -> Spec:
    keys = {"calibration": values.integer(1), "steps": values.integer(0)}
    return {"calibration": 16, "steps": 0} | section(given, keys, path)


_CHECKS: dict[str, Callable[[Any, KeyPath, Path], Spec]] = {
    "train": _train,
    "prune": _prune,
    "auto": _auto,
    "shrink": lambda given, path, _: section(given, {"exact": values.FLAG}, path),
    "recover": _recover,
    "quantize": _quantize,
    "qat": _qat,
    "compile_sparse": lambda given, path, _: section(given, {}, path),
}
