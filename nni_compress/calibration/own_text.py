"""Calibration text that a language model writes itself.

A refit fits whatever text it is given, and loses its gain on other kinds. Text that is sampled from
the model, from varied prompts, is like all that the model was trained on.
"""

from __future__ import annotations

import itertools
import tomllib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.calibration.data import Calibration, Split, split_data
from nni_compress.config import values
from nni_compress.errors import ConfigError
from nni_compress.execution.batches import Forward, device_of
from nni_compress.execution.modes import evaluating
from nni_compress.layers.pretrained import context_of, is_pretrained, quietly, stop_tokens
from nni_compress.support.extras import require
from nni_compress.support.progress import progress

WINDOWS, LENGTH, BATCH = 36, 256, 4
# Some chat templates write today's date. With it, a run couldn't be resumed on the next day.
_FIXED_DATE = "{% macro strftime_now(format) %}15 January 2025{% endmacro %}"
_MARK = "is_own_text"
_KINDS = ("prose", "code", "dialogue", "prose", "languages", "code", "prose", "dialogue")  # in turn


def saved_tokenizer(model: nn.Module) -> Any:
    """Return the tokenizer from where the model was loaded, if it is on disk and has its size."""
    if not is_pretrained(model) or not (source := model.name_or_path):
        return None
    library = require("transformers", extra="transformers", purpose="a tokenizer")
    with suppress(Exception), quietly():  # the library has many ways to say that there is none
        tokenizer = library.AutoTokenizer.from_pretrained(source, local_files_only=True)
        rows = model.get_input_embeddings().weight.shape[0]  # type: ignore[operator]
        return tokenizer if 0.9 * rows < tokenizer.vocab_size <= rows else None
    return None


def own_windows(asked: int | None, tokenizer: Any, calibration: Any) -> int:
    """Return how many windows the model is to write, given the arguments of an entry point."""
    if tokenizer is not None and not hasattr(tokenizer, "apply_chat_template"):
        raise ConfigError(f"tokenizer is {tokenizer!r:.60}, but must be one of transformers")
    if asked is None:
        return 0 if tokenizer is None else WINDOWS if calibration is None else WINDOWS // 2
    if values.check(asked, values.integer(0), "own_text") and tokenizer is None:
        raise ConfigError("own_text needs the model's tokenizer; pass that as tokenizer")
    return asked


def split_with_own_text(
    model: nn.Module,
    tokenizer: Any,
    windows: int,
    example: Any,
    calibration: Iterable[Any] | None,
    validation: Iterable[Any] | None,
    forward: Forward | None,
) -> Split:
    """Do as `split_data` does. The fidelity is measured on the user's own text, if there is any."""
    data = split_data(example, calibration, validation, forward)
    if not windows:
        return data
    if not (is_pretrained(model) and model.can_generate()) or model.config.is_encoder_decoder:  # type: ignore[operator, union-attr]
        raise ConfigError(
            f"a {type(model).__name__} can't write its own calibration text, as a causal language "
            "model of transformers can; leave tokenizer out"
        )
    written = write_windows(model, tokenizer, windows)
    own = [{"input_ids": ids, _MARK: True} for ids in written.split(BATCH)]

    def run(model: nn.Module, batch: Any) -> Any:
        """The user's `forward` knows only the user's batches."""
        is_own = isinstance(batch, Mapping) and _MARK in batch
        return model(input_ids=batch["input_ids"]) if is_own else data.held_out.run(model, batch)

    if calibration is not None:
        return data._replace(fitted=Calibration([*data.fitted.batches, *own], run, None, example))
    alone = split_data(example, own, None if validation is None else data.held_out.batches, run)
    return alone._replace(source=alone.source.replace("calibration batches", "text of its own"))


@torch.no_grad()
def write_windows(
    model: nn.Module, tokenizer: Any, count: int = WINDOWS, length: int = LENGTH, seed: int = 0
) -> Tensor:
    """Return `[count, length]` token ids, or shorter rows if the model's context is.

    Each row begins with a prompt. Where the model ends its text, the next prompt follows, so there
    is no padding.
    """
    length = min(length, context_of(model) or length)
    prompts, stops = _prompts(tokenizer), set(stop_tokens(model, tokenizer))
    # A tokenizer may have no token for any of a prompt's characters.
    waiting = [deque(next(prompts) or [0]) for _ in range(count)]
    generator, device = torch.Generator().manual_seed(seed), device_of(model)
    columns, cache = [[row.popleft() for row in waiting]], None
    cache_name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
    with evaluating(model):
        for _ in progress(range(length - 1), "writing calibration text", "token"):
            ids = torch.tensor(columns[-1], device=device)[:, None]
            outputs = model(input_ids=ids, use_cache=True, **{cache_name: cache})
            cache, column = outputs[cache_name], []
            drawn = _draw(outputs.logits[:, -1, : len(tokenizer)], generator)
            for row, token in zip(waiting, drawn, strict=True):
                if not row and token in stops:
                    row.extend([token, *next(prompts)])
                column.append(row.popleft() if row else token)
            columns.append(column)
    return torch.tensor(columns).T.contiguous()


def _draw(logits: Tensor, generator: torch.Generator) -> list[int]:
    """Sample one token for each row. `multinomial` would draw a random number for each logit."""
    totals = logits.float().softmax(1).cumsum_(1)
    shares = torch.rand(len(totals), 1, generator=generator).to(totals.device)
    drawn = torch.searchsorted(totals, shares * totals[:, -1:]).clamp_(max=totals.shape[1] - 1)
    return drawn.flatten().tolist()


def _prompts(tokenizer: Any) -> Iterator[list[int]]:
    """Yield the ids of one prompt after another, without end."""
    texts = tomllib.loads(files(__package__).joinpath("prompts.toml").read_text(encoding="utf-8"))
    sources = {kind: itertools.cycle(each) for kind, each in texts.items()}
    for kind in itertools.cycle(_KINDS):
        text = next(sources[kind])
        if kind != "dialogue":
            yield tokenizer.encode(text)
        elif tokenizer.chat_template:
            turn = [{"role": "user", "content": text}]
            yield chat_ids(tokenizer, turn, add_generation_prompt=True)
        else:
            yield tokenizer.encode(f"Question: {text}\nAnswer:")


def chat_ids(tokenizer: Any, chat: Sequence[Mapping[str, Any]], **options: Any) -> list[int]:
    template = _FIXED_DATE + tokenizer.get_chat_template()
    text = tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False, **options)
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
