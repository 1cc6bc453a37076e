"""Keeping an experiment's secrets out of all that a run writes and prints.

A secret is a text under a key such as `token`, `password` or `api_key`, wherever that stands, or
the password or such a parameter in a URL.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

_KEY = (
    r"(?:[\w-]*[_-])?(?:password|passwd|pwd|passphrase|secret|credentials?|authorization|cookie"
    r"|signature|(?:api|access|secret|private|account)[_-]?key"
    # A tokenizer's special tokens are no secrets.
    r"|(?<!pad_)(?<![be]os_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)(?<!image_)token)"
)
_IS_KEY = re.compile(_KEY, re.IGNORECASE)
_IN_URL = (
    re.compile(r"(?P<kept>://[^:/@\s]*):(?P<secret>\S*)(?=@)"),
    re.compile(rf"(?P<kept>[?&]){_KEY}=(?P<secret>[^&\s]*)&?", re.IGNORECASE),
)
# How one looks in a message that quotes a line or an argument which couldn't be parsed.
_QUOTED = re.compile(rf"(\b{_KEY}['\"]?(?:=|: )['\"]?)[^\s,}}'\"]+", re.IGNORECASE)
_SHORTEST = 4  # hiding a shorter text wherever it occurs would garble messages
_seen: set[str] = set()


def without_secrets(value: Any) -> Any:
    """Return nested plain data with its secrets left out. `hidden` knows them from then on."""
    if isinstance(value, Mapping):
        secrets = {k for k, v in value.items() if isinstance(v, str) and _IS_KEY.fullmatch(str(k))}
        _seen.update(value[key] for key in secrets)
        return {k: without_secrets(v) for k, v in value.items() if k not in secrets}
    if isinstance(value, list):
        return list(map(without_secrets, value))
    if isinstance(value, str) and "://" in value:
        for pattern in _IN_URL:
            _seen.update(match["secret"] for match in pattern.finditer(value))
            value = pattern.sub(r"\g<kept>", value)
    return value


def hidden(message: object) -> str:
    """Return a message with stars in place of any secret, such as one that a library has quoted."""
    text = str(message)
    for secret in sorted(_seen, key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) >= _SHORTEST else text
    return _QUOTED.sub(r"\1***", _IN_URL[0].sub(r"\g<kept>:***", text))
