"""Removing tokens from a `tokenizer.json`, the format of the `tokenizers` library."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from nni_compress.errors import ConfigError

_KINDS = ("BPE", "WordPiece", "Unigram")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def _ids(model: Mapping[str, Any]) -> dict[str, int]:
    if model["type"] not in _KINDS:
        raise ConfigError(
            f"a {model['type']} tokenizer can't spell out the words that it loses; only BPE, "
            "WordPiece and Unigram can be trimmed"
        )
    if model["type"] == "Unigram":
        return {token: index for index, (token, _) in enumerate(model["vocab"])}
    return dict(model["vocab"])


def _merged(model: Mapping[str, Any], merge: Any) -> tuple[str, str, str]:
    """Return the two tokens of a merge of BPE, and the one that it makes of them."""
    left, right = merge.split(" ") if isinstance(merge, str) else merge
    return left, right, left + right.removeprefix(model.get("continuing_subword_prefix") or "")


def needed_ids(description: Mapping[str, Any], used: Iterable[int]) -> set[int]:
    """Return the ids with which the used tokens come out as before, and any text can be spelt.

    Those are the added tokens, all single characters and bytes, and the tokens that BPE passes
    through on its way to a used one.
    """
    model = description["model"]
    ids = _ids(model)
    prefix, suffix = (
        model.get(k) or "" for k in ("continuing_subword_prefix", "end_of_word_suffix")
    )
    kept = {*used, *(token["id"] for token in description["added_tokens"])}
    kept |= {model.get("unk_id"), ids.get(model.get("unk_token"))} - {None}
    kept |= {
        index
        for token, index in ids.items()
        if len(token.removeprefix(prefix).removesuffix(suffix)) <= 1 or _BYTE.fullmatch(token)
    }
    parts: dict[int, list[int]] = {}
    for left, right, whole in (_merged(model, merge) for merge in model.get("merges", ())):
        parts.setdefault(ids[whole], []).extend([ids[left], ids[right]])
    waiting = list(kept)
    while waiting:
        new = set(parts.pop(waiting.pop(), ())) - kept
        kept |= new
        waiting += new
    return kept


def renumbered(description: Mapping[str, Any], new_ids: Mapping[int, int]) -> dict[str, Any]:
    """Return the description of a tokenizer that has only these tokens, by their old ids."""
    model = dict(description["model"])
    vocabulary = {token: new_ids[index] for token, index in _ids(model).items() if index in new_ids}
    if model["type"] == "Unigram":
        model["vocab"] = [entry for index, entry in enumerate(model["vocab"]) if index in new_ids]
        model["unk_id"] = new_ids.get(model["unk_id"])
    else:
        model["vocab"] = vocabulary
    if "merges" in model:
        model["merges"] = [m for m in model["merges"] if vocabulary.keys() >= {*_merged(model, m)}]
    padding = description.get("padding")
    return {
        **description,
        "model": model,
        "added_tokens": [
            each | {"id": new_ids[each["id"]]} for each in description["added_tokens"]
        ],
        "padding": padding and padding | {"pad_id": new_ids[padding["pad_id"]]},
        "post_processor": _with_new_ids(description.get("post_processor"), new_ids),
    }


def _with_new_ids(processor: Any, new_ids: Mapping[int, int]) -> Any:
    """Renumber the special tokens that a post-processor adds."""
    if processor is None:
        return None
    new = dict(processor)
    for key in new.keys() & {"cls", "sep"}:
        new[key] = [new[key][0], new_ids[new[key][1]]]
    if "processors" in new:
        new["processors"] = [_with_new_ids(each, new_ids) for each in new["processors"]]
    if "special_tokens" in new:
        new["special_tokens"] = {
            name: token | {"ids": [new_ids[index] for index in token["ids"]]}
            for name, token in new["special_tokens"].items()
        }
    return new
