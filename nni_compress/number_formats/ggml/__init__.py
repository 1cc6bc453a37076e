"""The formats of GGUF files, in the byte layouts of llama.cpp's library, ggml."""

from nni_compress.number_formats.ggml.base import BlockFormat
from nni_compress.number_formats.ggml.nested import IQ4XS, Q3K, Q6K
from nni_compress.number_formats.ggml.scaled import IQ4NL, Q4_0, Q5_0, Q8_0
from nni_compress.number_formats.ggml.shifted import Q2K, Q4K, Q5K

__all__ = [
    "IQ4NL",
    "IQ4XS",
    "Q2K",
    "Q3K",
    "Q4K",
    "Q4_0",
    "Q5K",
    "Q5_0",
    "Q6K",
    "Q8_0",
    "BlockFormat",
]
