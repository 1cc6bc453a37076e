"""Validate single values and mappings, with errors that say what was expected.

A *schema* here is a `Value`, or anything else that the `schema` package accepts. To *clean* a value
is to check it and return it in a standard form, such as `["fc"]` for the name `"fc"`.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from schema import Schema, SchemaError, Use

from nni_compress.errors import ConfigError, KeyPath, format_path, inside, suggest


class _ExpectedError(SchemaError):
    """A value is wrong. The message completes the sentence "x is 5, but must be ..."."""


class Value(Use):
    """A schema made from a function, which returns the clean value or raises `expected(...)`."""

    def __init__(self, clean: Callable[[Any], Any]) -> None:
        super().__init__(clean)
        self.clean = clean


def expected(description: str) -> SchemaError:
    """Return the error for a `Value` to raise. `description` follows the words "but must be"."""
    return _ExpectedError(description)


def check(value: Any, schema: Any, *path: str | int, name: str | None = None) -> Any:
    """Validate one value against any schema, and return it cleaned.

    Args:
        path: The name of the argument, or the keys that lead to the value.
        name: What the error message calls the value. The default is its path.
    """
    try:
        return schema.clean(value) if isinstance(schema, Value) else Schema(schema).validate(value)
    except _ExpectedError as error:
        problem = f"but must be {error}"
    except ConfigError:
        raise
    except SchemaError as error:
        problem = f"which isn't valid: {str(error).splitlines()[-1]}"
    raise ConfigError(f"{name or format_path(path)} is {value!r:.80}, {problem}", path=path)


def check_mapping(
    mapping: Any,
    schemas: Mapping[str, Any],
    path: KeyPath,
    required: Collection[str] = (),
    *,
    name: str | None = None,
) -> dict[str, Any]:
    """Validate each key and value of the mapping at `path`, and return a cleaned copy."""
    check(mapping, MAPPING, *path, name=name)
    with inside(*path, label=name):
        for key, value in mapping.items():
            if key not in schemas:
                raise ConfigError(
                    f"unknown key {key!r} (set to {value!r:.40}); {suggest(key, schemas)}",
                    path=(key,),
                )
        for key in required:
            if key not in mapping:
                raise ConfigError(f"{key!r} is missing; add it", path=(key,))
        return {key: check_key(mapping, key, schemas[key]) for key in mapping}


def check_key(mapping: Mapping[str, Any], key: str, schema: Any) -> Any:
    """Validate the value under one key of a mapping, and return it cleaned."""
    return check(mapping[key], schema, key, name=repr(key))


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _unquoted(value: Any) -> str:
    """Return a hint for the message if the value is a number that was written as text."""
    if isinstance(value, str):
        with suppress(ValueError):
            number = float(value[:-1]) / 100 if value.endswith("%") else float(value)
            return f"; did you mean {number:g}?"
    return ""


def _share(value: Any) -> float:
    if _is_number(value) and 0 <= value <= 1:
        return float(value)
    is_percent = _is_number(value) and 1 < value <= 100
    hint = f"; did you mean {value / 100:g}?" if is_percent else _unquoted(value)
    raise expected(f"a number from 0 to 1{hint}")


def integer(minimum: int, maximum: float = math.inf) -> Value:
    """Return a schema for a whole number within inclusive limits. It turns `3.0` into `3`."""

    def clean(value: Any) -> int:
        if _is_number(value) and minimum <= value <= maximum and value % 1 == 0:
            return int(value)
        limit = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise expected(f"a whole number {limit}{_unquoted(value)}")

    return Value(clean)


def number(minimum: float, *, inclusive: bool = True) -> Value:
    def clean(value: Any) -> float:
        if _is_number(value) and (value >= minimum if inclusive else value > minimum):
            return float(value)
        limit = "of at least" if inclusive else "above"
        raise expected(f"a number {limit} {minimum:g}{_unquoted(value)}")

    return Value(clean)


def one_of(choices: Collection[str]) -> Value:
    def clean(value: Any) -> str:
        if isinstance(value, str) and value in choices:
            return value
        raise expected(f"a known name; {suggest(value, choices)}")

    return Value(clean)


def instance(kind: Any, description: str) -> Value:
    """Return a schema for instances of `kind`, which error messages call `description`."""

    def clean(value: Any) -> Any:
        if isinstance(value, kind):
            return value
        raise expected(description)

    return Value(clean)


def _names(value: Any) -> list[str]:
    items = [value] if isinstance(value, str) else value
    if isinstance(items, list | tuple) and items and all(isinstance(i, str) for i in items):
        return list(items)
    raise expected("a list of one or more names, each written as text")


SHARE = Value(_share)
NAMES = Value(_names)
SEED = integer(0, 2**63 - 1)
FLAG = instance(bool, "true or false")
TEXT = instance(str, "text")
MAPPING = instance(Mapping, "a mapping of keys to values")
