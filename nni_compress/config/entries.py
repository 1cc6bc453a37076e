"""The keys of a `config_list` entry, and the checks that need no model.

An *entry* is one dictionary of the list. Its *selectors*, such as `op_types`, say which tensors it
applies to. Its other keys say how to prune them, or that they are excluded.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nni_compress.config import values
from nni_compress.errors import ConfigError, inside, listing

Entry = dict[str, Any]
ConfigList = Sequence[Mapping[str, Any]]


def parse_pattern(pattern: str) -> tuple[int, int]:
    """Turn `"2:4"` into `(2, 4)`: 2 weights are kept in every 4."""
    kept, width = pattern.split(":")
    return int(kept), int(width)


def _pattern(value: Any) -> str:
    if isinstance(value, str) and re.fullmatch(r"[0-9]+:[0-9]+", value):
        kept, width = parse_pattern(value)
        if 0 < kept < width:
            return value
    hint = "; in YAML, put it in quotes" if isinstance(value, int) else ""
    raise values.expected(f'text of the form "N:M" with 0 < N < M, such as "2:4"{hint}')


def _block_shape(value: Any) -> list[int]:
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    if is_pair and all(type(side) is int and side > 0 for side in value):
        return list(value)
    raise values.expected("two whole numbers above 0, [outputs, inputs], such as [1, 4]")


SELECTORS = dict.fromkeys(["op_types", "op_names", "op_partial_names", "tensor_fqn"], values.NAMES)
# It selects too: of the layers that the rest of its entry matches, those that make such units.
UNIT_KEYS = {"unit": values.one_of(["experts", "hidden"])}
PATTERN_KEYS = {
    "pattern": values.Value(_pattern),
    "block_shape": values.Value(_block_shape),
    "zeros_per_block": values.integer(1),
    "block_norm": values.number(0, inclusive=False),
}
ONESHOT_KEYS = {"sparsity": values.SHARE}
GRADUAL_KEYS = {
    "initial_sparsity": values.SHARE,
    "final_sparsity": values.SHARE,
    "start_epoch": values.integer(0),
    "end_epoch": values.integer(0),
    "start_step": values.integer(0),
    "end_step": values.integer(0),
    "frequency": values.integer(1),
}
LOTTERY_KEYS = ONESHOT_KEYS | {"prune_iterations": values.integer(1)}

# Hints for the error message when a key is spelt correctly, but belongs to another pruner.
_ELSEWHERE = {
    "sparsity": "AGPPruner calls it 'final_sparsity'",
    "prune_iterations": "it belongs to LotteryTicketPruner",
} | dict.fromkeys(GRADUAL_KEYS, "it belongs to AGPPruner; use that, or give only 'sparsity'")


def check_entries(
    config_list: Any, keys: Mapping[str, Any], complete: Callable[[Entry], Entry]
) -> list[Entry]:
    """Return a validated copy of `config_list`.

    Args:
        keys: The schemas of the pruner's and the masker's own keys.
        complete: A function that checks an entry as a whole, and returns it with its defaults
            filled in. It isn't called for exclusions.
    """
    schemas = {**SELECTORS, "exclude": values.FLAG, **UNIT_KEYS, **PATTERN_KEYS, **keys}
    entries = []
    for index, given in enumerate(check_list(config_list)):
        path = ("config_list", index)
        values.check(given, values.MAPPING, *path)
        with inside(*path):
            _refuse_keys_of_other_pruners(given, schemas)
        entry = values.check_mapping(given, schemas, path)
        with inside(*path):
            _check_combination(entry)
            entries.append(entry if entry.get("exclude") else complete(entry))
    return entries


def check_list(config_list: Any) -> ConfigList:
    if not isinstance(config_list, list | tuple) or not config_list:
        raise ConfigError(
            f"config_list is {config_list!r:.80}, but must be a list of one or more entries, "
            "such as [{'op_types': ['default'], 'sparsity': 0.5}]",
            path=("config_list",),
        )
    return config_list


def check_selector(entry: Entry) -> None:
    if SELECTORS.keys().isdisjoint(entry):
        raise ConfigError(
            f"{entry} selects nothing; add one of {listing(SELECTORS)}, "
            "such as 'op_types': ['default']"
        )


def _refuse_keys_of_other_pruners(entry: Mapping[str, Any], schemas: Mapping[str, Any]) -> None:
    for key, value in entry.items():
        if key in _ELSEWHERE and key not in schemas:
            raise ConfigError(
                f"this pruner takes no {key!r} (set to {value!r}): {_ELSEWHERE[key]}", path=(key,)
            )


def _check_combination(entry: Entry) -> None:
    """Check that an entry has a selector, and that its pattern and block keys fit together."""
    if "unit" not in entry:
        check_selector(entry)
    if "pattern" in entry and "block_shape" in entry:
        raise ConfigError("it has both 'pattern' and 'block_shape'; keep one", path=("pattern",))
    for key in ("zeros_per_block", "block_norm"):
        if key in entry and "block_shape" not in entry:
            raise ConfigError(
                f"{key!r} is {entry[key]}, but there is no 'block_shape'; add one", path=(key,)
            )
    if "zeros_per_block" in entry:
        rows, columns = entry["block_shape"]
        if entry["zeros_per_block"] > rows * columns:
            raise ConfigError(
                f"'zeros_per_block' is {entry['zeros_per_block']}, but a block of "
                f"{entry['block_shape']} has only {rows * columns} weights",
                path=("zeros_per_block",),
            )


def with_sparsity(entry: Entry, key: str) -> Entry:
    """Return the entry, making sure that it has a sparsity under `key`.

    An N:M pattern implies a sparsity, which is filled in; one that is also given must agree.
    """
    if "pattern" not in entry:
        if key not in entry:
            raise ConfigError(
                f"{key!r} is missing; add the share to cut, such as {key!r}: 0.5", path=(key,)
            )
        return entry
    kept, width = parse_pattern(entry["pattern"])
    implied = (width - kept) / width
    if abs(entry.get(key, implied) - implied) > 1e-3:
        raise ConfigError(
            f"{key!r} is {entry[key]}, but the pattern {entry['pattern']!r} cuts {implied:.3g}; "
            f"leave {key!r} out",
            path=(key,),
        )
    return entry | {key: implied}
