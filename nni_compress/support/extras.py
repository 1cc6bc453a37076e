"""Optional dependencies, imported when first used."""

from __future__ import annotations

import importlib
from types import ModuleType

from nni_compress.errors import ConfigError


class MissingExtraError(ConfigError, ImportError):  # type: ignore[misc]  # both have a `path`
    """A feature needs a package that isn't installed."""


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise an error that says which pip extra installs it.

    Args:
        purpose: The feature that needs the module. The error message starts with it.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{purpose} needs {error.name!r}, which comes with nni_compress[{extra}]: "
            f'run `pip install ".[{extra}]"` in a clone of the project'
        ) from error
