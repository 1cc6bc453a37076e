"""The notes that edits leave on the modules that they change.

They are plain attributes, so copies and pickles of a model keep them. Users' pickles hold them,
and therefore their names and contents never change.
"""

from __future__ import annotations

from typing import Any

from torch import nn

_DENSE = "_shrunk_from"
_CONFIG = "_shrunk_config"
_DROPS = "_dropped_children"
_ALIGNMENT = "_shrunk_alignment_heads"
_TOKENS = "_kept_tokens"
_FOLD = "_weight_was_folded"
_FOLDED_NORM = "_norm_was_folded"


def dense_values(module: nn.Module) -> dict[str, Any]:
    """Return what each changed attribute was in the dense model.

    For a tensor that is its shape, or None if the module had no such tensor.
    """
    return dict(vars(module).get(_DENSE, {}))


def config_changes(module: nn.Module) -> dict[str, int]:
    """Return the new values of the changed keys of the module's config."""
    return dict(vars(module).get(_CONFIG, {}))


def drops(module: nn.Module) -> list[tuple[str, int]]:
    """Return the name of each dropped child in order, and how many children there were then."""
    return list(vars(module).get(_DROPS, []))


def alignment_heads(module: nn.Module) -> list[list[int]] | None:
    """Return Whisper's alignment heads, if an edit has renumbered them."""
    return vars(module).get(_ALIGNMENT)


def note_alignment_heads(module: nn.Module, heads: list[list[int]]) -> None:
    vars(module)[_ALIGNMENT] = heads


def was_folded(module: nn.Module) -> bool:
    """Tell whether the dense model computed this layer's weight from other tensors."""
    return _FOLD in vars(module)


def note_fold(module: nn.Module) -> None:
    vars(module)[_FOLD] = True


def is_folded_norm(module: nn.Module) -> bool:
    """Tell whether this module is what is left of a norm."""
    return _FOLDED_NORM in vars(module)


def note_folded_norm(module: nn.Module) -> None:
    vars(module)[_FOLDED_NORM] = True


def note_dense(module: nn.Module, attribute: str, value: Any) -> None:
    """Note an attribute's value before an edit, unless an earlier edit has noted an older one."""
    vars(module).setdefault(_DENSE, {}).setdefault(attribute, value)


def note_config(module: nn.Module, key: str, value: int) -> None:
    vars(module).setdefault(_CONFIG, {})[key] = value


def note_drop(module: nn.Module, child: str, children: int) -> None:
    if (child, children) not in drops(module):
        vars(module).setdefault(_DROPS, []).append((child, children))


def kept_tokens(module: nn.Module) -> tuple[list[int], int] | None:
    """Return the dense model's ids of the tokens that are left, and how many that model had."""
    return vars(module).get(_TOKENS)


def note_tokens(module: nn.Module, kept: list[int], dense: int) -> None:
    if (earlier := kept_tokens(module)) is not None and len(earlier[0]) == dense:
        kept, dense = [earlier[0][index] for index in kept], earlier[1]
    vars(module)[_TOKENS] = kept, dense
