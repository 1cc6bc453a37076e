"""All the steps, in the order in which they are applied."""

from __future__ import annotations

from collections.abc import Sequence

from nni_compress.search.methods.base import Step
from nni_compress.search.methods.bits import Bits
from nni_compress.search.methods.blocks import BlockSparsity, Compilation
from nni_compress.search.methods.depth import Depth
from nni_compress.search.methods.distilling import Distillation
from nni_compress.search.methods.pruning import Sparsity, Width

# Of two with one name, the later is taken if it is wanted.
STEPS: Sequence[type[Step]] = (
    Width,
    Depth,
    Distillation,
    Sparsity,
    BlockSparsity,
    Bits,
    Compilation,
)
