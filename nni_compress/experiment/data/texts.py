"""Text data: labelled texts for a classifier, and windows of text for a language model."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nni_compress.calibration.own_text import chat_ids
from nni_compress.errors import ConfigError
from nni_compress.execution.padding import IGNORED
from nni_compress.experiment.data.records import SUFFIXES, Record, read_records
from nni_compress.experiment.data.table import Row
from nni_compress.support.files import read_text


@dataclass(frozen=True)
class Texts:
    """Labelled texts. Calling it with sample indices tokenises them, and returns a batch.

    Texts are truncated to `max_length` tokens, and each batch is padded to its longest text.
    """

    rows: Sequence[Row]
    labels: Tensor
    tokenizer: Any
    max_length: int

    def __len__(self) -> int:
        return len(self.rows)

    def __call__(self, indices: Tensor) -> dict[str, Tensor]:
        texts = [self.rows[index].input for index in indices.tolist()]
        tokens = self.tokenizer(
            texts, padding=True, truncation=True, max_length=self.max_length, return_tensors="pt"
        )
        return {**tokens, "labels": self.labels[indices]}


class Windows:
    """Rows of token ids for a language model. Calling it with their indices returns a batch.

    Each token's label is the next token, and the last position has the label `IGNORED`.
    """

    def __init__(self, windows: Tensor) -> None:
        self._windows = windows

    def __len__(self) -> int:
        return len(self._windows)

    def __call__(self, indices: Tensor) -> dict[str, Tensor]:
        tokens = self._windows[indices]
        return {"input_ids": tokens, "labels": F.pad(tokens[:, 1:], (0, 1), value=IGNORED)}


def read_windows(
    path: Path, tokenizer: Any, length: int, key: str | None = None, enough: float = math.inf
) -> Windows:
    """Tokenise a file's text as a whole, or its records one after the other, and cut that up.

    Each window begins with the tokens that the tokenizer puts before any text, such as BOS. Tokens
    after the last full window are dropped.

    Args:
        key: As for `read_records`.
        enough: The number of windows beyond which records are left out.
    """
    encoded = tokenizer("a", return_special_tokens_mask=True)
    leading = list(itertools.takewhile(bool, encoded["special_tokens_mask"]))
    first = encoded["input_ids"][: min(len(leading), length - 1)]
    if path.suffix.lower() in SUFFIXES:
        ids = _joined(read_records(path, key), tokenizer, enough * length)
    else:
        ids = tokenizer(read_text(path), verbose=False)["input_ids"]
    ids = ids[len(first) :] if ids[: len(first)] == first else ids
    if (count := len(first) + len(ids)) < length:
        raise ConfigError(
            f"{path} has {count} tokens, fewer than one window of {length}; add text, "
            "or lower data.max_length"
        )
    texts = torch.tensor(ids).unfold(0, length - len(first), length - len(first))
    return Windows(torch.cat([texts.new_tensor(first).expand(len(texts), -1), texts], dim=1))


def _joined(records: Sequence[Record], tokenizer: Any, enough: float) -> list[int]:
    """Return the ids of all records, or of a random choice that has enough, in the file's order."""
    order, chosen, count = list(range(len(records))), {}, 0
    random.Random(0).shuffle(order)
    for index in order:
        chosen[index] = _ids(records[index], tokenizer)
        if (count := count + len(chosen[index])) >= enough:
            break
    return [token for index in sorted(chosen) for token in chosen[index]]


def _ids(record: Record, tokenizer: Any) -> list[int]:
    """A model without a chat template gets a chat's messages as paragraphs."""
    value = record.value
    if isinstance(value, list) and tokenizer.chat_template:
        try:
            return chat_ids(tokenizer, value)
        except Exception as error:  # a template may raise anything
            raise ConfigError(f"{record.place}: the chat template refuses it: {error}") from None
    text = value if isinstance(value, str) else "\n\n".join(turn["content"] for turn in value)
    ids = list(tokenizer(text, verbose=False)["input_ids"])
    end = tokenizer.eos_token_id
    return ids if end is None or ids[-1:] == [end] else [*ids, end]
