"""What the checks of all parts of an experiment file share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nni_compress.config import values
from nni_compress.errors import ConfigError
from nni_compress.experiment import user_code

Spec = dict[str, Any]


@contextmanager
def inside(place: str) -> Iterator[None]:
    """Add a place in the file to the errors of a block."""
    try:
        yield
    except ConfigError as error:
        raise type(error)(f"{place}: {error}") from None


def without_empty(section: Any) -> Any:
    """A key that is left empty, or set to null, isn't set."""
    if not isinstance(section, Mapping):
        return section
    return {key: value for key, value in section.items() if value is not None}


def section(given: Any, keys: Mapping[str, Any], place: str, required: Sequence[str] = ()) -> Spec:
    return values.check_mapping(without_empty(given), keys, place, required)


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
