"""Reading and writing YAML, without PyYAML's surprises.

Scalars follow YAML 1.2: `2:4` and `no` are text, and `1e-3` is a number. Under a key that holds
names everything is text, so that the layer `1.10` isn't taken for 1.1.
"""

from __future__ import annotations

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from nni_compress.config.entries import SELECTORS
from nni_compress.errors import ConfigError

_TEXT_KEYS = {*SELECTORS, "root", "checkpoint"}
_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+(_[0-9]+)*",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, value in node.value:
            if isinstance(key.value, Hashable) and key.tag != _TAG + "merge":
                if key.value in seen:
                    problem = f"{key.value!r} is set twice; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                if key.value in _TEXT_KEYS:
                    _mark_as_text(value)
        return node


class _Dumper(yaml.SafeDumper):
    """Quotes whatever either version of YAML would take for something other than text."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


for _kind, _pattern in _SCALARS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(_TAG + _kind, re.compile(f"^(?:{_pattern})$"), None)
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))  # 010 is ten, not octal


def _mark_as_text(node: yaml.Node) -> None:
    for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        if item.tag in (_TAG + "int", _TAG + "float", _TAG + "bool"):
            item.tag = _TAG + "str"


def parse(text: str | bytes, source: str) -> Any:
    """Parse one document. Bytes may be UTF-8 or UTF-16, with or without a byte-order mark."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = " ".join(filter(None, [error.context, error.problem]))
        if "'\\t'" in problem:
            problem = "YAML doesn't allow a tab here; use spaces"
        elif "alias" in problem:
            problem += "; put a name that starts with * in quotes"
        line = f", line {mark.line + 1}" if mark else ""
        raise ConfigError(f"{source}{line}: {problem}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"{source} isn't UTF-8 text ({error.reason} at position {error.position}); "
            "save it as UTF-8"
        ) from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{source} isn't valid YAML: {error}") from None


def read(path: Path) -> Any:
    try:
        return parse(path.read_bytes(), str(path))
    except OSError as error:
        raise ConfigError(f"can't read {str(path)!r}: {error.strerror}") from None


def dump(document: Any) -> str:
    return yaml.dump(
        document, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True
    )
