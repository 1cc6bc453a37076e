"""Deciding what an export may do to the files that are in its folder already.

It replaces or deletes only what an earlier export wrote, and nobody has changed since. Those files
are listed in a record, which `docs/formats.md` describes. Any other file stays, and if it is in the
way, the export is refused.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from nni_compress.errors import ConfigError, listing
from nni_compress.layers.pretrained import pretrained_parts
from nni_compress.support.extras import require
from nni_compress.support.files import PathLike, file_digest, files_in, publish, write_text
from nni_compress.surgery import history

RECORD, FORMAT, VERSION = ".nni_compress.json", "nni_compress.export", 1
# The names under which `from_pretrained` looks for weights, and for an adapter to apply to them.
_WEIGHTS = re.compile(
    r"(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?"
)
ONNX_FILE = "onnx/model.onnx"
_ADAPTER = "adapter_config.json"
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt")
_REMEDY = "export to another folder"


class Destination:
    """The folder of one export. What can be refused before the work is refused here."""

    def __init__(self, folder: PathLike, model: nn.Module, tokenizer: Any) -> None:
        self._folder, self._quoted = Path(folder).resolve(), repr(str(folder))
        parts = pretrained_parts(model).values()
        sources = [source for part in parts if (source := getattr(part, "name_or_path", ""))]
        if any(Path(source).resolve() == self._folder for source in sources):
            raise ConfigError(
                f"the model was loaded from {self._quoted}, which may hold the only copy of its "
                f"original weights; {_REMEDY}"
            )
        if (self._folder / _ADAPTER).exists():
            raise ConfigError(
                f"{self._quoted} holds an adapter, which from_pretrained would apply on top of the "
                f"exported model; {_REMEDY}"
            )
        record = self._read_record()
        self._ours = {
            name: digest
            for name, digests in record["files"].items()
            if (file := self._folder / name).is_file()
            and file.parent.resolve().is_relative_to(self._folder)
            and (digest := file_digest(file)) in digests
        }
        self._refuse_others(filter(_is_weights, (file.name for file in self._folder.glob("*"))))
        self._tokens = next((len(kept[0]) for kept in map(history.TOKENS.of, parts) if kept), 0)
        self._check_tokenizer(tokenizer, record["tokens"])

    def _read_record(self) -> dict[str, Any]:
        if not (file := self._folder / RECORD).is_file():
            return {"files": {}, "tokens": 0}
        try:
            record = json.loads(file.read_bytes())
            if (record["format"], record["version"]) == (FORMAT, VERSION):
                return {"files": dict(record["files"]), "tokens": record["tokens"]}
        except (ValueError, LookupError, TypeError):
            pass
        raise ConfigError(f"{str(file)!r} is damaged, or from a newer release; {_REMEDY}")

    def _refuse_others(self, names: Iterable[str]) -> None:
        if others := sorted(set(names) - self._ours.keys()):
            raise ConfigError(
                f"{self._quoted} holds {listing(others)}, which no export of ours has left like "
                f"this, and which this one would replace; delete that yourself, or {_REMEDY}"
            )

    def _check_tokenizer(self, given: Any, earlier_tokens: int) -> None:
        """A trimmed vocabulary has new ids, so no other tokenizer may end up beside the model."""
        count = self._tokens
        remedy = "pass tokenizer=, the one from trim_vocabulary for a trimmed model"
        if given is None and any((self._folder / name).exists() for name in _TOKENIZER):
            if not (count or earlier_tokens):
                return
            if not count:
                raise ConfigError(f"{self._quoted} holds a trimmed tokenizer; {remedy}")
            library = require("transformers", extra="transformers", purpose="this export")
            given = library.AutoTokenizer.from_pretrained(self._folder)
        tokenizer = getattr(given, "tokenizer", given)
        is_checked = count and hasattr(tokenizer, "vocab_size")
        if is_checked and not tokenizer.vocab_size <= count <= len(tokenizer):
            raise ConfigError(
                f"the model's vocabulary was trimmed to {count:,} tokens, and the folder's "
                f"tokenizer would have {len(tokenizer):,}, whose ids mean other words; {remedy}"
            )

    def publish(self, staged: Path) -> None:
        """Move the files of a finished export into the folder."""
        new = {name: file_digest(staged / name) for name in files_in(staged)}
        present = (name for name in new if (self._folder / name).exists())
        self._refuse_others(n for n in present if file_digest(self._folder / n) != new[n])
        stale = [name for name in self._ours if _is_weights(name)]
        kept = {name: digest for name, digest in self._ours.items() if name not in stale}
        self._write_record(self._ours, new)  # so that all is known to be ours after a kill
        # A folder without its weights, or without their index, doesn't load.
        last = sorted(filter(_is_weights, new), key=lambda name: name.endswith(".json"))
        publish(staged, self._folder, remove=stale, last=last)
        self._write_record(kept | new)

    def _write_record(self, *versions: dict[str, str]) -> None:
        files: dict[str, list[str]] = {}
        for name, digest in sorted({item for each in versions for item in each.items()}):
            files.setdefault(name, []).append(digest)
        record = {"format": FORMAT, "version": VERSION, "files": files, "tokens": self._tokens}
        write_text(self._folder / RECORD, json.dumps(record, indent=1))


def _is_weights(name: str) -> bool:
    is_onnx = name.removesuffix(".data").endswith(ONNX_FILE)
    return is_onnx or bool(_WEIGHTS.fullmatch(Path(name).name))
