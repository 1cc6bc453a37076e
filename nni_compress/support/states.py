"""Checking that a `state_dict` of ours is of the right kind and version."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nni_compress.errors import ConfigError


def check_format(state: Any, name: str, version: int, owner: str) -> None:
    """Raise unless the state has this format. `owner` is whose state it is, such as "pruner"."""
    if not isinstance(state, Mapping) or state.get("format") != name:
        raise ConfigError(f"this is no {owner}'s state; pass what {owner}.state_dict() returned")
    if state.get("version") != version:
        raise ConfigError(
            f"the {owner}'s state has format version {state.get('version')!r}, and this release "
            f"reads version {version}; upgrade nni_compress"
        )
