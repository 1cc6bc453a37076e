"""Removing the tokens that a corpus doesn't need, from a model and its tokenizer together."""

from __future__ import annotations

import copy
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import torch
from torch import nn

from nni_compress.errors import ConfigError
from nni_compress.execution.batches import device_of
from nni_compress.execution.closeness import difference, tolerance
from nni_compress.execution.models import unwrap
from nni_compress.execution.modes import entry_point, evaluating
from nni_compress.execution.offloading import is_offloaded
from nni_compress.execution.outputs import predictions
from nni_compress.execution.tensors import index_tensors
from nni_compress.layers.config_sizes import shapes_of, skeleton
from nni_compress.layers.obstacles import refuse_quantized
from nni_compress.layers.pretrained import is_pretrained, map_ids, token_settings
from nni_compress.surgery import probes, tokenizer_file
from nni_compress.surgery.edits import Edit, KeepTokens, ResizeTensor, Surgery
from nni_compress.surgery.made_up import generated_scores, made_up_input
from nni_compress.surgery.report import Result

_Model = TypeVar("_Model", bound=nn.Module)
_TEXTS_AT_ONCE = 256
_CHECKED_CHARACTERS = 10_000


@dataclass(frozen=True, repr=False)
class VocabularyReport:
    """What `trim_vocabulary` removed.

    Attributes:
        corpus_tokens: The length of the corpus.
        unseen: The share of the tokens in new text of the same kind that are expected to be gone,
            and so to be spelt in pieces. It is Good and Turing's estimate: the share of the corpus
            whose tokens are kept for that one occurrence.
    """

    tokens_before: int
    tokens_after: int
    params_before: int
    params_after: int
    corpus_tokens: int
    unseen: float

    def __repr__(self) -> str:
        return (
            f"{self.tokens_after:,} of {self.tokens_before:,} tokens are left, and "
            f"{self.params_after:,} of {self.params_before:,} parameters "
            f"({self.params_after / self.params_before:.1%}).\nThe corpus has "
            f"{self.corpus_tokens:,} tokens, and encodes as before. In new text of its kind, up to "
            f"{self.unseen:.1%} of the tokens will be spelt in pieces."
        )


@dataclass(frozen=True, repr=False)
class VocabularyResult(Result[_Model, VocabularyReport]):
    """The smaller model, its report, and the tokenizer that must be used with it."""

    tokenizer: Any


@entry_point("trimming the vocabulary")
def trim_vocabulary(
    model: _Model, tokenizer: Any, corpus: Iterable[str]
) -> VocabularyResult[_Model]:
    """Return copies of a model and its tokenizer that have only the tokens that a corpus needs.

    Special tokens, the chat template's words and all single characters stay too, so any text can
    still be encoded. The ids change. The logits of the remaining tokens don't.

    Args:
        model: A float model of transformers.
        corpus: Texts, such as a list or an open file. It should cover what the model is to write
            as well as what it is to read.

    Examples:
        >>> from transformers import BertConfig, BertModel, BertTokenizer
        >>> words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "dog"]
        >>> tokenizer = BertTokenizer({word: index for index, word in enumerate(words)})
        >>> model = BertModel(BertConfig(vocab_size=8, hidden_size=24, num_hidden_layers=1))
        >>> nc.trim_vocabulary(model, tokenizer, ["a dog"]).tokenizer("a dog")["input_ids"]
        [2, 5, 6, 3]
    """
    dense: Any = unwrap(model)
    size = _check_arguments(dense, tokenizer)
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    description = json.loads(backend.to_str())
    backend.no_truncation()
    backend.no_padding()
    counts, sample = Counter[int](), ""
    for texts in _chunks(corpus):
        for encoding in backend.encode_batch(texts, add_special_tokens=False):
            counts.update(encoding.ids)
        sample = sample if len(sample) > _CHECKED_CHARACTERS else sample + "".join(texts)
    if not counts:
        raise ConfigError("corpus has no text; pass some that is like what the model will meet")

    fixed = set(backend.encode(_chat_words(tokenizer), "a").ids)
    for holder, key in token_settings(dense):
        map_ids(lambda index: fixed.add(index) or index, holder[key], key)  # type: ignore[func-returns-value]
    if max(counts) >= size:
        token = backend.id_to_token(max(counts))
        raise ConfigError(f"corpus has the token {token!r}, for which the model has no embedding")
    needed = tokenizer_file.needed_ids(description, {*counts, *fixed})
    kept = sorted(index for index in needed if index < size)
    # Tokens that were added beyond the model's table stay beyond it.
    spare = sorted(each["id"] for each in description["added_tokens"] if each["id"] >= size)
    new_ids = {old: new for new, old in enumerate([*kept, *spare])}
    trimmed = _trimmed_tokenizer(tokenizer, tokenizer_file.renumbered(description, new_ids))
    twin = Surgery([KeepTokens("", kept, size), *_resizes(dense, kept, size)]).on_copy(dense)

    sample = sample[:_CHECKED_CHARACTERS]
    old, new = (each(sample, verbose=False)["input_ids"] for each in (tokenizer, trimmed))
    # The last word may have been cut short, and so may need tokens that are gone.
    end = next((index for index, each in enumerate(old) if each not in new_ids), len(old))
    if [new_ids[each] for each in old[: end // 2 + 1]] != new[: end // 2 + 1]:
        raise ConfigError(f"a {type(tokenizer).__name__} would encode the corpus differently")
    _check_outputs(twin, dense, old[: min(16, end)], kept)

    params = (sum(p.numel() for p in each.parameters()) for each in (dense, twin))
    unseen = sum(count == 1 for count in counts.values()) / counts.total()
    report = VocabularyReport(size, len(kept), next(params), next(params), counts.total(), unseen)
    return VocabularyResult(twin, report, trimmed)


def _check_arguments(model: Any, tokenizer: Any) -> int:
    """Return the size of the model's vocabulary."""
    config = model.config.get_text_config() if is_pretrained(model) else None
    if not (size := getattr(config, "vocab_size", None)):
        raise ConfigError(f"a {type(model).__name__} is no model of transformers with a vocabulary")
    refuse_quantized(model, "trimming the vocabulary")
    if is_offloaded(model):
        raise ConfigError("the model is offloaded; load it into memory to trim its vocabulary")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(
            f"tokenizer is {tokenizer!r:.40}, but must be one that is backed by the tokenizers "
            "library, as those from AutoTokenizer mostly are"
        )
    if tokenizer.vocab_size > size:
        raise ConfigError(
            f"the tokenizer has {len(tokenizer):,} tokens, and the model only {size:,}; pass the "
            "model's own tokenizer"
        )
    return int(size)


def _chunks(corpus: Any) -> Iterator[list[str]]:
    if isinstance(corpus, str | bytes | Mapping) or not isinstance(corpus, Iterable):
        raise ConfigError(
            f"corpus is a {type(corpus).__name__}, but must be an iterable of texts; open a file, "
            "or put a single text in a list"
        )
    texts = iter(corpus)
    while chunk := list(islice(texts, _TEXTS_AT_ONCE)):
        if others := [each for each in chunk if not isinstance(each, str)]:
            raise ConfigError(f"corpus has {others[0]!r:.60}, but must have only texts")
        yield chunk


def _chat_words(tokenizer: Any) -> str:
    """Return what the chat template puts around messages."""
    texts = []
    for roles in (["user"], ["user", "assistant", "user"], ["system", "user"]):
        with suppress(Exception):  # there is no template, or it refuses these roles
            chat = [{"role": role, "content": "a"} for role in roles]
            texts += [
                tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            ]
    return "".join(texts)


def _trimmed_tokenizer(tokenizer: Any, description: dict[str, Any]) -> Any:
    """Go through files, so that the result is what `from_pretrained` will give later."""
    with TemporaryDirectory() as temporary:
        tokenizer.save_pretrained(folder := Path(temporary))
        for name in {*tokenizer.vocab_files_names.values(), "added_tokens.json"}:
            (folder / name).unlink(missing_ok=True)
        settings = json.loads((folder / "tokenizer_config.json").read_bytes())
        settings.pop("added_tokens_decoder", None)
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        (folder / "tokenizer.json").write_text(json.dumps(description))
        trimmed = type(tokenizer).from_pretrained(folder)
    trimmed.name_or_path = tokenizer.name_or_path
    return trimmed


def _resizes(model: Any, kept: list[int], size: int) -> list[Edit]:
    """Return an edit for each tensor that grows if the config's vocabulary does."""
    config = model.config
    path = next((k for k, v in vars(config).items() if v is config.get_text_config()), None)
    built = [
        skeleton(model, {f"{path}.vocab_size" if path else "vocab_size": n})
        for n in (size, size + 1)
    ]
    if built[0] is None or built[1] is None:
        raise ConfigError(f"a {type(model).__name__} can't be built with another vocab_size")
    before, after, tensors = shapes_of(built[0]), shapes_of(built[1]), index_tensors(model)
    edits: dict[str, Edit] = {}
    for name, shape in before.items():
        for dim in (dim for dim, length in enumerate(shape) if length != after[name][dim]):
            ref = tensors[name]
            rows = ref.tensor.detach().index_select(
                dim, torch.tensor(kept, device=ref.tensor.device)
            )
            edits[ref.name] = ResizeTensor(ref.name, rows)
    return list(edits.values())


def _check_outputs(twin: Any, dense: Any, ids: list[int], kept: list[int]) -> None:
    """Compare the models' outputs, and the scores by which they generate their first token."""
    names = ["input_ids", "decoder_input_ids"][: 1 + dense.config.is_encoder_decoder]
    others = {}
    if not probes.runs(dense, dict.fromkeys(names, torch.tensor([ids]))):  # it needs a sound too
        made_up = made_up_input(dense) or {}
        others = {name: each[:1] for name, each in made_up.items() if name not in names}
        names = [name for name in names if name in made_up]
    old, new = (
        others | dict.fromkeys(names, torch.tensor([each], device=device_of(dense)))
        for each in (ids, list(map(kept.index, ids)))
    )
    if not probes.runs(dense, old):
        return
    with evaluating(twin), evaluating(dense):
        expected = predictions(probes.probe_of(old)(dense))
        actual = predictions(probes.probe_of(new)(twin))
    kind = type(dense).__name__
    for path, full in expected.items():
        wanted = full if full.shape == actual[path].shape else full[..., kept]
        if difference(actual[path], wanted) > tolerance(full):
            raise ConfigError(f"a {kind} gives other outputs once its ids change")
    if (before := generated_scores(dense, old)) is not None:
        after, allowed = generated_scores(twin, new), tolerance(full)
        if after is None or difference(after[0], before[0, kept]) > allowed:
            raise ConfigError(
                f"a {kind} generates differently once its ids change; its generation_config may "
                "hold ids under a key that we don't know, which you can set to None"
            )
