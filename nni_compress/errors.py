"""How the package tells users about bad input."""

from __future__ import annotations

import contextlib
import difflib
import inspect
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from schema import SchemaError

# The keys and list indices that lead to a value, such as `("config_list", 0, "sparsity")`.
KeyPath = tuple[str | int, ...]

_NOT_USERS = str(Path(__file__).parent), contextlib.__file__  # decorators run in the latter


class ConfigError(SchemaError, ValueError):
    """A config, an argument or a file is wrong. The message names the place and the remedy.

    Attributes:
        path: The keys and list indices that lead to the wrong value, such as
            `("config_list", 0, "sparsity")`. It is empty if no single key is at fault.
    """

    path: KeyPath = ()

    def __init__(self, message: str, *, path: KeyPath = ()) -> None:
        super().__init__(message)
        self.path = path


def format_path(path: KeyPath) -> str:
    """Write a path as users do: `config_list[0]` as in Python, and else `stages.0.train`."""
    if len(path) == 2 and path[0] == "config_list":
        return f"config_list[{path[1]}]"
    return ".".join(map(str, path))


@contextlib.contextmanager
def inside(*path: str | int, label: str | None = None) -> Iterator[None]:
    """Put `path` in front of the message and the path of any `ConfigError` in the block.

    Args:
        label: What the message calls the place, if `format_path` doesn't suit it.
    """
    try:
        yield
    except ConfigError as error:
        message = f"{label or format_path(path)}: {error}"
        raise type(error)(message, path=(*path, *error.path)) from None


def suggest(word: object, choices: Iterable[str]) -> str:
    """End a message about an unknown `word` with its nearest spelling, or else with the choices."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(word).lower(), by_lowercase, n=1, cutoff=0.5)
    if nearest:
        return f"did you mean {by_lowercase[nearest[0]]!r}?"
    if not by_lowercase:
        return "there are none to choose from"
    return f"choose from {listing(by_lowercase.values(), limit=12)}"


def listing(names: Iterable[str], limit: int = 5) -> str:
    """Quote the first few names for a message, and say how many more there are."""
    unique = list(dict.fromkeys(names))
    shown = ", ".join(map(repr, unique[:limit]))
    return shown if len(unique) <= limit else f"{shown} and {len(unique) - limit} more"


def warn(message: str) -> None:
    """Issue a `UserWarning` that points at the user's own line, however deep the call is.

    It counts this package's frames on the call stack. `warnings.warn` can do that itself only from
    Python 3.12 on.
    """
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_code.co_filename.startswith(_NOT_USERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
