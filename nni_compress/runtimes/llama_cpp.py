"""llama.cpp, which runs GGUF files."""

from __future__ import annotations

from typing import Any

from torch import nn

from nni_compress.execution.models import structural_copy
from nni_compress.formats.gguf.export import Contents, check_gguf
from nni_compress.formats.gguf.tensors import stays_float
from nni_compress.formats.gguf.vocabulary import vocabulary
from nni_compress.formats.gguf.widths import with_even_widths
from nni_compress.layers.weight import LayerWeight
from nni_compress.number_formats import ggml
from nni_compress.runtimes.base import Runtime


class LlamaCpp(Runtime):
    name = "llama.cpp"
    formats = {
        8: [ggml.Q8_0],
        6: [ggml.Q6K],
        5: [ggml.Q5K, ggml.Q5_0],
        4: [ggml.Q4K, ggml.IQ4NL, ggml.IQ4XS, ggml.Q4_0],
        3: [ggml.Q3K],
        2: [ggml.Q2K],
    }
    table_bits = {6: 6, 5: 6, 4: 6, 3: 5, 2: 4}
    runs_text = True
    limit_of_size = "Formats of under four bits need widths that are multiples of 256"
    activations = ()

    def keeps_float(self, layer: LayerWeight) -> bool:
        return stays_float(layer.tensor_fqn)

    def prepared(self, model: nn.Module, tokenizer: Any) -> nn.Module:
        return with_even_widths(structural_copy(model), check_gguf(model, tokenizer))

    def file_size(self, model: nn.Module, tokenizer: Any = None) -> int:
        return Contents(model, None if tokenizer is None else vocabulary(model, tokenizer)).size()
