"""Helpers for validating the sections of an experiment file.

A *section* is one mapping in the file, such as `model:`, `data:` or the settings of a stage.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nni_compress.config import values
from nni_compress.errors import KeyPath
from nni_compress.experiment.reading import user_code

Spec = dict[str, Any]
COSTS = ("params", "nonzeros", "macs", "bytes", "latency_ms")


def without_empty(section: Any) -> Any:
    """Return a mapping without its empty or null keys, which count as unset.

    Anything other than a mapping is returned as it is.
    """
    if not isinstance(section, Mapping):
        return section
    return {key: value for key, value in section.items() if value is not None}


def section(
    given: Any,
    keys: Mapping[str, Any],
    path: KeyPath,
    required: Sequence[str] = (),
    *,
    name: str | None = None,
) -> Spec:
    """Validate the mapping at `path`, and return a cleaned copy without its empty keys."""
    return values.check_mapping(without_empty(given), keys, path, required, name=name)


def full_path(text: str, folder: Path) -> str:
    """Return `text` as an absolute path, with `~` expanded. A relative path starts at `folder`."""
    return str((folder / Path(text).expanduser()).resolve())


def path_in(folder: Path) -> values.Value:
    """Return a validator that takes a path relative to `folder`, and makes it absolute."""
    return values.Value(lambda value: full_path(values.TEXT.clean(value), folder))


def reference_in(folder: Path, names: Sequence[str] = ()) -> values.Value:
    """Return a validator that accepts a `module:name` reference, or one of the built-in `names`.

    If the module is a file in `folder` or is given as a path, it is replaced by its absolute path.
    """

    def clean(value: Any) -> str:
        if isinstance(value, str) and all(value.rpartition(":")):
            return user_code.locate_attribute(value, folder)
        if names:
            return str(values.one_of(names).clean(value))
        raise values.expected("of the form module:function, such as my_models:build")

    return values.Value(clean)
