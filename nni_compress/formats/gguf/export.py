"""`export_gguf`, which writes a language model for llama.cpp, and reads it back."""

from __future__ import annotations

import math
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from nni_compress.errors import ConfigError, warn
from nni_compress.execution.models import structural_copy, unwrap
from nni_compress.execution.modes import entry_point
from nni_compress.execution.sharding import refuse_sharded
from nni_compress.formats.gguf.architectures import Architecture, find_architecture
from nni_compress.formats.gguf.metadata import hyperparameters
from nni_compress.formats.gguf.tensors import FileTensor, check_names, file_tensors
from nni_compress.formats.gguf.vocabulary import Vocabulary, vocabulary
from nni_compress.formats.gguf.widths import with_even_widths
from nni_compress.kernels.sparse.layers import as_dense
from nni_compress.layers.obstacles import has_unmerged_lora, is_quantized
from nni_compress.layers.routers import refuse_masked_experts
from nni_compress.support.extras import require
from nni_compress.support.files import PathLike, atomic_write
from nni_compress.support.progress import progress

_COMPARED = 1 << 24  # weights that are decoded at a time
_ALIGNMENT = 32
_BYTES_PER_TOKEN = 52  # more than any tokenizer that we know takes, with its merges


@dataclass(frozen=True, repr=False)
class GgufReport:
    """What `export_gguf` wrote.

    Attributes:
        bytes: The size of the file.
        formats: How many weights it has in each format.
        notes: Where llama.cpp will differ from the model.
    """

    path: Path
    bytes: int
    formats: Mapping[str, int]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        total = sum(self.formats.values())
        shares = [f"{n / total:.0%} {name}" for name, n in self.formats.items() if 200 * n > total]
        line = (
            f"{self.path} has {self.bytes / 1e6:,.1f} MB, or {8 * self.bytes / total:.2f} bits for "
            f"each weight: {', '.join(shares)}."
        )
        return "\n".join([line, *self.notes])


@entry_point("exporting")
def export_gguf(model: nn.Module, path: PathLike, *, tokenizer: Any) -> GgufReport:
    """Write a language model as one file for llama.cpp, and return a report.

    The file has the model's own weights, rounded no further: floats, or what `quantize` and
    `auto_compress` give with `runtime="llama.cpp"`. It is kept only if it reads back the same.

    Args:
        model: A language model of transformers. It may be offloaded, and isn't changed.
        tokenizer: Its tokenizer, whose chat template goes into the file too.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=4, n_embd=32, n_layer=1, n_head=2))
        >>> tokenizer = GPT2Tokenizer({"a": 0, "b": 1, "ab": 2}, [("a", "b")])
        >>> small = nc.quantize(model, torch.tensor([[0, 2]]), runtime="llama.cpp").model
        >>> list(nc.export_gguf(small, "small.gguf", tokenizer=tokenizer).formats)
        ['q8_0', 'f32']
    """
    model = as_dense(unwrap(model))
    if tokenizer is None:
        raise ConfigError("a GGUF file holds the tokenizer; pass the model's own as tokenizer")
    check_gguf(model, tokenizer)
    contents = Contents(model, vocabulary(model, tokenizer))
    with atomic_write(path) as temporary:
        contents.write(temporary)
        contents.compare_with(temporary)
    for note in contents.notes:
        warn(note)
    formats = {name.lower(): count for name, count in contents.formats.most_common()}
    return GgufReport(Path(path), Path(path).stat().st_size, formats, tuple(contents.notes))


def check_gguf(model: nn.Module, tokenizer: Any) -> Architecture:
    """Raise a `ConfigError` if the model, or any tokenizer that is given, can't be written."""
    _library()
    refuse_sharded(model, "the file is written from whole weights; use pruner.export_model")
    if any(map(has_unmerged_lora, model.modules())):
        raise ConfigError(
            "the model has an unmerged LoRA adapter, for which the file has no place; merge it "
            "first (in peft, with merge_and_unload)"
        )
    refuse_masked_experts(model)
    check_names(model, architecture := find_architecture(model))
    hyperparameters(architecture, model.config.get_text_config())  # type: ignore[operator, union-attr]
    if tokenizer is not None:
        vocabulary(model, tokenizer)
    return architecture


class Contents:
    """The metadata and the tensors of one model's file.

    Args:
        words: It may be None, if only the size is wanted.
    """

    def __init__(self, model: Any, words: Vocabulary | None) -> None:
        self._architecture = architecture = find_architecture(model)
        if not is_quantized(model):
            model = with_even_widths(structural_copy(model), architecture)
        own = hyperparameters(architecture, model.config.get_text_config())
        self.tensors = list(file_tensors(model, architecture))
        self.tensors += [
            FileTensor(f"{name}.weight", tuple(value.shape), value.float)
            for name, value in own.tensors.items()
        ]
        self.formats = Counter[str]()
        for tensor in self.tensors:
            self.formats[tensor.type] += math.prod(tensor.shape)
        self.notes = [*own.notes, *(words.notes if words else ())]
        self._keys = own.keys | (words.keys if words else {})
        tokens = model.get_input_embeddings().weight.shape[0]
        self._unknown_bytes = 0 if words else _BYTES_PER_TOKEN * tokens

    def size(self) -> int:
        """Return the bytes of the file. Without a tokenizer, that is an upper bound."""
        with tempfile.TemporaryDirectory() as folder:
            self._write_header(path := Path(folder, "header")).close()
            sizes = [path.stat().st_size, *map(_bytes_of, self.tensors)]
        return sum(size + -size % _ALIGNMENT for size in sizes) + self._unknown_bytes

    def write(self, path: Path) -> None:
        writer = self._write_header(path)
        try:
            for tensor in progress(self.tensors, "writing", "tensor"):
                packed = tensor.packed()
                zeros = np.zeros(_bytes_of(tensor), np.uint8)
                writer.write_tensor_data(zeros if packed is None else packed.numpy())
        finally:
            writer.close()

    def _write_header(self, path: Path) -> Any:
        gguf = _library()
        writer, kinds = gguf.GGUFWriter(path, self._architecture.name), gguf.GGUFValueType
        # The type of the whole file is only shown to users. K-quants have no name without a mix.
        usual, types = self.formats.most_common(1)[0][0], gguf.LlamaFileType.__members__
        writer.add_file_type(types.get(f"MOSTLY_{usual}", types.get(f"MOSTLY_{usual}_M", 0)))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in self._keys.items():
            writer.add_key_value(
                key, value, kinds.UINT32 if type(value) is int else kinds.get_type(value)
            )
        for tensor in self.tensors:
            kind = gguf.GGMLQuantizationType[tensor.type]
            writer.add_tensor_info(tensor.name, tensor.shape, None, _bytes_of(tensor), kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        return writer

    def compare_with(self, path: Path) -> None:
        """Read the file with the `gguf` package, whose decoders share no code with ours."""
        gguf = _library()
        reader = gguf.GGUFReader(path)
        for key, value in self._keys.items():
            expected = float(np.float32(value)) if isinstance(value, float) else value
            if reader.fields[key].contents() != expected:
                raise RuntimeError(f"{key!r} didn't come back from the file as it was written")
        pairs = list(zip(self.tensors, reader.tensors, strict=True))
        for tensor, stored in progress(pairs, "reading back", "tensor"):
            rows = stored.data.reshape(math.prod(tensor.shape[:-1]), -1)
            step = -(-_COMPARED // tensor.shape[-1])
            for some in (slice(start, start + step) for start in range(0, len(rows), step)):
                ours = tensor.values(some)
                if not ours.isfinite().all():
                    raise ConfigError(f"the weights of {tensor.name!r} contain NaN or infinity")
                if not torch.tensor(gguf.dequantize(rows[some], stored.tensor_type)).equal(ours):
                    raise RuntimeError(f"{tensor.name!r} didn't come back from the file")


def _bytes_of(tensor: FileTensor) -> int:
    gguf = _library()
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[tensor.type]]
    return int(math.prod(tensor.shape) // weights * size)


def _library() -> Any:
    return require("gguf", extra="gguf", purpose="writing GGUF")
