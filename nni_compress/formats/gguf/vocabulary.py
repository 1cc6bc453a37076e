"""A tokenizer of transformers, as the metadata from which llama.cpp builds its own."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from enum import IntEnum
from pathlib import PurePath
from typing import Any, NamedTuple

from nni_compress.errors import ConfigError, listing
from nni_compress.layers.pretrained import stop_tokens
from nni_compress.surgery import history

_SPACE = "▁"  # how SentencePiece writes one
# The patterns by which tokenizers split text into words, as their files have them.
_QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA_3 = _QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
)
_OTHERS = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_TEKKEN = "|".join([*_CASED_WORDS, r"\p{N}", _OTHERS])
_WITH_ENDINGS = (word + r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for word in _CASED_WORDS)
_GPT_4O = "|".join([*_WITH_ENDINGS, r"\p{N}{1,3}", _OTHERS])
# llama.cpp's name for each way to split text before BPE. The key has the steps, and then whether a
# word that is a token is taken as it is.
_PRE_TOKENIZERS = {
    ("gpt-2", False): "gpt-2",
    ("digits", "gpt-2", False): "smollm",
    (_QWEN, False): "qwen2",
    (_LLAMA_3, True): "llama-bpe",
    (_LLAMA_3, False): "dbrx",
    (_TEKKEN, True): "tekken",
    (_GPT_4O, False): "gpt-4o",
}
# In a model with such a name, llama.cpp drops the spaces after added tokens, except the last three.
_STRIPPING = re.compile("phi-?3", re.IGNORECASE)
_STRIPPING_NEEDS = {"</s>", "<unk>", "<s>", "<|endoftext|>"}
_SPARE_ROWS = 1024  # a table may be rounded up by so many rows, or by a twentieth


class _Kind(IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


class Vocabulary(NamedTuple):
    keys: dict[str, Any]
    notes: list[str]


def vocabulary(model: Any, tokenizer: Any) -> Vocabulary:
    """Raise a `ConfigError` if the tokenizer isn't the model's, or llama.cpp has none like it."""
    if not hasattr(tokenizer := getattr(tokenizer, "tokenizer", tokenizer), "backend_tokenizer"):
        raise ConfigError(
            f"tokenizer is {tokenizer!r:.60}, but must be one of transformers that has a "
            "tokenizer.json, as from AutoTokenizer"
        )
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    keys = _algorithm(description, tokenizer)
    rows = model.get_input_embeddings().weight.shape[0]
    _check_size(model, rows, max(description["model"]["vocab"].values()) + 1, len(tokenizer))
    keys["tokens"], keys["token_type"] = _tokens(description, rows)
    merges = description["model"]["merges"]
    if keys["model"] == "gpt2":
        keys["merges"] = list(map(" ".join, merges))
    else:  # it joins the pair whose result has the highest score
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        keys["scores"] = [-float(ranks.get(token, len(merges))) for token in keys["tokens"]]
    keys |= _special_tokens(model, tokenizer, rows)

    named = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    templates = tokenizer.chat_template or {}
    for use, text in ({"default": templates} if isinstance(templates, str) else templates).items():
        named["tokenizer.chat_template" + ("" if use == "default" else f".{use}")] = text
    added = description["added_tokens"]
    strips = any(each["rstrip"] for each in added) and _STRIPPING_NEEDS.issubset(keys["tokens"])
    name = PurePath(model.name_or_path).name or model.config.model_type
    named["general.name"] = _STRIPPING.sub("Phi 3", name) + (" (phi3)" if strips else "")
    unstripped = [t["content"] for t in added if t["lstrip"] or (t["rstrip"] and not strips)]
    notes = [f"llama.cpp keeps spaces beside {listing(unstripped)}, which the tokenizer drops."]
    return Vocabulary(named, notes if unstripped else [])


def _algorithm(description: Mapping[str, Any], tokenizer: Any) -> dict[str, Any]:
    model = description["model"]
    normalizers = set(_steps(description["normalizer"])) - {"NFC"}
    steps = list(_steps(description["pre_tokenizer"]))
    is_plain = not (model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"))
    if model["type"] == "BPE" and is_plain and model["merges"]:
        if model["byte_fallback"] and {*normalizers, *steps} - {" "} == {_SPACE}:
            has_prefix = tokenizer.tokenize("a")[0].startswith(_SPACE)
            return {"model": "llama", "add_space_prefix": has_prefix}
        name = _PRE_TOKENIZERS.get((*steps[:-1], model["ignore_merges"]))
        if name and steps[-1] == "bytes" and not normalizers:
            return {"model": "gpt2", "pre": name}
    raise ConfigError(
        f"llama.cpp has no tokenizer like this {type(tokenizer).__name__}, a {model['type']} with "
        f"the steps {listing([*normalizers, *steps]) or 'none'}; GGUF is written for the BPE of "
        "GPT-2, Llama, Mistral, Qwen, Gemma and their relatives"
    )


def _steps(step: Mapping[str, Any] | None) -> Iterator[str]:
    """Yield a word, or a pattern, for each thing that is done to a text before BPE."""
    match step:
        case {"normalizers": steps} | {"pretokenizers": steps}:
            for each in steps:
                yield from _steps(each)
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            yield from ["gpt-2", "bytes"] if splits else ["bytes"]
        case {"type": "Digits", "individual_digits": True}:
            yield "digits"
        case (
            {"pattern": {"Regex": text}, "behavior": "Isolated", "invert": False}
            | {"pattern": {"Regex": text}, "behavior": "Removed", "invert": True}
            | {"type": "Split", "pattern": {"String": " " as text}}
            | {"type": "Replace", "pattern": {"String": " "}, "content": text}
            | {"type": "Prepend", "prepend": text}
            | {"type": "Metaspace", "replacement": text}
            | {"type": text}
        ):
            yield text


def _check_size(model: Any, rows: int, ordinary: int, total: int) -> None:
    is_trimmed = history.TOKENS.of(model) is not None
    if ordinary > rows or rows - total > (0 if is_trimmed else max(_SPARE_ROWS, rows // 20)):
        own = "the one from trim_vocabulary" if is_trimmed else "the model's own"
        raise ConfigError(
            f"the tokenizer has {total:,} tokens, and the model {rows:,}; pass {own} as tokenizer"
        )


def _tokens(description: Mapping[str, Any], rows: int) -> tuple[list[str], list[int]]:
    """Return a text and a kind for each row of the table. Added tokens beyond it are left out."""
    model = description["model"]
    found = {index: (text, _Kind.NORMAL) for text, index in model["vocab"].items()}
    if model["byte_fallback"]:
        texts = model["vocab"].keys() & {f"<0x{byte:02X}>" for byte in range(256)}
        found |= {model["vocab"][text]: (text, _Kind.BYTE) for text in texts}
    for token in description["added_tokens"]:
        text, kind = token["content"], _Kind.CONTROL if token["special"] else _Kind.USER_DEFINED
        if kind is _Kind.USER_DEFINED and model["byte_fallback"]:
            text = text.replace(_SPACE, " ")  # these are looked for before spaces are rewritten
        found[token["id"]] = text, _Kind.UNKNOWN if text == model["unk_token"] else kind
    tokens = [found.get(index, (f"[PAD{index}]", _Kind.UNUSED)) for index in range(rows)]
    return [text for text, _ in tokens], [int(kind) for _, kind in tokens]


def _special_tokens(model: Any, tokenizer: Any, rows: int) -> dict[str, Any]:
    """What the tokenizer puts around a text is found by trying it."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, is_special = encoded["input_ids"], encoded["special_tokens_mask"] or [False]
    named = {
        "bos": ids[0] if is_special[0] else tokenizer.bos_token_id,
        "unknown": tokenizer.unk_token_id,
        "padding": tokenizer.pad_token_id,
    }
    named |= zip(("eos", "eot", "eom"), stop_tokens(model, tokenizer), strict=False)
    if named["bos"] is None:  # llama.cpp would take token 11 for it
        named["bos"] = named.get("eos")
    keys = {f"{k}_token_id": i for k, i in named.items() if i is not None and i < rows}
    return keys | {"add_bos_token": bool(is_special[0]), "add_eos_token": bool(is_special[-1])}
