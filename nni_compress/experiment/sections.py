"""What the checks of all parts of an experiment file share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nni_compress.config import values
from nni_compress.errors import KeyPath
from nni_compress.experiment import user_code

Spec = dict[str, Any]


def without_empty(section: Any) -> Any:
    """A key that is left empty, or set to null, isn't set."""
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
    return str((folder / Path(text).expanduser()).resolve())


def path_in(folder: Path) -> values.Value:
    return values.Value(lambda value: full_path(values.TEXT.clean(value), folder))


def reference_in(folder: Path, names: Sequence[str] = ()) -> values.Value:
    """`module:name`, with the full path of a module in `folder`; or one of some plain names."""

    def clean(value: Any) -> str:
        if isinstance(value, str) and all(value.rpartition(":")):
            return user_code.locate_attribute(value, folder)
        if names:
            return str(values.one_of(names).clean(value))
        raise values.expected("of the form module:function, such as my_models:build")

    return values.Value(clean)
