"""Reading a language model's texts and chats from JSON Lines, JSON and Parquet."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from nni_compress.errors import ConfigError, listing
from nni_compress.support.extras import require
from nni_compress.support.files import read_text

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
_CHATS = ("messages", "conversations", "conversation")
_TEXTS = ("text", "content", "code", "sentence")
_ASKED = ("instruction", "prompt", "question")
_CONTEXT = ("input", "context")
_ANSWERED = ("output", "response", "completion", "answer", "chosen")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_BLANK = re.compile(r"[\s\ufeff]*")  # files that were joined may each have had a byte order mark

Chat = list[dict[str, Any]]


class Record(NamedTuple):
    """A text or a chat, and its file and line, as a message gives them."""

    value: str | Chat
    place: str


class _FormError(Exception):
    """A record isn't in any of the forms that we know."""


def read_records(path: Path, key: str | None = None) -> list[Record]:
    """Return all records but the empty ones.

    Args:
        key: Where each has its text or its chat, if that isn't one of the usual keys.
    """
    records = []
    for place, given in _rows(path) if path.suffix.lower() == ".parquet" else _values(path, key):
        try:
            value = _understood(given, key)
        except _FormError as error:
            raise ConfigError(f"{path}, {place}: {error}") from None
        if value.strip() if isinstance(value, str) else value:
            records.append(Record(value, f"{path}, {place}"))
    if not records:
        raise ConfigError(f"{path} has no text")
    return records


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    parquet = require("pyarrow.parquet", extra="parquet", purpose="reading Parquet")
    try:
        with parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (OSError, ValueError) as error:
        raise ConfigError(f"can't read {str(path)!r} as Parquet: {error}") from None


def _values(path: Path, key: str | None) -> Iterator[tuple[str, Any]]:
    """Yield the records of JSON values that follow each other. One list may hold them all."""
    text, decoder, line, end = read_text(path), json.JSONDecoder(), 1, 0
    start = first = _skip(text, 0)
    while start < len(text):
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            began = f", in the record from line {line}" if error.lineno != line else ""
            raise ConfigError(
                f"{path}, line {error.lineno}: this isn't JSON ({error.msg}{began})"
            ) from None
        except (RecursionError, ValueError) as error:
            raise ConfigError(f"{path}, line {line}: this JSON can't be read: {error}") from None
        if isinstance(value, list) and not _is_chat(value):
            yield from _items(text, start, line, decoder)
        elif (start, _skip(text, end)) == (first, len(text)) and (held := _only_list(value, key)):
            yield from ((f"record {number}", each) for number, each in enumerate(held, 1))
        else:
            yield f"line {line}", value
        line, start = line + text.count("\n", start, end), _skip(text, end)


def _items(text: str, at: int, line: int, decoder: json.JSONDecoder) -> Iterator[tuple[str, Any]]:
    """Go through a list that is known to be valid, to learn each item's line."""
    number, counted = 0, at
    while text[at] != "]" and text[start := _skip(text, at + 1)] != "]":
        value, end = decoder.raw_decode(text, start)
        number, line, counted = number + 1, line + text.count("\n", counted, start), start
        yield f"line {line} (record {number})", value
        at = _skip(text, end)


def _skip(text: str, start: int) -> int:
    return _BLANK.match(text, start).end()  # type: ignore[union-attr]


def _only_list(value: Any, key: str | None) -> list[Any] | None:
    """Return the records of a file such as `{"data": [...]}`."""
    keys = (*_CHATS, *_TEXTS, *_ASKED) if key is None else (key.strip().casefold(),)
    if not isinstance(value, dict) or _first(_folded(value), *keys):
        return None
    lists = [each for each in value.values() if isinstance(each, list) and not _is_chat(each)]
    return lists[0] if len(lists) == 1 and all(isinstance(x, dict) for x in lists[0]) else None


def _is_chat(value: list[Any]) -> bool:
    return bool(value) and isinstance(value[0], dict) and bool({"role", "from"} & value[0].keys())


def _understood(given: Any, key: str | None) -> str | Chat:
    if isinstance(given, list):
        return _chat(given)
    if not isinstance(given, Mapping):
        return _text(given, "the record")
    fields = _folded(given)
    if key is not None:
        if (value := fields.get(key.strip().casefold())) is None:
            raise _FormError(f"it has no {key!r}, but only {listing(fields, 8) or 'empty values'}")
        return _chat(value) if isinstance(value, list) else _text(value, repr(key))
    system = [_turn("system", fields, "system")] if fields.get("system") else []
    if found := _first(fields, *_CHATS):
        return system + _chat(fields[found])
    asked, answered = _first(fields, *_ASKED), _first(fields, *_ANSWERED)
    if asked and (answered or not _first(fields, *_TEXTS)):
        turns = _turns("user", fields, asked)
        if (context := _first(fields, *_CONTEXT)) and (
            more := _text(fields[context], repr(context))
        ):
            turns[-1]["content"] += f"\n\n{more}"
        answer = _turns("assistant", fields, answered) if answered else []
        repeats_prompt = bool(answer) and answer[0]["role"] != "assistant"
        return system + (answer if repeats_prompt else turns + answer)
    if found := _first(fields, *_TEXTS):
        return _text(fields[found], repr(found))
    if empty := [name for name in given if name.strip().casefold() in (*_CHATS, *_TEXTS, *_ASKED)]:
        raise _FormError(f"{empty[0]!r} is null; remove the record, or give it text")
    raise _FormError(
        f"it has {listing(fields, 8) or 'nothing'}, but must have 'text', 'messages', "
        "'conversations', 'instruction' or 'prompt'; for another key, set columns.input"
    )


def _folded(record: Mapping[str, Any]) -> dict[str, Any]:
    """Parquet fills in nulls for the keys that a row lacks."""
    return {key.strip().casefold(): value for key, value in record.items() if value is not None}


def _first(fields: Mapping[str, Any], *keys: str) -> str | None:
    return next((key for key in keys if key in fields), None)


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise _FormError(f"{name} is {value!r:.40}, but must be text")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise _FormError(f"{name} has half of a character, {value[error.start]!a}") from None
    return value


def _turn(role: str, fields: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {"role": role, "content": _text(fields[key], repr(key))}


def _turns(role: str, fields: Mapping[str, Any], key: str) -> Chat:
    is_chat = isinstance(fields[key], list) and _is_chat(fields[key])
    return _chat(fields[key]) if is_chat else [_turn(role, fields, key)]


def _chat(given: Any) -> Chat:
    if not isinstance(given, list):
        raise _FormError(f"its chat is {given!r:.40}, but must be a list of messages")
    chat = []
    for number, message in enumerate(given, 1):
        fields = _folded(message) if isinstance(message, Mapping) else {}
        speaker, said = _first(fields, "role", "from"), _first(fields, "content", "value", "text")
        if speaker is None or not (said or "tool_calls" in fields):
            raise _FormError(
                f"message {number} is {message!r:.60}, but must have 'role' and 'content', or "
                "'from' and 'value'"
            )
        role = _text(fields.pop(speaker), f"the role of message {number}").casefold()
        content = fields.pop(said) if said else ""
        parts = content if isinstance(content, list) else [content]
        parts = [part.get("text") or "" if isinstance(part, Mapping) else part for part in parts]
        content = "".join(_text(part, f"message {number}") for part in parts)
        chat.append(fields | {"role": _ROLES.get(role, role), "content": content})
    return chat
