"""Functions and classes that an experiment names as `module:attribute`."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from nni_compress.errors import ConfigError, suggest


def locate(module: str, folder: Path) -> str:
    """A module's file, if it is one in `folder` or is given as a path; otherwise its name."""
    if module.endswith(".py"):
        return str((folder / Path(module).expanduser()).resolve())
    file = folder / f"{module.replace('.', '/')}.py"
    return str(file.resolve()) if file.is_file() else module


def locate_attribute(reference: str, folder: Path) -> str:
    module, _, attribute = reference.rpartition(":")
    return f"{locate(module, folder)}:{attribute}"


def import_module(module: str) -> ModuleType:
    """Import what `locate` returned. The file can import its neighbours."""
    try:
        return _import_file(Path(module)) if module.endswith(".py") else _import_name(module)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"can't import {module!r}: there is no module {error.name!r}; install it, or put its "
            "file beside the experiment"
        ) from None


def _import_name(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ConfigError(f"{name!r} is neither a module's name nor the path of a .py file")
    return importlib.import_module(name)


def _import_file(file: Path) -> ModuleType:
    if not file.is_file():
        raise ConfigError(f"can't import {str(file)!r}: there is no such file")
    root, parts = file.parent, [file.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    if str(root) not in sys.path:
        sys.path.append(str(root))
    importlib.invalidate_caches()
    if all(part.isidentifier() for part in parts):
        found = sys.modules.get(parts[0]) or importlib.util.find_spec(parts[0])
        origin = getattr(found, "__file__", None) or getattr(found, "origin", None)
        if origin and root in Path(origin).resolve().parents[:2]:
            return importlib.import_module(".".join(parts))

    # Its own name is taken by another module.
    name = f"{file.stem}_{zlib.crc32(bytes(file)):08x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None  # noqa: PT018
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def import_attribute(reference: str) -> Any:
    name, _, attribute = reference.rpartition(":")
    module = import_module(name)
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        public = [key for key in vars(module) if not key.startswith("_")]
        raise ConfigError(f"{name!r} has no {attribute!r}; {suggest(attribute, public)}") from None


def import_function(reference: str) -> Any:
    if not callable(function := import_attribute(reference)):
        raise ConfigError(f"{reference!r} is a {type(function).__name__}, but must be a function")
    return function


def call(function: Any, name: str, *args: Any, arguments: Mapping[str, Any]) -> Any:
    """Call a function with arguments from a file, which may not be the ones that it takes."""
    if not callable(function):
        raise ConfigError(f"{name} is a {type(function).__name__}, but must be a function")
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **arguments)
    except TypeError as error:
        unknown = [key for key in arguments if key not in signature.parameters]
        if unknown:
            hint = suggest(unknown[0], list(signature.parameters)[len(args) :])
            raise ConfigError(
                f"{name} takes no {unknown[0]!r}; {hint}", path=(unknown[0],)
            ) from None
        raise ConfigError(f"{name} is {error}") from None
    return function(*args, **arguments)
