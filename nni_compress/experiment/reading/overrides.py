"""`key=value` arguments that change an experiment from the command line."""

from __future__ import annotations

import json
from typing import Any

from nni_compress.errors import ConfigError, suggest
from nni_compress.experiment.reading import yaml_file


def apply_override(document: Any, override: str) -> Any:
    """Return a copy of `document` with one override, such as `stages.0.train.epochs=3`, applied."""
    path, equals, text = override.partition("=")
    keys = path.strip().split(".")
    if not equals or not all(keys):
        raise ConfigError(f"{override!r} must have the form key=value, as in data.batch_size=64")
    # The key decides how a value is read: `1.10` is text under `op_names`, and a number under
    # `lr`. So the value is parsed together with its key, to mean what it would in the file.
    name = ".".join(key for key in keys if not key.isdigit())
    value = yaml_file.parse(f"{json.dumps(name)}: {text}", repr(override))[name]
    try:
        return with_value(document, keys, value)
    except ConfigError as error:
        raise ConfigError(f"{override!r}: {error}") from None


def with_value(node: Any, keys: list[str], value: Any) -> Any:
    """Return a copy of `node` in which the path `keys` leads to `value`.

    The lists and mappings along the path are copied rather than changed, since YAML aliases may
    share them with other parts of the document.
    """
    if not keys:
        return value
    key, rest = keys[0], keys[1:]
    if isinstance(node, list):
        if not key.isdecimal() or int(key) >= len(node):
            raise ConfigError(f"{key!r} must be an index in a list, from 0 to {len(node) - 1}")
        return [with_value(x, rest, value) if i == int(key) else x for i, x in enumerate(node)]
    if node is not None and not isinstance(node, dict):
        raise ConfigError(f"{key!r} can't be set inside the plain value {node!r}")
    node = node or {}
    if key not in node and rest and rest[0].isdigit():
        raise ConfigError(f"there is no list called {key!r}; {suggest(key, map(str, node))}")
    return node | {key: with_value(node.get(key), rest, value)}
