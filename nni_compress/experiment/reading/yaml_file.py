"""Read and write experiment files in YAML, with limits on their size and nesting.

Scalars follow YAML 1.2 rather than PyYAML's YAML 1.1: `2:4` and `no` are text, and `1e-3` is a
number. In addition, `80%` and a number in quotes are read as numbers, except in the arguments for
the user's code. Under a key that holds names, such as `op_names`, values are always text, so that
the layer `1.10` doesn't become the number 1.1.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml

from nni_compress.config.entries import SELECTORS
from nni_compress.errors import ConfigError, KeyPath
from nni_compress.support.files import read_text

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 1 << 20, 32, 100_000

# The values of these keys are names or paths, and are text even if they look like numbers.
_TEXT_KEYS = {*SELECTORS, "root", "checkpoint", "hf", "name", "classes", "input", "label"}
# These hold arguments for the user's code, which may want `"3"` or `80%` as text.
_VERBATIM_KEYS = {"args", "masker_args"}
_TAG = "tag:yaml.org,2002:"
_FLOAT = r"[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]{1,3})?"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+(_[0-9]+)*|0x[0-9a-fA-F]+|0o[0-7]+",
    "float": rf"{_FLOAT}|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "merge": r"<<",
}
# This finds the last character of each common typing or pasting mistake, and skips comments.
_MISTAKE = re.compile(
    r"(?<!\S)#.*|(?P<space>(?:^ *|[:-])\xa0)|(?P<fence>^`(?=``))|(?P<tab>^ *\t(?=[ \t]*[^\s#]))",
    re.MULTILINE,
)
_ADVICE = {
    "space": "this is a no-break space, as a web page gives; type a plain one",
    "fence": "this is a Markdown fence; remove it",
    "tab": "YAML doesn't allow a tab here; use spaces",
}


def _problem(text: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)


class _Scanner(yaml.SafeLoader):
    """A safe loader that accepts tabs between tokens, and explains common mistakes.

    YAML allows such tabs, but PyYAML rejects them. Its scanner looks at characters with `peek`, so
    that shows them as spaces. Quoted and block scalars are the user's text, and are left alone.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._is_in_text = False
        self._mistakes = {m.end() - 1: m.lastgroup for m in _MISTAKE.finditer(text)}

    def peek(self, index: int = 0) -> str:
        character: str = super().peek(index)
        if self._is_in_text:
            return character
        if mistake := self._mistakes.get(self.index + index):
            raise _problem(_ADVICE[mistake], self.get_mark())
        return " " if character == "\t" else character

    def scan_to_next_token(self) -> None:
        self._is_in_text = False
        super().scan_to_next_token()

    def scan_flow_scalar(self, style: str) -> Any:
        self._is_in_text = True
        return super().scan_flow_scalar(style)

    def scan_block_scalar_ignored_line(self, start_mark: Any) -> None:
        super().scan_block_scalar_ignored_line(start_mark)  # the rest of the line with `|` or `>`
        self._is_in_text = True


class _Loader(_Scanner):
    """A safe loader that reads scalars as this module describes, and enforces its limits."""

    yaml_implicit_resolvers: dict[Any, Any] = {}
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise _problem(f"it is nested over {MAX_DEPTH} deep", self.get_mark())
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        self._values = 0
        return super().construct_document(self._expanded(node, "", 1, is_verbatim=False))

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # PyYAML trusts a tag such as `!!bool`
            kind = node.tag.removeprefix(_TAG)
            raise _problem(f"{node.value!r:.80} isn't a valid {kind}", node.start_mark) from None

    def _expanded(self, node: yaml.Node, key: str, depth: int, *, is_verbatim: bool) -> yaml.Node:
        """Return a copy of `node` with its aliases expanded, and its scalars typed by `_typed`.

        A duplicate key is an error, and so is exceeding the limit on values or on depth.

        Args:
            key: The mapping key that `node` is under.
            is_verbatim: Whether `node` is inside one of `_VERBATIM_KEYS`.
        """
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            limits = f"{MAX_VALUES:,} values or a depth of {MAX_DEPTH}"
            raise _problem(f"with its aliases written out, it has over {limits}", node.start_mark)
        if isinstance(node, yaml.ScalarNode):
            return _typed(node, key, is_verbatim=is_verbatim)
        if isinstance(node, yaml.SequenceNode):
            items = [self._expanded(x, key, depth + 1, is_verbatim=is_verbatim) for x in node.value]
            return yaml.SequenceNode(node.tag, items, node.start_mark)
        pairs, seen = [], set()
        for name, value in node.value:
            if not isinstance(name.value, Hashable):
                raise _problem("a key must be plain text", name.start_mark)
            if name.value in seen and name.tag != _TAG + "merge":
                raise _problem(f"{name.value!r} is set twice; keep one", name.start_mark)
            seen.add(name.value)
            if key == "classes":  # here the keys are class names, and the values are indices
                name, own = _typed(name, key, is_verbatim=False), ""
            else:
                own = name.value.rpartition(".")[2]  # keys in `search.space` are dotted paths
            verbatim = is_verbatim or not _VERBATIM_KEYS.isdisjoint(name.value.split("."))
            pairs.append((name, self._expanded(value, own, depth + 1, is_verbatim=verbatim)))
        return yaml.MappingNode(node.tag, pairs, node.start_mark)


def _typed(node: yaml.ScalarNode, key: str, *, is_verbatim: bool) -> yaml.ScalarNode:
    """Return the scalar, tagged with the type that it should have under `key`.

    It is text under a key that holds names. Elsewhere a percentage becomes a float, and a quoted
    number or boolean is read as if it had no quotes. With `is_verbatim` it is left unchanged.
    """
    tag, text = node.tag.removeprefix(_TAG), node.value
    if is_verbatim or tag not in ("str", "bool", "int", "float"):
        return node
    if key in _TEXT_KEYS:
        tag = "str"
    elif share := re.fullmatch(rf"({_FLOAT}) ?%", text):
        tag, text = "float", str(float(Decimal(share[1]) / 100))
    elif tag == "str":
        tag = next((t for t in ("bool", "int", "float") if re.fullmatch(_SCALARS[t], text)), tag)
    return yaml.ScalarNode(_TAG + tag, text, node.start_mark)


class _Dumper(yaml.SafeDumper):
    """A dumper that quotes any string that YAML 1.1 or 1.2 would read as another type."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        # Outside quotes, a no-break space could be taken for a mistake when the file is read.
        return super().represent_scalar(tag, value, '"' if "\xa0" in value else style)


def _construct_int(loader: _Loader, node: yaml.ScalarNode) -> int:
    text = loader.construct_scalar(node)
    return int(text, 0 if text.startswith(("0x", "0o")) else 10)  # 010 is ten, not octal


for _kind, _pattern in _SCALARS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(_TAG + _kind, re.compile(f"^(?:{_pattern})$"), None)
_Loader.add_constructor(_TAG + "int", _construct_int)


def parse(text: str, source: str) -> Any:
    """Parse one YAML document.

    Invalid input raises a `ConfigError` that names `source`, and the line if that is known.
    """
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = " ".join(filter(None, [error.context, error.problem]))
        if "an alias" in problem or "undefined alias" in problem:
            problem += "; put a name that starts with * in quotes"
        line = f", line {mark.line + 1}" if mark else ""
        raise ConfigError(f"{source}{line}: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = f"line {text.count(chr(10), 0, error.position) + 1}"
        raise ConfigError(f"{source}, {line}: it has a control character; remove that") from None
    except ValueError as error:
        raise ConfigError(f"{source} isn't valid YAML: {error}") from None


def read(path: Path) -> Any:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise ConfigError(
            f"{path} has over {MAX_BYTES:,} bytes, which is too large for an experiment"
        )
    return parse(read_text(path), str(path))


def dump(document: Any) -> str:
    return yaml.dump(
        document, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True
    )


@contextmanager
def with_line_numbers(path: Path, *, always: bool = False) -> Iterator[None]:
    """Prefix the message of a `ConfigError` in the block with the file, and the line of its key.

    Args:
        always: Name the file even if the error isn't about any key in it. By default, such an error
            is left unchanged.
    """
    root = yaml.compose(read_text(path), _Loader)
    try:
        yield
    except ConfigError as error:
        line = _line_of(root, error.path)
        if line is None and not always:
            raise
        place = path if line is None else f"{path}, line {line}"
        raise type(error)(f"{place}: {error}", path=error.path) from None


def _line_of(node: yaml.Node | None, keys: KeyPath) -> int | None:
    """Return the line of the deepest key on the path `keys` that is in the file, or None.

    The rest of the path may be missing from the file because it comes from defaults.
    """
    line = None
    for key in keys:
        if isinstance(node, yaml.MappingNode):
            found = [(name, value) for name, value in node.value if name.value == str(key)]
            if key == 0 and not found:
                continue  # a single entry may be written without a list around it
        elif isinstance(node, yaml.SequenceNode) and isinstance(key, int):
            found = [(item, item) for item in node.value[key : key + 1]]
        else:
            found = []
        if not found:
            break
        start, node = found[0]
        line = start.start_mark.line + 1
    return line
