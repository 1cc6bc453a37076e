"""Eight-bit integers."""

from nni_compress.number_formats.integer import SymmetricInteger


class Int8(SymmetricInteger):
    name, bits = "int8", 8
    low, high = -127, 127
