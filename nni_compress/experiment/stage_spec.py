"""The keys of each kind of stage. What needs the model is checked when the stage is made."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nni_compress.config import values
from nni_compress.errors import ConfigError
from nni_compress.experiment import user_code
from nni_compress.experiment.sections import Spec, inside, reference_in, section, without_empty
from nni_compress.search.auto import KINDS, check_goal

# Keys of a prune stage that go to the pruner as they are, and that it checks itself.
PRUNER_ARGUMENTS = (
    *("pruning_algorithm", "masker_args", "global_sort", "round_to", "seed"),
    *("statistics_batch_num", "activation", "regrow", "schedule", "penalty", "reset_weights"),
)
_CUTS = {"prune", "shrink", "auto"}
_ENTRIES = values.Value(lambda given: [given] if isinstance(given, Mapping) else given)


def check_stages(stages: Sequence[Any], folder: Path) -> list[Spec]:
    checked: list[Spec] = []
    for index, given in enumerate(stages):
        place, stage = f"stages.{index}", {given: None} if isinstance(given, str) else given
        stage = values.check_mapping(stage, dict.fromkeys(_CHECKS, object), place)
        if len(stage) != 1:
            raise ConfigError(
                f"{place} has {list(stage)}, but must be exactly one of {list(_CHECKS)}; start "
                "each stage with a dash, and indent its settings under it"
            )
        if checked and "compile_sparse" in checked[-1]:
            raise ConfigError(
                f"{place} follows compile_sparse, which is for inference; put that last"
            )
        ((kind, settings),) = stage.items()
        settings = _CHECKS[kind]({} if settings is None else settings, f"{place}.{kind}", folder)
        checked.append({kind: settings})
        if "distill" in settings and not any(_CUTS & each.keys() for each in checked):
            raise ConfigError(
                f"{place}.{kind}: 'distill' needs an earlier stage that cuts; remove it"
            )
    return checked


def _train(given: Any, place: str, folder: Path) -> Spec:
    keys = dict.fromkeys(["optimizer", "scheduler"], object) | {
        "epochs": values.integer(0),
        "label_smoothing": values.SHARE,
        "precision": values.one_of(["fp32", "bf16", "fp16"]),
        "distill": values.instance((bool, Mapping), "true, false, or a mapping of settings"),
    }
    spec = section(given, keys, place, ["epochs"])
    spec["optimizer"] = _named(spec.get("optimizer", {}), "AdamW", f"{place}.optimizer", folder)
    if "scheduler" in spec:
        spec["scheduler"] = _named(spec["scheduler"], None, f"{place}.scheduler", folder)
    if (distill := spec.pop("distill", False)) is not False:
        schemas = {"weight": values.SHARE, "temperature": values.number(0, inclusive=False)}
        own = section({} if distill is True else distill, schemas, f"{place}.distill")
        spec["distill"] = {"weight": 0.5, "temperature": 2.0} | own
    return spec


def _named(given: Any, default: str | None, place: str, folder: Path) -> Spec:
    """A class's `name` and its arguments, which are checked when it is built."""
    settings = {"name": given} if isinstance(given, str) else given
    spec: Spec = {"name": default} | without_empty(values.check(settings, values.MAPPING, place))
    values.check(spec["name"], values.TEXT, f"{place}: 'name'")
    if "lr_lambda" in spec:
        spec["lr_lambda"] = values.check(
            spec["lr_lambda"], reference_in(folder), f"{place}: 'lr_lambda'"
        )
    if "schedulers" in spec:
        parts = values.check(
            spec["schedulers"], values.instance(list, "a list"), f"{place}: 'schedulers'"
        )
        spec["schedulers"] = [
            _named(p, None, f"{place}.schedulers.{i}", folder) for i, p in enumerate(parts)
        ]
    return spec


def _prune(given: Any, place: str, folder: Path) -> Spec:
    keys: Spec = dict.fromkeys(["train", "pretrain", *PRUNER_ARGUMENTS], object) | {
        "config_list": _ENTRIES,
        "pruner": values.TEXT,
        "schedule": reference_in(folder),
        "calibration": values.integer(1),
    }
    spec: Spec = {"pruner": "oneshot"} | section(given, keys, place, ["config_list"])
    for key in spec.keys() & {"pretrain", "train"}:
        spec[key] = _train(spec[key], f"{place}.{key}", folder)
    for key in ("pruner", "pruning_algorithm"):
        if isinstance(spec.get(key), str) and ":" in spec[key]:
            spec[key] = user_code.locate_attribute(spec[key], folder)
    return spec


def _auto(given: Any, place: str, folder: Path) -> Spec:
    keys: Spec = dict.fromkeys([*KINDS, "max_drop", "round_to"], object)
    spec = section(given, keys | {"config_list": _ENTRIES, "calibration": values.integer(1)}, place)
    with inside(place):
        check_goal(
            {kind: spec.get(kind) for kind in KINDS}, spec.get("max_drop"), spec.get("round_to")
        )
    return {"calibration": 8} | spec


def _recover(given: Any, place: str, folder: Path) -> Spec:
    keys = {"calibration": values.integer(1), "steps": values.integer(0)}
    return {"calibration": 16, "steps": 0} | section(given, keys, place)


_CHECKS: dict[str, Callable[[Any, str, Path], Spec]] = {
    "train": _train,
    "prune": _prune,
    "auto": _auto,
    "shrink": lambda given, place, _: section(given, {"exact": values.FLAG}, place),
    "recover": _recover,
    "compile_sparse": lambda given, place, _: section(given, {}, place),
}
