"""How the package tells users about bad input."""

from __future__ import annotations

import difflib
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path

from schema import SchemaError

_PACKAGE = str(Path(__file__).parent)


class ConfigError(SchemaError, ValueError):
    """A config, an argument or a file is wrong. The message names the place and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(message)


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
    """Quote the first few names, and count the rest."""
    unique = list(dict.fromkeys(names))
    shown = ", ".join(map(repr, unique[:limit]))
    return shown if len(unique) <= limit else f"{shown} and {len(unique) - limit} more"


def warn(message: str) -> None:
    """Issue a `UserWarning` that points at the user's line, however deep the call."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
