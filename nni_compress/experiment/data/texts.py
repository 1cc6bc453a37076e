"""Text data: labelled texts for a classifier, and plain text for a language model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nni_compress.errors import ConfigError
from nni_compress.execution.padding import IGNORED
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
    """A text file, tokenised as a whole and cut into consecutive windows of `length` tokens.

    Each window begins with the tokens that the tokenizer puts before any text, such as BOS. Calling
    it with window indices returns a batch. Each token's label is the next token, and the last
    position of a window has the label `IGNORED`. Tokens after the last full window are dropped.
    """

    def __init__(self, path: Path, tokenizer: Any, length: int) -> None:
        encoded = tokenizer(read_text(path), verbose=False, return_special_tokens_mask=True)
        tokens = torch.tensor(encoded["input_ids"])
        if len(tokens) < length:
            raise ConfigError(
                f"{path} has {len(tokens)} tokens, fewer than one window of {length}; add text, "
                "or lower data.max_length"
            )
        start = [*encoded["special_tokens_mask"][: length - 1], 0].index(0)
        texts = tokens[start:].unfold(0, length - start, length - start)
        self._windows = torch.cat([tokens[:start].expand(len(texts), -1), texts], dim=1)

    def __len__(self) -> int:
        return len(self._windows)

    def __call__(self, indices: Tensor) -> dict[str, Tensor]:
        tokens = self._windows[indices]
        return {"input_ids": tokens, "labels": F.pad(tokens[:, 1:], (0, 1), value=IGNORED)}
