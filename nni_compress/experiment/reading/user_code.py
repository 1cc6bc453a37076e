"""Import and call the functions and classes that an experiment names as `module:attribute`."""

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
    """Return the absolute path of a module that is given as a `.py` path, or is a file in `folder`.

    Any other module is taken to be installed, and its name is returned unchanged.
    """
    if module.endswith(".py"):
        return str((folder / Path(module).expanduser()).resolve())
    file = folder / f"{module.replace('.', '/')}.py"
    return str(file.resolve()) if file.is_file() else module


def locate_attribute(reference: str, folder: Path) -> str:
    """Apply `locate` to the module of a `module:attribute` reference."""
    module, _, attribute = reference.rpartition(":")
    return f"{locate(module, folder)}:{attribute}"


def import_module(module: str) -> ModuleType:
    """Import a module by the name or the path that `locate` returned.

    For a path, the file's folder, or the folder that holds its top-level package, is added to
    `sys.path`. The file can therefore import the modules next to it.
    """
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


def package_of(file: Path) -> tuple[Path, list[str]]:
    """Return the folder from which a `.py` file is imported, and the parts of its module's name."""
    root, parts = file.parent, [file.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    return root, parts


def _import_file(file: Path) -> ModuleType:
    """Import a `.py` file, under its usual module name if that name leads to this file."""
    if not file.is_file():
        raise ConfigError(f"can't import {str(file)!r}: there is no such file")
    root, parts = package_of(file)
    if str(root) not in sys.path:
        sys.path.append(str(root))
    importlib.invalidate_caches()
    if all(part.isidentifier() for part in parts):
        found = sys.modules.get(parts[0]) or importlib.util.find_spec(parts[0])
        origin = getattr(found, "__file__", None) or getattr(found, "origin", None)
        if origin and root in Path(origin).resolve().parents[:2]:
            return importlib.import_module(".".join(parts))

    # The usual name belongs to another module, or isn't a valid module name. The file is imported
    # under a name that includes a hash of its path.
    name = f"{file.stem}_{zlib.crc32(bytes(file)):08x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None  # noqa: PT018
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def import_attribute(reference: str) -> Any:
    """Import and return what `module:attribute` refers to. The attribute may contain dots."""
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
    """Return `function(*args, **arguments)`, where `arguments` come from an experiment file.

    Arguments that don't fit the function's signature raise a `ConfigError`, whose message refers to
    the function as `name`.
    """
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
