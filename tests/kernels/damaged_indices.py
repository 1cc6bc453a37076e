"""Calls a build of the sparse kernel with damaged indices. `test_sanitizer.py` runs this."""

import itertools
import pickle
import sys
from collections import Counter
from pathlib import Path

import _kernel
import numpy as np

OUTPUTS, WORDS = 300, 101
random = np.random.default_rng(0)


def damaged(array, share):
    """Return a copy with some elements at random, most of them in a plausible range."""
    limit = 256 if array.itemsize == 1 else random.choice([2 * array.max(), 1 << 62])
    noise = random.integers(limit, size=array.shape).astype(array.dtype)
    return np.where(random.random(array.shape) < share, noise, array)


def multiply(instructions, packed, tokens, kind, shortfall):
    inputs = 4 * WORDS - 1 if kind == "integer" else WORDS
    x, y = np.ones(tokens * inputs, "f"), np.ones(tokens * OUTPUTS - shortfall, "f")
    scaling = [np.ones(size, "f") for size in (OUTPUTS, OUTPUTS, inputs)]
    arrays = [x, y, *packed, np.ones(OUTPUTS, "f"), *(scaling if kind == "integer" else [None] * 3)]
    addresses = [0 if each is None else each.ctypes.data for each in (*arrays, None)]
    sizes = packed[0].size, 1, tokens, inputs, OUTPUTS, kind == "channels first"
    try:
        _kernel.multiply(instructions, 1, 0, *addresses, *sizes)
    except ValueError:
        return "refused"
    return "ran"


values, *indices = pickle.loads(Path(sys.argv[1]).read_bytes())
cases = itertools.product(
    filter(_kernel.geometry, range(5)),
    [1, 5, 16, 70],
    ["integer", "float", "channels first"],
    itertools.product([0, 0.01, 1], repeat=3),
)
outcomes = Counter(
    multiply(each, [values, *map(damaged, indices, shares)], tokens, kind, int(sys.argv[2]))
    for each, tokens, kind, shares in cases
)
print(outcomes["ran"], outcomes["refused"])
