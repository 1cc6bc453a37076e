"""Validate a `search:` section, and turn its search space into experiments for single trials.

The *space* maps dotted keys of the experiment, such as `stages.0.train.epochs`, to *dimensions*. A
dimension is a list of choices, or a range from `low` to `high`. A trial's *settings* are one value
for each of those keys.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from nni_compress.config import values
from nni_compress.errors import ConfigError, inside
from nni_compress.experiment.exports import EXPORT_KEYS
from nni_compress.experiment.reading.overrides import with_value
from nni_compress.experiment.reading.sections import COSTS, Spec, full_path, section
from nni_compress.experiment.spec import check_spec

_Checked = TypeVar("_Checked")
_SQLITE = "sqlite:///"
_FIXED = ("search", "metric", "higher_is_better", "export", "version")  # a search can't vary these


def check_search(document: Spec, folder: Path) -> Spec:
    """Validate an experiment that has a `search:` section, and return its spec.

    Outside `search`, the keys that vary are set to the first valid settings that were tried.
    """
    keys = {
        "space": values.MAPPING,
        "trials": values.integer(1),
        "cost": values.one_of(COSTS),
        "storage": values.TEXT,
        "name": values.TEXT,
        "heartbeat": values.integer(1),
    }
    search: Spec = {"trials": 20, "heartbeat": 10} | section(
        document["search"], keys, ("search",), ["space"]
    )
    if not search["space"]:
        raise ConfigError(
            "search: 'space' is empty; add a key, as in {seed: [0, 1, 2]}", path=("search", "space")
        )
    search["space"] = {
        str(key): _dimension(str(key), given) for key, given in search["space"].items()
    }
    storage = search.get("storage", "://")  # the default counts as a URL, and so is skipped
    if "://" not in storage:
        search["storage"] = sqlite_url(full_path(storage, folder))
    elif parts := sqlite_parts(storage):
        search["storage"] = sqlite_url(full_path(parts[0], folder)) + parts[1]
    spec = first_valid(document | {"search": search}, lambda each: check_spec(each, folder))
    for key, dimension in search["space"].items():
        if isinstance(dimension, list):
            dimension[:] = [_resolved(spec, key, choice, folder) for choice in dimension]
    return spec | {"search": search}


def sqlite_url(path: str) -> str:
    """Return the URL of an SQLite file. Only what would be misread in a URL is escaped."""
    return _SQLITE + re.sub(r"\?|%(?=[0-9a-fA-F]{2})", lambda match: quote(match[0]), path)


def sqlite_parts(url: str) -> tuple[str, str] | None:
    """Return the path and the `?options` of an SQLite file's URL, or None for any other URL."""
    path, mark, options = url.removeprefix(_SQLITE).partition("?")
    return (unquote(path), mark + options) if url.startswith(_SQLITE) else None


def _dimension(key: str, given: Any) -> Any:
    """Validate and return what one key varies over: a list of choices, or a range."""
    path, place = ("search", "space", key), f"search.space: {key!r}"
    if key.partition(".")[0] in _FIXED or key in ("data.validation", "data.test"):
        raise ConfigError(
            f"{place} can't vary, since trials must be comparable; remove it", path=path
        )
    if isinstance(given, list) and given:
        return list(given)
    if not isinstance(given, Mapping):
        raise ConfigError(
            f"{place} is {given!r:.60}, but must be a list, or have 'low' and 'high'", path=path
        )
    number = values.instance((int, float), "a number")
    keys = {"low": number, "high": number, "step": number, "log": values.FLAG}
    span = section(given, keys, path, ["low", "high"], name=place)
    if span["low"] > span["high"] or span.get("step", 1) <= 0:
        raise ConfigError(f"{place} needs 'low' at most 'high', and a 'step' above 0", path=path)
    if span.get("log") and (span["low"] <= 0 or "step" in span):
        raise ConfigError(f"{place} has 'log', which needs 'low' above 0 and no 'step'", path=path)
    return span


def _resolved(spec: Spec, key: str, choice: Any, folder: Path) -> Any:
    """Return one choice for `key`, with its paths made absolute.

    An invalid choice is returned unchanged, and the trials that draw it will fail.
    """

    def read_from(start: Path) -> Any:
        value: Any = check_spec(with_settings(spec, {key: choice}), start)
        for part in key.split("."):
            value = value[int(part) if isinstance(value, list) else part]
        return value

    try:
        value = read_from(folder)
        has_paths = str(folder) in str(value) or value != read_from(folder / "elsewhere")
    except (ConfigError, KeyError):
        return choice
    return value if has_paths else choice


def with_settings(spec: Spec, settings: Mapping[str, Any]) -> Spec:
    """Return the experiment of one trial: `spec` with `settings` applied, and without `search`."""
    document = {key: value for key, value in spec.items() if key != "search"}
    for key, value in settings.items():
        with inside("search", "space", key, label=f"search.space: {key!r}"):
            document = with_value(document, key.split("."), value)
    return document


def corners(space: Mapping[str, Any]) -> Iterator[Spec]:
    """Yield a few settings that together use every choice, and both ends of every range.

    They are the first value of every key, then each change of a single key from those, and finally
    the last value of every key.
    """
    options = {k: d if isinstance(d, list) else [d["low"], d["high"]] for k, d in space.items()}
    first = {key: choices[0] for key, choices in options.items()}
    yield first
    yield from (first | {key: choice} for key, choices in options.items() for choice in choices[1:])
    yield {key: choices[-1] for key, choices in options.items()}


def first_valid(spec: Spec, check: Callable[[Spec], _Checked]) -> _Checked:
    """Call `check` on the experiment with several settings, and return the first successful result.

    A search space may contain some invalid combinations. But if every one that is tried raises a
    `ConfigError`, the file itself is taken to be wrong, and the first error is raised.
    """
    errors = []
    for settings in corners(spec["search"]["space"]):
        try:
            return check(with_settings(spec, settings))
        except ConfigError as error:
            errors.append(error)
    raise errors[0]


def draw(trial: Any, space: Mapping[str, Any]) -> Spec:
    """Ask an Optuna trial for a value of each key."""
    settings = {}
    for key, dimension in space.items():
        if isinstance(dimension, list):  # choices go as JSON: Optuna can't store lists or mappings
            settings[key] = json.loads(
                trial.suggest_categorical(key, list(map(json.dumps, dimension)))
            )
        elif all(isinstance(value, int) for value in dimension.values()):
            settings[key] = trial.suggest_int(key, **dimension)
        else:
            settings[key] = float(f"{trial.suggest_float(key, **dimension):.12g}")
    return settings


def fingerprint(spec: Spec) -> str:
    """Return a hash that is the same for searches whose trials can be compared.

    It leaves out `device`, `export`, and all of `search` except `space` and `cost`. Only the last
    component of an absolute path counts, so that machines which keep the files in different folders
    get the same hash. What the files hold is compared when the study is opened.
    """

    def portable(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {str(key): portable(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(portable, value))
        return (
            PurePath(value).name
            if isinstance(value, str) and PurePath(value).is_absolute()
            else value
        )

    search = {key: spec["search"].get(key) for key in ("space", "cost")}
    own = {key: value for key, value in spec.items() if key not in ("device", *EXPORT_KEYS)}
    text = json.dumps(portable(own | {"search": search}), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]
